"""The driver's pool behind cudaMallocAsync."""
