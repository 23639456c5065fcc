"""Loop nests in Numba. They cut work into tasks and tiles, and call generated code by address.

They are generic in shape and type, and see memory only as addresses. `native.nests` compiles each once, and keeps its
machine code, so that later processes do not even import Numba.
"""
