"""The data behind the page's timeline and its maps of the segments."""

from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allocsim.analysis.replay import DeviceResult
from allocsim.models.allocators.layout import Layout
from allocsim.models.ledger import Ledger, Timeline
from allocsim.trace import Trace

MOST_POINTS = 90_000
_MOST_PIECES = 150_000
_MOST_STACKS = 5000
_FRAMES_SHOWN = 14
_UNIT = 512  # Every line but two is a multiple of it, and small numbers pack well.


def drawings(device: DeviceResult, trace: Trace) -> dict[str, Any]:
    moments = {"At the OOM": device.oom_index, "At the peak": device.peak_index}
    layouts = {title: device.layout_at(at) for title, at in moments.items() if at is not None}
    stacks: dict[int, dict[str, Any]] = {}
    return {
        "timeline": _timeline(device) if len(device.timeline) > 1 else None,
        "maps": [_map(title, layout, trace, stacks) for title, layout in layouts.items() if layout],
        "stacks": stacks,
    }


def kept_points(line: Timeline, also: list[int]) -> NDArray[np.intp]:
    """The points to draw. Of a long timeline, each stretch keeps only its extremes."""
    count = len(line)
    if count <= MOST_POINTS:
        return np.arange(count)
    width = -(-count * 3 // MOST_POINTS)
    stretches = np.minimum(np.arange(-(-count // width) * width), count - 1).reshape(-1, width)
    allocated = line.allocated[stretches]
    picks = [line.committed[stretches].argmax(1), allocated.argmax(1), allocated.argmin(1)]
    chosen = stretches[:, 0] + np.array(picks)
    return np.unique(np.concatenate([chosen.ravel(), [0, count - 1, *also]]).astype(np.intp))


def _timeline(device: DeviceResult) -> dict[str, Any]:
    line, oom, peak = device.timeline, device.oom_index, device.peak_index
    kept = kept_points(line, [position for position in (oom, peak) if position is not None])
    columns = {each.name: getattr(line, each.name)[kept] for each in fields(Ledger)}
    limit = (
        device.oom.limit if device.oom and device.oom.limit else device.model.limit(device.machine)
    )
    return {
        "events": _differences(np.maximum(line.event[kept], 0)),
        "lines": {
            name: _differences((sizes + _UNIT // 2) // _UNIT)
            for name, sizes in columns.items()
            if sizes.any()
        },
        "unit": _UNIT,
        "capacity": limit,
        "oom": device.oom
        and {"event": max(device.oom.event, 0), "requested": device.oom.requested},
        "peak": None if peak is None else int(np.searchsorted(kept, peak)),
        "thinned": len(kept) < len(line),
    }


def _differences(values: NDArray[np.int64]) -> list[int]:
    return np.diff(values, prepend=0).tolist()  # type: ignore[no-any-return]


def _map(
    title: str, layout: Layout, trace: Trace, stacks: dict[int, dict[str, Any]]
) -> dict[str, Any]:
    """The segment map, with as many of the largest segments as the page can hold."""
    blocks, starts = layout.blocks, layout.segment_starts
    sizes, counts = layout.by_segment(blocks["size"]), np.diff(starts, append=len(layout))
    order = np.argsort(-sizes, kind="stable")
    order = order[: max(int(np.searchsorted(np.cumsum(counts[order]), _MOST_PIECES, "right")), 1)]
    chosen = np.concatenate([np.arange(starts[s], starts[s] + counts[s]) for s in order])[
        :_MOST_PIECES
    ]
    alloc_events, shown = layout.alloc_events[chosen], blocks[chosen]

    # The ledger's line for each piece. A free piece of an expandable segment may be partly idle.
    is_idle = shown["releasable"] * 2 > shown["size"]
    kinds = np.select(
        [shown["use"] > 0, is_idle & shown["is_held"], is_idle],
        [shown["use"].astype(int) - 1, 3, 4],
        2,
    )
    for stack in np.unique(alloc_events["stack"]).tolist():
        if stack and stack not in stacks and len(stacks) < _MOST_STACKS:
            stacks[stack] = _stack(trace, stack)
    return {
        "title": title,
        "omitted": int(blocks["size"].sum() - shown["size"].sum()),
        "streams": [trace.streams[number] for number in blocks["stream"][starts[order]].tolist()],
        "pools": blocks["pool"][starts[order]].tolist(),
        "counts": counts[order].tolist(),
        "sizes": shown["size"].tolist(),
        "kinds": kinds.tolist(),
        "stacks": alloc_events["stack"].tolist(),
    }


def _stack(trace: Trace, stack: int) -> dict[str, Any]:
    frames = trace.stacks[stack]
    python = [frame for frame in frames if frame.is_python]
    own = trace.stacks.call_site(stack)
    # Where a stack is long, the libraries' plumbing goes before the user's own lines do.
    shown = (
        python
        if len(python) <= _FRAMES_SHOWN
        else [f for i, f in enumerate(python) if i < 2 or not f.is_library]
    )
    return {
        "site": own.place if own else "",
        "frames": [
            [f.name[:70], f.place, not f.is_library] for f in (shown or frames)[:_FRAMES_SHOWN]
        ],
    }
