"""From readings to a Gpu profile."""

from allocsim.fitting.result import Fit, Score
from allocsim.fitting.run import fit

__all__ = ["Fit", "Score", "fit"]
