"""Generators of vector code. Each function that they make takes one argument, the address of some 64-bit words."""
