"""From a Trace to a Result."""

from allocsim.analysis.oom import Oom
from allocsim.analysis.replay.replay_result import DeviceResult, RequestCost, Result
from allocsim.analysis.replay.replayer import replay
from allocsim.models.allocators.layout import Layout

__all__ = ["DeviceResult", "Layout", "Oom", "RequestCost", "Result", "replay"]
