"""Who holds a trace's memory at one moment, and what grows from step to step."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from allocsim._util.sizes import MiB
from allocsim.analysis.replay import DeviceResult, Layout
from allocsim.models.allocators.layout import Use
from allocsim.trace import DeviceTrace, Op, Rows, Trace
from allocsim.trace.growth import find_growth

NO_STACK = "no Python stack"
_MOST_LISTED = 20
_CUBLAS_WORKSPACE, _HOPPERS_WORKSPACE = 8_519_680, 32 * MiB


@dataclass(frozen=True)
class Holder:
    site: str
    """The innermost line of the user's own Python, with its function."""
    size: int
    blocks: int


@dataclass(frozen=True)
class Pin:
    """Small blocks that keep larger segments from going back to the driver."""

    site: str
    size: int
    blocks: int
    segments: int
    stranded: int


@dataclass(frozen=True)
class GrowingSite:
    site: str
    per_step: int


@dataclass(frozen=True)
class Inspection:
    holders: tuple[Holder, ...]
    pins: tuple[Pin, ...]
    idle_by_stream: dict[str, int]
    idle_by_pool: dict[str, int]
    survives_empty_cache: int
    """At that moment: all that is reserved and not releasable."""
    cublas_workspaces: int
    """Part of that. They last as long as the process."""
    steps: int
    growth: tuple[GrowingSite, ...]
    """What each step adds to live memory, largest first."""
    steps_left: int | None
    """At most so many more, before the capacity is full."""


def inspect(trace: Trace, device: DeviceResult) -> Inspection:
    """At its OOM, or else at its peak."""
    return _Inspector(trace, device.trace).run(device, device.oom_or_peak_index)


def _freed_by(requests: Rows) -> NDArray[np.uint32]:
    return requests["block"][np.isin(requests["op"], (Op.FREE, Op.FREE_LATER))]


class _Inspector:
    def __init__(self, trace: Trace, device_trace: DeviceTrace) -> None:
        self._trace, self._device_trace = trace, device_trace
        self._site = cache(self._site_of)

    def _site_of(self, stack: int) -> str:
        frame = self._trace.stacks.users_frame(stack)
        return f"{frame.place} in {frame.name[:40]}" if frame else NO_STACK

    def _name(self, birth: np.void) -> str:
        is_workspace = birth["size"] == _CUBLAS_WORKSPACE
        return "a cuBLAS workspace" if is_workspace else self._site(int(birth["stack"]))

    def run(self, device: DeviceResult, position: int | None) -> Inspection:
        live = self._live(device, position)
        layout = None if position is None else device.layout_at(position)
        is_workspace = self._is_workspace(live)
        survives = 0
        if position is not None:
            survives = int(
                device.timeline.reserved[position] - device.timeline.releasable[position]
            )
        growth = find_growth(self._device_trace, self._trace.stacks)
        by_site: Counter[str] = Counter()
        for stack, rise in growth.by_stack.items():
            by_site[self._site(stack)] += rise.size
        limit, left = device.verdict.limit, None
        if growth.per_step and limit and not device.oom:
            cost = growth.cost_per_step(device.model, device.machine)
            left = growth.steps_left(self._device_trace, limit, cost)
        return Inspection(
            holders=self._holders(live[~is_workspace], live[is_workspace]),
            pins=self._pins(layout) if layout else (),
            idle_by_stream=self._idle(layout, "stream") if layout else {},
            idle_by_pool=self._idle(layout, "pool") if layout else {},
            survives_empty_cache=survives,
            cublas_workspaces=int(live["size"][is_workspace].sum()),
            steps=growth.steps,
            growth=tuple(GrowingSite(*entry) for entry in by_site.most_common(_MOST_LISTED)),
            steps_left=left,
        )

    def _live(self, device: DeviceResult, position: int | None) -> Rows:
        """The requests that made the blocks which are then in use."""
        alloc_events = self._device_trace.alloc_events
        is_live = np.zeros(len(alloc_events), bool)
        is_live[: len(self._device_trace.start.blocks)] = ~self._device_trace.start.blocks[
            "awaiting"
        ]
        if position is not None:
            line = device.timeline
            made = line.requests[: position + 1][line.event[: position + 1] >= 0]
            if position == device.oom_index:
                made = made[:-1]
            is_live[made["block"][made["op"] == Op.ALLOC]] = True
            is_live[_freed_by(made)] = False
        alloc_events = alloc_events.copy()
        alloc_events["block"] = np.arange(len(alloc_events))
        return alloc_events[is_live]

    def _is_workspace(self, live: Rows) -> NDArray[np.bool_]:
        """One size is cuBLAS's alone. A block of the other must also be made in an operator, be the
        only one that its line keeps, and never be freed."""
        freed = _freed_by(self._device_trace.requests)
        found: NDArray[np.bool_] = live["size"] == _CUBLAS_WORKSPACE
        maybe = (live["size"] == _HOPPERS_WORKSPACE) & ~np.isin(live["block"], freed) & ~found.any()
        counts = Counter(live[["stack", "stream"]][maybe].tolist())
        for index in np.flatnonzero(maybe):
            frames = self._trace.stacks[int(live["stack"][index])]
            python = [frame for frame in frames if frame.is_python]
            in_operator = python[0].name == "forward" if python else len(self._trace.stacks) > 1
            is_alone = counts[live[["stack", "stream"]][index].tolist()] == 1
            if len(python) < len(frames):
                found[index] = any("Blas" in f.name or "Workspace" in f.name for f in frames)
            else:
                found[index] = in_operator and is_alone
        return found

    def _by_site(self, blocks: Rows) -> dict[str, tuple[int, int]]:
        """Bytes and blocks, largest first."""
        stacks, inverse, counts = np.unique(
            blocks["stack"], return_inverse=True, return_counts=True
        )
        sizes = np.zeros(len(stacks), np.int64)
        np.add.at(sizes, inverse, blocks["size"])
        totals: defaultdict[str, tuple[int, int]] = defaultdict(lambda: (0, 0))
        for stack, size, count in zip(
            stacks.tolist(), sizes.tolist(), counts.tolist(), strict=True
        ):
            site = self._site(stack)
            totals[site] = (totals[site][0] + size, totals[site][1] + count)
        return dict(sorted(totals.items(), key=lambda entry: -entry[1][0]))

    def _holders(self, tensors: Rows, workspaces: Rows) -> tuple[Holder, ...]:
        holders = [Holder(site, *totals) for site, totals in self._by_site(tensors).items()]
        if len(workspaces):
            holders.append(
                Holder("cuBLAS workspaces", int(workspaces["size"].sum()), len(workspaces))
            )
        return tuple(sorted(holders, key=lambda holder: -holder.size)[:_MOST_LISTED])

    def _pins(self, layout: Layout) -> tuple[Pin, ...]:
        blocks, in_use = layout.blocks, ~layout.is_free
        used = layout.by_segment(blocks["size"] * in_use)
        stranded = layout.by_segment((blocks["size"] - blocks["idle"]) * ~in_use)
        bounds = np.append(layout.segment_starts, len(layout))
        groups: defaultdict[str, NDArray[np.int64]] = defaultdict(lambda: np.zeros(4, np.int64))
        for segment in np.flatnonzero((used > 0) & (stranded > used) & (stranded > 2 * MiB)):
            inside = slice(bounds[segment], bounds[segment + 1])
            blocks = layout.alloc_events[inside][in_use[inside]]
            # The oldest block has pinned it longest, and is the likeliest to stay.
            sites = list(dict.fromkeys(map(self._name, blocks[np.argsort(blocks["block"])])))
            name = ", ".join(sites[:2]) + (f" and {len(sites) - 2} more" if sites[2:] else "")
            groups[name] += (used[segment], len(blocks), 1, stranded[segment])
        pins = (Pin(name, *sums.tolist()) for name, sums in groups.items())
        return tuple(sorted(pins, key=lambda pin: -pin.stranded)[:_MOST_LISTED])

    def _idle(self, layout: Layout, column: str) -> dict[str, int]:
        free = layout.blocks[layout.blocks["use"] == Use.FREE]
        sizes: Counter[str] = Counter()
        for number, size in zip(free[column].tolist(), free["size"].tolist(), strict=True):
            pool = f"private pool {number}" if number else "default"
            sizes[self._trace.streams[number] if column == "stream" else pool] += size
        return dict(sizes.most_common(_MOST_LISTED))
