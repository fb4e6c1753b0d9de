"""The commands that start the user's program: record, run and estimate."""
