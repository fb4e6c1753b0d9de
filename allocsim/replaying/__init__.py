"""From a Trace to a Result."""

from allocsim.replaying.layout import Layout
from allocsim.replaying.oom import Oom
from allocsim.replaying.result import Cost, DeviceResult, Result
from allocsim.replaying.run import replay

__all__ = ["Cost", "DeviceResult", "Layout", "Oom", "Result", "replay"]
