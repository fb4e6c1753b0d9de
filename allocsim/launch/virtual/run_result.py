"""What a run on the virtual GPU finds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from allocsim._util.display import Displayed
from allocsim._util.notes import Note, risk
from allocsim.analysis.replay import Result, replay
from allocsim.launch.virtual.sandbox import FileChange
from allocsim.models.gpus import Gpu
from allocsim.trace import Trace, VirtualRunInfo

# Workspaces in a public trace of a V100 run from nothing to about this many times the model's.
_LARGEST_WORKSPACE_FACTOR = 4


@dataclass(frozen=True)
class Run(Displayed):
    status: int
    """The command's, but 1 if it succeeded and does not fit. A stop after enough steps counts as
    success, and one with a ``problem`` is 2."""
    has_failed: bool
    """The command did, or one of its processes that used the GPU."""
    result: Result | None
    """For the process that failed or took most. None if the command failed before any did."""
    problem: str | None
    """Why the run had to be stopped."""
    diverted: tuple[FileChange, ...]
    blocked: tuple[str, ...]
    """The uploads that were not made."""
    traces: tuple[Path, ...]
    processes: int
    """How many used the GPU."""

    @property
    def fits(self) -> bool | None:
        """None if the command failed for another reason, so that nothing can be said."""
        if self.result is not None and not self.result.fits:
            return False
        return None if self.has_failed else True

    @property
    def virtual_run(self) -> VirtualRunInfo | None:
        return self.result.worst.trace.virtual_run if self.result else None

    @property
    def steps_left(self) -> int | None:
        """If its tensors keep growing: how many more such steps they have room for."""
        leak = self.result.worst.verdict.leak if self.result else None
        return leak.steps_left if leak else None

    def to_dict(self) -> dict[str, Any]:
        return {
            **(self.result.to_dict() if self.result else {"devices": []}),
            "fits": self.fits,
            "complete": bool(self.result and self.result.is_complete and not self.has_failed),
            "status": self.status,
            "problem": self.problem,
            "steps": self.virtual_run.steps if self.virtual_run else 0,
            "steps_left": self.steps_left,
            "diverted": [change._asdict() for change in self.diverted],
            "blocked": list(self.blocked),
            "traces": list(map(str, self.traces)),
        }


def replay_each(traces: Sequence[Trace], gpu: Gpu) -> list[Result]:
    """Replays the trace of each process. The job has trained if any of them has."""
    steps = max(
        (t.devices[0].virtual_run.steps for t in traces if t.devices[0].virtual_run), default=0
    )
    return [_replay(trace, gpu, steps) for trace in traces]


def _replay(trace: Trace, gpu: Gpu, steps: int) -> Result:
    virtual_run = trace.devices[0].virtual_run
    assert virtual_run is not None
    device_trace = replace(
        trace.devices[0], virtual_run=replace(virtual_run, steps=virtual_run.steps or steps)
    )
    result = replay(replace(trace, devices=(device_trace,)), gpu=gpu)
    device = result.worst
    notes = (*device.notes, *_about_workspaces(trace, virtual_run))
    return replace(result, devices=(replace(device, notes=notes),))


def _about_workspaces(trace: Trace, virtual_run: VirtualRunInfo) -> Iterator[Note]:
    """Replays the trace with smaller and larger workspaces, to show how much they matter."""
    device_trace = trace.devices[0]
    is_workspace = np.isin(device_trace.requests["size"], virtual_run.workspaces)
    if not is_workspace.any():
        return
    peaks = []
    for factor in (0, 1, _LARGEST_WORKSPACE_FACTOR):
        requests = device_trace.requests.copy()
        requests["size"][is_workspace] = np.maximum(requests["size"][is_workspace] * factor, 1)
        other = replace(device_trace, requests=requests, recording=None, card=None)
        peaks.append(replay(replace(trace, devices=(other,))).worst.peak.reserved)
    yield risk(
        "virtual.workspaces", factor=_LARGEST_WORKSPACE_FACTOR, low=min(peaks), high=max(peaks)
    )
