"""Live memory by call site, at any event."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from allocsim._core import Op
from allocsim._inject.virtual import BACKWARD_FILE
from allocsim._util.sizes import MiB
from allocsim.trace.requests import DeviceTrace
from allocsim.trace.rows import Rows
from allocsim.trace.stacks import Frame, Stacks

NO_STACK = "no Python stack"
CUBLAS_WORKSPACE, _HOPPERS_WORKSPACE = 8_519_680, 32 * MiB


@dataclass(frozen=True)
class Holder:
    """A line of the program, and the memory that it allocated."""

    site: str
    """Such as ``train.py:12 in step``, with as many folders as it takes to tell files apart."""
    size: int
    blocks: int
    file: str | None = None
    """The whole path. None where the trace has no Python stack for these blocks."""
    line_number: int | None = None


def live_blocks(device_trace: DeviceTrace, event: int) -> Rows:
    """The requests that made the blocks which are in use after an event. The start is -1."""
    requests, start = device_trace.requests, device_trace.start.blocks
    done = requests["event"].astype(np.int64) <= event
    is_live = np.zeros(len(device_trace.alloc_events), bool)
    is_live[: len(start)] = ~start["awaiting"]
    is_live[requests["block"][done & (requests["op"] == Op.ALLOC)]] = True
    is_live[requests["block"][done & device_trace.is_free]] = False
    return device_trace.alloc_events[is_live]


def holders_of(blocks: Rows, stacks: Stacks, in_libraries: bool = False) -> list[Holder]:
    """The blocks by call site, largest first. ``Stacks.call_site`` picks a stack's line."""
    numbers, inverse, counts = np.unique(blocks["stack"], return_inverse=True, return_counts=True)
    sizes = np.zeros(len(numbers), np.int64)
    np.add.at(sizes, inverse, blocks["size"])
    return by_call_site(
        zip(numbers.tolist(), sizes.tolist(), counts.tolist(), strict=True), stacks, in_libraries
    )


def by_call_site(
    amounts: Iterable[tuple[int, int, int]], stacks: Stacks, in_libraries: bool = False
) -> list[Holder]:
    """Adds up (stack, bytes, block count) tuples by call site, and puts the largest sum first."""
    totals: dict[Frame | None, tuple[int, int]] = {}
    for stack, size, count in amounts:
        frame = stacks.call_site(stack, in_libraries)
        size_so_far, count_so_far = totals.get(frame, (0, 0))
        totals[frame] = size_so_far + size, count_so_far + count
    names = _short_names({frame.filename for frame in totals if frame})
    holders = (
        Holder(f"{names[at.filename]}:{at.line} in {at.name[:40]}", *sums, at.filename, at.line)
        if at
        else Holder(NO_STACK, *sums)
        for at, sums in totals.items()
    )
    return sorted(holders, key=lambda holder: -holder.size)


def is_cublas_workspace(live: Rows, device_trace: DeviceTrace, stacks: Stacks) -> NDArray[np.bool_]:
    """The usual workspace is known by its size, which nothing else has.

    Hopper's is 32 MiB, as many tensors are. So a block of that size counts only if it is never
    freed, was made inside an operator, and is the only one that its stack keeps on its stream.
    """
    found: NDArray[np.bool_] = live["size"] == CUBLAS_WORKSPACE
    maybe = (live["size"] == _HOPPERS_WORKSPACE) & ~found.any()
    maybe &= ~np.isin(live["block"], device_trace.requests["block"][device_trace.is_free])
    counts = Counter(live[["stack", "stream"]][maybe].tolist())
    for index in np.flatnonzero(maybe):
        frames = stacks[int(live["stack"][index])]
        frames = [] if frames and frames[0].filename == BACKWARD_FILE else frames
        python = [frame for frame in frames if frame.is_python]
        in_operator = python[0].name == "forward" if python else len(stacks) > 1
        is_alone = counts[live[["stack", "stream"]][index].tolist()] == 1
        if len(python) < len(frames):
            found[index] = any("Blas" in f.name or "Workspace" in f.name for f in frames)
        else:
            found[index] = in_operator and is_alone
    return found


def _short_names(paths: Iterable[str]) -> Mapping[str, str]:
    """For each path, its shortest ending that no other path has."""
    names: dict[str, str] = {}
    waiting, depth = {path: re.split(r"[/\\]", path) for path in paths}, 1
    while waiting:
        alike = defaultdict(list)
        for path, parts in waiting.items():
            alike["/".join(parts[-depth:])].append(path)
        for ending, group in alike.items():
            for path in group:
                if len(group) == 1 or len(waiting[path]) <= depth:
                    names[path] = ending[-60 * depth :]
                    del waiting[path]
        depth += 1
    return names
