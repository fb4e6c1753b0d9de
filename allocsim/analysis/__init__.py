"""The questions that allocsim answers from a trace or a message."""
