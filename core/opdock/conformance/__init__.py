"""The conformance suite. `opdock conformance` and the pytest plugin are its two fronts."""
