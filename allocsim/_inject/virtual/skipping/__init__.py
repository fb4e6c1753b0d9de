"""Reaching a job's worst moment without running all of its steps."""
