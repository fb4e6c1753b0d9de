"""Taking readings from a real GPU."""

from allocsim.probing.footprints import footprint
from allocsim.probing.run import probe

__all__ = ["footprint", "probe"]
