"""From a Trace to a Result."""

from allocsim.replaying.result import Cost, DeviceResult, Oom, Result
from allocsim.replaying.run import replay

__all__ = ["Cost", "DeviceResult", "Oom", "Result", "replay"]
