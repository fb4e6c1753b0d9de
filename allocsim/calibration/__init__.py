"""Measuring a real GPU, and fitting the driver model to the readings."""
