"""The values of small tensors, kept on the host, as no kernel computes them on the device."""
