"""The `inline` target inside a Numba loop."""
