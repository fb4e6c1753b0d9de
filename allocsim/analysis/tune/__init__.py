"""Searching the allocator's settings, and changes to the program, for what makes a job fit."""

from allocsim.analysis.tune.tuner import trace_files, tune
from allocsim.analysis.tune.tuning import Candidate, CardVerdict, DeviceTuning, Trial, Tuning

__all__ = ["Candidate", "CardVerdict", "DeviceTuning", "Trial", "Tuning", "trace_files", "tune"]
