"""Placeholders for weights, which take neither the host's memory nor its disk."""
