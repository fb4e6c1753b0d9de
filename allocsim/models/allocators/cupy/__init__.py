"""CuPy's memory pool."""
