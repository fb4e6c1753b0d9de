"""How much memory a model needs, found by running it on the virtual GPU."""

from allocsim.estimating.formula import RoughEstimate, rough_estimate
from allocsim.estimating.result import Alternative, Estimate
from allocsim.estimating.run import estimate
from allocsim.jobs.spec import Job

__all__ = ["Alternative", "Estimate", "Job", "RoughEstimate", "estimate", "rough_estimate"]
