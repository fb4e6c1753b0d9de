"""Searching the allocator's settings, and changes to the program, for what makes a job fit."""

from allocsim.tuning.result import Candidate, CardVerdict, DeviceTuning, Trial, Tuning
from allocsim.tuning.run import trace_files, tune

__all__ = ["Candidate", "CardVerdict", "DeviceTuning", "Trial", "Tuning", "trace_files", "tune"]
