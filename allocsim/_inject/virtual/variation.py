"""Estimates how much more another run may need, where the job's batches differ in size.

A run is one draw of a shuffle or of random sizes. The next draw's largest batch may pass this
one's by about as much as the largest few differ among themselves.
"""

from __future__ import annotations

import math
import threading
from array import array
from collections import defaultdict
from heapq import nlargest
from typing import Any

from .length.batches import sizes_of
from .usage import spare_bytes, usage

_LARGEST_FEW, _FEWEST_SIZES = 10, 5  # The first step and an epoch's last batch differ in any job.
_SAFETY = 2  # With an exponential tail, about one run in fifty needs more than that.
_ALIKE = 0.005

is_shuffled = threading.Event()
"""A loader draws uneven samples into its batches."""


class _Largest:
    def __init__(self) -> None:
        self.largest = self.live = 0
        """The latter is what was in memory before the former."""

    def note(self, size: int) -> None:
        if size > self.largest:
            self.largest, self.live = size, usage().live


class _Sizes(_Largest):
    def __init__(self) -> None:
        super().__init__()
        self.sizes = array("q")

    @property
    def margin(self) -> int:
        return max(_SAFETY * self._gap(), self._rare_sample() * is_shuffled.is_set())

    def _gap(self) -> int:
        """It is 0 where the sizes have met a limit, or where they only rise, as by a schedule."""
        draws = _changes(self.sizes)  # A size may be kept for several steps.
        falls = sum(after < before for before, after in zip(draws, draws[1:]))
        top = nlargest(_LARGEST_FEW, draws)
        is_random = falls > 1 and len(_changes(sorted(draws))) >= _FEWEST_SIZES
        return top[0] - top[-1] if is_random and _changes([top[0], top[2]])[1:] else 0

    def _rare_sample(self) -> int:
        """Two of those may land in one batch. Of more than 3 √n, two would have done so here."""
        count = len(self.sizes)
        top = nlargest(min(3 * math.isqrt(count), count // 2) + 1, self.sizes)
        return top[0] - top[-1]


def _changes(sizes: Any) -> list[int]:
    found = list(sizes[:1])
    for size in sizes:
        if abs(size - found[-1]) > _ALIKE * size:
            found.append(size)
    return found


class _Draws(_Largest):
    """The batches of a loader, in elements."""

    def __init__(self) -> None:
        super().__init__()
        self.possible: int | None = None
        """With a sample that chance may have left out."""
        self.place = ""

    @property
    def margin(self) -> int:
        return max((self.possible or 0) - self.largest, 0)


draws: defaultdict[tuple[Any, ...], _Draws] = defaultdict(_Draws)
_passes = _Sizes()
_inputs: defaultdict[int, _Sizes] = defaultdict(_Sizes)


def note_backward(live: int) -> None:
    """The activations of any code are in memory as its backward pass begins."""
    _passes.sizes.append(live)


def note_call(model: Any, arguments: tuple[Any, ...]) -> None:
    """Inference leaves nothing in memory, so a model's input must stand for what it takes."""
    if not _passes.sizes:
        own, size = _inputs[id(model)], sizes_of([arguments])["", "total"]
        own.note(size)
        own.sizes.append(size)


def margin() -> int:
    inputs: list[_Draws | _Sizes] = [*draws.values(), *(() if _passes.sizes else _inputs.values())]
    found = [*map(_in_bytes, inputs)]
    if more := _passes.margin if _passes.sizes else 0:
        least, most = min(_passes.sizes), max(_passes.sizes)
        # The gradients of the activations grow with them, and take at most about as much.
        found.append(int(more * min((usage().peak_requested - least) / (most - least), 2)))
    return max([0, *found])


def with_too_large_a_sample() -> tuple[str, ...]:
    """The lines of the loaders that hold one which didn't run, and for which there is no room."""
    return tuple(e.place for e in draws.values() if e.possible and _in_bytes(e) > spare_bytes())


def _in_bytes(inputs: _Draws | _Sizes) -> int:
    return (usage().peak_requested - inputs.live) * inputs.margin // max(inputs.largest, 1)
