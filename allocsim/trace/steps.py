"""Telling a program's steps apart, from its requests alone."""

from collections import Counter
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from allocsim.trace import DeviceTrace, Op, Stacks

Positions = NDArray[np.intp]

_FEWEST_STEPS = 3
_MOST_UNEVENNESS = 2
_LEAST_COVER = 0.5
_MOST_COUNTS_TRIED = 5
# A few roughly even distances may be chance, unless several call sites agree on their count.
_PAST_CHANCE, _VOTES_PAST_CHANCE = 8, 3


def find_steps(device_trace: DeviceTrace, stacks: Stacks) -> Positions:
    """The position among the requests at which each step begins. Empty if none can be told.

    Some call sites, or sizes, come up once in every step, and so at even distances. The count that
    most of them share is the number of steps. A step begins where the least memory is live.
    """
    requests = device_trace.requests
    allocations = np.flatnonzero(requests["op"] == Op.ALLOC)
    by_site, by_size = (
        _regular(allocations, requests[column][allocations], len(requests))
        for column in ("stack", "size")
    )
    votes, sites = Counter(map(len, by_site + by_size)), Counter(map(len, by_site))
    for count in sorted(votes, key=lambda count: (-votes[count], count))[:_MOST_COUNTS_TRIED]:
        beat = min((b for b in by_site + by_size if len(b) == count), key=lambda beat: beat[0])
        is_sure = np.ptp(np.diff(beat)) == 0 or (
            device_trace.virtual_run and device_trace.virtual_run.steps == count
        )
        is_past_chance = is_sure or count >= _PAST_CHANCE or sites[count] >= _VOTES_PAST_CHANCE
        bounds = np.searchsorted(allocations, beat[max(count // 2 - 2, 0) :][:4])
        samples = (requests["stack"][allocations[start:end]] for start, end in pairwise(bounds))
        if is_past_chance and not any(_is_one_layer(sample, stacks) for sample in samples):
            live = device_trace.live_after_each_request
            lead_ins = [int(np.argmin(live[start:end][::-1])) for start, end in pairwise(beat)]
            return np.unique(np.maximum(beat - int(np.median(lead_ins)), 0))
    return np.zeros(0, np.intp)


def _is_one_layer(numbers: NDArray[np.uint32], stacks: Stacks) -> bool:
    """A model's layers repeat too, but within one line of a forward(), or within backward()."""
    calls = [[f for f in stacks[int(number)] if f.is_python] for number in np.unique(numbers)]
    if not any(calls):
        return any(name.endswith(b".py") for name in stacks.strings)
    shared = set.intersection(*(set(frames) for frames in calls if frames))
    return any(frame.name in ("forward", "backward") for frame in shared)


def _regular(positions: Positions, keys: NDArray[np.generic], length: int) -> list[Positions]:
    """For each key that comes at even distances through most of the trace, its positions."""
    order = np.argsort(keys, kind="stable")
    _, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    positions = positions[order]
    spans = positions[starts + counts - 1] - positions[starts]
    covers = (counts >= _FEWEST_STEPS) & (spans * counts >= _LEAST_COVER * length * (counts - 1))
    found = []
    for start, count in zip(starts[covers], counts[covers], strict=True):
        beat = positions[start : start + count]
        # The first step also builds the optimizer's state, or compiles.
        gaps = np.diff(beat)[1 if count > _FEWEST_STEPS else 0 :]
        if gaps.max() <= _MOST_UNEVENNESS * gaps.min():
            found.append(beat)
    return found


def step_peaks(device_trace: DeviceTrace, starts: Positions) -> NDArray[np.int64]:
    """The most that is live in each step."""
    return np.maximum.reduceat(device_trace.live_after_each_request, starts)
