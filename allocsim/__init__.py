"""Replay GPU allocation traces through exact models of the allocator and the driver."""

import pkgutil

# Python started in a clone finds these sources first, and the compiled core is in the install.
__path__ = pkgutil.extend_path(__path__, __name__)

from allocsim.errors import InputError, OutOfMemoryError
from allocsim.gpus import Gpu, find_gpu, known_gpus
from allocsim.ledger import Ledger, Peak, Range, Timeline
from allocsim.readers import load
from allocsim.replaying import DeviceResult, Oom, Result, replay
from allocsim.simulator import Block, Pool, Simulator
from allocsim.trace import Op, Trace
from allocsim.verification import Verification, verify

__all__ = [
    "Block",
    "DeviceResult",
    "Gpu",
    "InputError",
    "Ledger",
    "Oom",
    "Op",
    "OutOfMemoryError",
    "Peak",
    "Pool",
    "Range",
    "Result",
    "Simulator",
    "Timeline",
    "Trace",
    "Verification",
    "find_gpu",
    "known_gpus",
    "load",
    "replay",
    "verify",
]
