"""From readings to a Gpu profile."""

from allocsim.calibration.fit.fit_result import Accuracy, Fit
from allocsim.calibration.fit.fitter import fit

__all__ = ["Accuracy", "Fit", "fit"]
