"""Estimates how much more another run may need, where the job's batches differ in size.

A run is one draw of a shuffle or of random sizes. The next draw's largest batch may pass this
one's by about as much as the largest few differ among themselves.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from .length.batches import sizes_of
from .usage import usage

_LARGEST_FEW = 10
_SAFETY = 2  # With an exponential tail, about one run in fifty needs more than that.
_GRAIN = 1 << 20  # A list of losses grows by less.


class _Largest:
    def __init__(self) -> None:
        self.sizes: list[int] = []
        """In falling order."""
        self.live = 0
        """What was in memory before the first of them."""

    @property
    def gap(self) -> int:
        """It is 0 where the sizes have met a limit, or where there are only two of them."""
        sizes = self.sizes
        return sizes[0] - sizes[-1] if len(set(sizes)) > 2 and sizes[0] > sizes[2] else 0

    def add(self, size: int) -> None:
        self.sizes = sorted((*self.sizes, size), reverse=True)[:_LARGEST_FEW]


_passes = _Largest()
_inputs: defaultdict[int, _Largest] = defaultdict(_Largest)


def note_backward(live: int) -> None:
    """The activations of any code are in memory as its backward pass begins."""
    _passes.add(live // _GRAIN)


def note_call(model: Any, arguments: tuple[Any, ...]) -> None:
    """Inference leaves nothing in memory, so a model's input must stand for what it takes."""
    if not _passes.sizes:
        largest, size = _inputs[id(model)], sizes_of([arguments])["", "total"]
        if size > max(largest.sizes, default=0):
            largest.live = usage().live
        largest.add(size)


def margin() -> int:
    if _passes.sizes:
        return _SAFETY * _passes.gap * _GRAIN
    varied = (each for each in _inputs.values() if each.gap)
    gaps = ((usage().peak_requested - each.live) * each.gap // each.sizes[0] for each in varied)
    return _SAFETY * max([0, *gaps])
