"""From a Trace to a Result."""

from allocsim.analysis.oom import Oom
from allocsim.analysis.replay.device_result import DeviceResult, RequestCost
from allocsim.analysis.replay.replay_result import Result
from allocsim.analysis.replay.replayer import replay

__all__ = ["DeviceResult", "Oom", "RequestCost", "Result", "replay"]
