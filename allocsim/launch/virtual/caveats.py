"""Keeps those caveats of a run that could change its verdict, or move its peak by much."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from allocsim._util.notes import Note, risk
from allocsim.analysis.replay import DeviceResult, Result, replay
from allocsim.trace import DeviceTrace, Trace

# Workspaces in a public trace of a V100 run from nothing to about this many times the model's.
_LARGEST_WORKSPACE_FACTOR = 4
_LARGEST_ALL_TO_ALL = 3_300_000_000  # What NCCL has been seen to take for one.
_NOTABLE_SHARE, _NOTABLE_SIZE = 0.1, 256 << 20


def with_relevant_caveats(result: Result) -> Result:
    def kept(device: DeviceResult) -> DeviceResult:
        notes = (*device.notes, *_about_workspaces(device.trace, result.trace))
        return replace(device, notes=tuple(note for note in notes if _could_matter(note, device)))

    return replace(result, devices=tuple(map(kept, result.devices)))


def _could_matter(note: Note, device: DeviceResult) -> bool:
    reserved, oom = device.peak.reserved, device.oom
    spare = (device.capacity or 0) - device.peak.committed
    notable = max(_NOTABLE_SHARE * reserved, _NOTABLE_SIZE)
    if note.code == "virtual.workspaces":
        low, high = note.figures["low"], note.figures["high"]
        return bool(oom or high - reserved > spare or high - low > notable)
    if note.code == "virtual.lag":
        line = device.timeline
        waiting = int(line.awaiting_streams.max(initial=0))
        return waiting > (0 if oom else min(spare, notable))
    if note.code == "virtual.nccl":
        return device.verdict.fits and spare < _LARGEST_ALL_TO_ALL
    # These say only that the job may need more.
    return device.verdict.fits or note.code not in (
        "virtual.stopped",
        "virtual.taken_alike",
        "replay.recorded_oom",
    )


def _about_workspaces(device_trace: DeviceTrace, trace: Trace) -> Iterator[Note]:
    """Replays the trace with smaller and larger workspaces, to show how much they matter."""
    assert device_trace.virtual_run is not None
    is_workspace = np.isin(device_trace.requests["size"], device_trace.virtual_run.workspaces)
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
