"""Plumbing that is not particular to GPUs: files, sizes, text and child processes."""
