"""Plain cudaMalloc calls, with no cache."""
