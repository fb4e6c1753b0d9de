"""Explaining whatever a user has: an error message, nvidia-smi's output, figures or a trace."""

from allocsim.analysis.explain.explainer import explain
from allocsim.analysis.explain.explanation import Explanation, Finding

__all__ = ["Explanation", "Finding", "explain"]
