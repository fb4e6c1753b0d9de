"""Replay GPU allocation traces through exact models of the allocator and the driver."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from allocsim.estimating import Estimate, Job, estimate, rough_estimate
    from allocsim.explaining import Explanation, explain
    from allocsim.fitting import Fit, fit
    from allocsim.probing import footprint, probe
    from allocsim.readings import Readings
    from allocsim.recorder import record, record_command
    from allocsim.tuning import Tuning, tune
    from allocsim.virtual import Run, run

# Imported on first use, so that a replay doesn't wait for them.
_HOMES = {
    **dict.fromkeys(("Estimate", "Job", "estimate", "rough_estimate"), "estimating"),
    "Explanation": "explaining",
    "explain": "explaining",
    "Fit": "fitting",
    "fit": "fitting",
    "footprint": "probing",
    "probe": "probing",
    "Readings": "readings",
    "record": "recorder",
    "record_command": "recorder",
    "Run": "virtual",
    "run": "virtual",
    "tune": "tuning",
    "Tuning": "tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'allocsim' has no attribute {name!r}")
    return getattr(importlib.import_module(f"allocsim.{_HOMES[name]}"), name)


__all__ = [
    "Block",
    "DeviceResult",
    "Estimate",
    "Explanation",
    "Fit",
    "Gpu",
    "InputError",
    "Job",
    "Ledger",
    "Oom",
    "Op",
    "OutOfMemoryError",
    "Peak",
    "Pool",
    "Range",
    "Readings",
    "Result",
    "Run",
    "Simulator",
    "Timeline",
    "Trace",
    "Tuning",
    "Verification",
    "estimate",
    "explain",
    "find_gpu",
    "fit",
    "footprint",
    "known_gpus",
    "load",
    "probe",
    "record",
    "record_command",
    "replay",
    "rough_estimate",
    "run",
    "tune",
    "verify",
]
