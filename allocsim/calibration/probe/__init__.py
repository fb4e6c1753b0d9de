"""Taking readings from a real GPU."""

from allocsim.calibration.probe.footprints import footprint
from allocsim.calibration.probe.prober import probe

__all__ = ["footprint", "probe"]
