"""What a replay finds."""

import os
import pickle
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from allocsim._util.display import Displayed
from allocsim._util.files import TRACE, write_atomically
from allocsim.analysis.oom import Oom
from allocsim.analysis.replay.what_if import WhatIf
from allocsim.analysis.verdict import Verdict
from allocsim.errors import InputError
from allocsim.models.allocators import Model, TorchModel
from allocsim.models.allocators.layout import Layout
from allocsim.models.allocators.torch.snapshot_export import as_snapshot
from allocsim.models.gpus import Gpu, Machine
from allocsim.models.ledger import Ledger, Peak, Range, Timeline
from allocsim.trace import DeviceTrace, Op, Rows, Trace


class RequestCost(NamedTuple):
    """What one request did to the totals."""

    event: int
    op: str
    id: str | None
    size: int | None
    reserved_delta: int
    delta: int
    """By how much ``cudaMemGetInfo``'s free figure fell."""
    committed: int
    measured_delta: int | None
    failed: bool


@dataclass(frozen=True)
class DeviceResult:
    """The answer for one GPU. Sizes are in bytes."""

    device: int
    what_if: bool
    """False when this reproduces the recording."""
    model: Model = field(repr=False)
    """With any memory fraction that the program set on this GPU."""
    machine: Machine = field(repr=False)
    peak: Peak
    ledger: Ledger
    """At the peak of reserved memory, and then of allocated."""
    retries: int
    verdict: Verdict
    assumptions: tuple[str, ...]
    """Whatever makes this answer less than exact."""
    memory_stats: dict[str, int]
    """Counters under the names that ``torch.cuda.memory_stats()`` gives them."""
    trace: DeviceTrace = field(repr=False, compare=False)
    make_timeline: Callable[[], Timeline] = field(repr=False, compare=False)
    make_layout: Callable[[int], Rows] = field(repr=False, compare=False)
    """The pieces of reserved memory after so many requests."""
    simulated: WhatIf | None = field(default=None, repr=False, compare=False)

    @property
    def oom(self) -> Oom | None:
        """The last request whose failure reached the program."""
        return self.verdict.oom

    @property
    def capacity(self) -> int | None:
        """The room for allocations that the replay had, or that the card would have."""
        return self.machine.capacity

    @property
    def is_tight(self) -> bool:
        """It would overrun the card with the context at the top of its range."""
        return self.machine.is_near_limit(self.peak.committed)

    @property
    def nvidia_smi(self) -> Range | None:
        """This process's predicted row at the peak, if the card is known."""
        return self.machine.nvidia_smi(self.peak.committed)

    @property
    def measured_nvidia_smi(self) -> int | None:
        """The most that NVML read for the process while it was recorded."""
        card = self.trace.card
        return card.nvidia_smi if card and not card.is_virtual else None

    @cached_property
    def timeline(self) -> Timeline:
        """The ledger after each request. It is computed on first use."""
        return self.make_timeline()

    @property
    def peak_index(self) -> int | None:
        """Where in the timeline ``ledger`` was taken. None if nothing happened."""
        line = self.timeline
        if len(line) == 0:
            return None
        return int(np.argmax(np.where(line.reserved == line.reserved.max(), line.allocated, -1)))

    @property
    def oom_index(self) -> int | None:
        line = self.timeline
        if self.oom is None or self.oom.event < 0:
            return None
        is_allocation = np.isin(line.requests["op"], (Op.ALLOC, Op.ATTEMPT))
        return int(np.flatnonzero(is_allocation & (line.event == self.oom.event))[-1])

    @property
    def oom_or_peak_index(self) -> int | None:
        """The moment to explain: the OOM, or else the peak."""
        return self.oom_index if self.oom else self.peak_index

    @property
    def oom_or_peak_ledger(self) -> Ledger:
        return self.oom.ledger if self.oom else self.ledger

    def layout_at(self, position: int) -> Layout:
        """The segments and blocks after that entry of the timeline. Only PyTorch's model has any,
        and not for a log that is followed as recorded."""
        has_start = int(self.timeline.event[0] < 0)
        return Layout.of(self.make_layout(position + 1 - has_start), self.trace)

    def costs(self) -> Iterator[RequestCost]:
        """What each request cost, up to where the replay stopped."""
        timeline, device_trace = self.timeline, self.trace
        skip = int((timeline.event < 0).sum())
        committed = timeline.committed
        changes = (np.diff(timeline.reserved, prepend=0), np.diff(committed, prepend=0))
        columns = (*changes, committed, timeline.address)
        requests = timeline.requests[["event", "op", "block", "size"]][skip:].tolist()
        totals = zip(*(column[skip:].tolist() for column in columns), strict=True)
        for (event, op, block, size), (reserved_delta, delta, total, address) in zip(
            requests, totals, strict=True
        ):
            has_block = op <= Op.COMPLETE
            name = (
                device_trace.block_names[block]
                if has_block and device_trace.block_names
                else str(block)
            )
            yield RequestCost(
                event,
                Op(op).name.lower(),
                name if has_block else None,
                size if has_block else None,
                reserved_delta,
                delta,
                total,
                device_trace.measured_deltas[event] if device_trace.measured_deltas else None,
                failed=op in (Op.ALLOC, Op.ATTEMPT) and size > 0 and address == 0,
            )

    def to_dict(self, events: bool = False) -> dict[str, Any]:
        oom = self.oom
        result: dict[str, Any] = {
            "device": self.device,
            "what_if": self.what_if,
            "verdict": self.verdict.to_dict(),
            "capacity": self.capacity,
            "peak": asdict(self.peak),
            "nvidia_smi": self.nvidia_smi and asdict(self.nvidia_smi),
            "measured_nvidia_smi": self.measured_nvidia_smi,
            "ledger": self.ledger.to_dict(),
            "retries": self.retries,
            "oom": oom and {"event": oom.event, "requested": oom.requested},
            "ledger_at_oom": oom and oom.ledger.to_dict(),
            "room_at_oom": oom and oom.limit,
            "assumptions": list(self.assumptions),
            "memory_stats": dict(self.memory_stats),
        }
        if events:
            result["events"] = [cost._asdict() for cost in self.costs()]
        return result


@dataclass(frozen=True)
class Result(Displayed):
    """The answers for each GPU of a trace, which are never added together."""

    devices: tuple[DeviceResult, ...]
    """Those that failed first, and otherwise by number."""
    model: Model
    trace: Trace = field(repr=False, compare=False)

    @property
    def gpu(self) -> Gpu | None:
        """The card that was asked for, or else the one that the trace names."""
        return self.worst.machine.gpu

    @property
    def fits(self) -> bool:
        return all(device.verdict.fits for device in self.devices)

    @property
    def is_complete(self) -> bool:
        """Whether the trace reaches the end of the program."""
        return all(
            device.trace.is_complete and not device.trace.ends_at_oom for device in self.devices
        )

    @property
    def worst(self) -> DeviceResult:
        """The GPU that matters: the first that failed, or else the fullest."""
        if not self.fits:
            return self.devices[0]
        return max(self.devices, key=lambda device: device.peak.committed)

    def subject(self, device: DeviceResult) -> str:
        """What a sentence calls that GPU."""
        return f"GPU {device.device}" if len(self.devices) > 1 or device.device else "The job"

    def save_snapshot(self, path: str | os.PathLike[str]) -> None:
        """Save a what-if as the snapshot that PyTorch would have made, for its own viewer."""
        what_ifs = [device.simulated for device in self.devices if device.simulated]
        if len(what_ifs) < len(self.devices) or not isinstance(self.model, TorchModel):
            raise InputError(
                "only a what-if with PyTorch's native allocator can be saved as a snapshot; "
                "--conf or --capacity makes one"
            )
        snapshot = as_snapshot(what_ifs, self.model, self.trace)
        write_atomically(path, pickle.dumps(snapshot, protocol=4), TRACE)

    def to_dict(self, events: bool = False) -> dict[str, Any]:
        """What ``allocsim replay --json`` prints. ``events`` adds each request's cost."""
        return {
            "gpu": self.gpu and self.gpu.name,
            "fits": self.fits,
            "complete": self.is_complete,
            "allocator": self.model.name,
            **self.model.to_dict(),
            "devices": [device.to_dict(events) for device in self.devices],
        }
