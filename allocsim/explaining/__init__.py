"""Explaining whatever a user has: an error message, nvidia-smi's output, figures or a trace."""

from allocsim.explaining.result import Account, Explanation, Finding, Line
from allocsim.explaining.run import explain

__all__ = ["Account", "Explanation", "Finding", "Line", "explain"]
