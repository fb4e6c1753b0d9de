"""Finds what each iteration of a loop leaves behind on the GPU."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Generator
from typing import Any, NamedTuple, Protocol

import torch

from .. import usage
from .pace import PATIENCE, Budget

# More than this for each batch is no mere loss or count, and later code may square its size.
_NOTABLE_BYTES, _FEW_BYTES = 4096, 256
_FEWEST_SAMPLES, _CENSUS_SPAN = 9, 4


class Rise(NamedTuple):
    size: float
    """For each iteration."""
    storage: Any
    """A weak reference to a storage that lives as long as what was left, or None."""
    is_one_tensor: bool = False


class Loop(Protocol):
    def is_warm(self) -> bool:
        """Whether enough has run for the rest to be skipped."""

    def kernels_left(self) -> float: ...

    def note_growth(self) -> None: ...


def find_growth(loop: Loop) -> Generator[None, None, list[Rise]]:
    """Advance it once for each iteration. It ends when the rest may be skipped.

    Only the real loop gives the exact memory, so notable growth is followed while that is cheap.
    """
    samples = _Samples()
    yield from samples.take(2)
    while not loop.is_warm():
        yield from samples.take(1)
    if samples.is_flat:
        return []
    yield from samples.take(1)
    steps = {b - a for a, b in zip(samples.sizes[1:], samples.sizes[2:])}
    # A tensor of losses grows so, and is not worth a search.
    if len(set(samples.counts[1:])) == len(steps) == 1 and 0 <= max(steps) < _FEW_BYTES:
        return [Rise(max(steps), None)]
    yield from samples.take(_FEWEST_SAMPLES - len(samples.sizes))
    budget = Budget()
    while samples.grows_by_list or samples.grows_by_tensor:
        loop.note_growth()
        rises = yield from _census(samples)
        is_over = budget.is_spent(
            PATIENCE if loop.kernels_left() < PATIENCE * budget.kernels else 1
        )
        if is_over or sum(rise.size for rise in rises) < _NOTABLE_BYTES:
            return rises
        yield from samples.take(len(samples.sizes) // 8)
    return []


class _Samples:
    """The live bytes and blocks after each iteration."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.counts: list[int] = []

    def take(self, iterations: int) -> Generator[None, None, None]:
        for _ in range(iterations):
            if self.sizes:
                yield
            size, count = usage.totals(("requested_bytes", "current"), ("allocation", "current"))
            self.sizes.append(size)
            self.counts.append(count)

    @property
    def is_flat(self) -> bool:
        """The first iteration may differ, unless there are only two."""
        start = int(len(self.sizes) > 2)
        return len(set(zip(self.sizes[start:], self.counts[start:]))) == 1

    @property
    def grows_by_list(self) -> bool:
        first, second, third = _minima(self.counts)
        return first < second < third

    @property
    def grows_by_tensor(self) -> bool:
        return all(a < b for a, b in zip(self.sizes[1:], self.sizes[2:]))

    @property
    def slope(self) -> float:
        _, second, third = _minima(self.sizes)
        return max(third - second, 0) / (len(self.sizes) // 3)


def _minima(values: list[int]) -> list[int]:
    """Of each third. Batches of uneven sizes lift the other values."""
    third = len(values) // 3
    return [min(values[len(values) - n * third :][:third]) for n in (3, 2, 1)]


def _census(samples: _Samples) -> Generator[None, None, list[Rise]]:
    """Compares the tensors that exist at three moments."""
    old, span = _storages(), max(len(samples.sizes) // 3, _CENSUS_SPAN)
    yield from samples.take(span)
    middle = _storages()
    new = [(ref, size) for ref, size in middle.items() if ref not in old]
    yield from samples.take(2)
    rises = [Rise(size / span, ref) for ref, size in new if ref() is not None]
    unexplained = samples.slope - sum(rise.size for rise in rises)
    if unexplained < samples.slope / 2:
        return rises
    if samples.grows_by_tensor:
        # torch.cat replaces a tensor with a larger one, which is many iterations' worth.
        replaced = sorted((size for ref, size in new if ref() is None), reverse=True)
        newest = [(size, ref) for ref, size in _storages().items() if ref not in middle]
        newest.sort(key=lambda entry: -entry[0])
        gains = [(size - was, ref) for (size, ref), was in zip(newest, replaced) if size > was]
        if total := sum(gain for gain, _ in gains):
            return rises + [Rise(unexplained * gain / total, ref, True) for gain, ref in gains]
    # What autograd holds is no Python object.
    return rises if rises and not samples.grows_by_tensor else [*rises, Rise(unexplained, None)]


def _storages() -> dict[Any, int]:
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
    storages = (t.untyped_storage() for t in tensors if t.is_cuda and t.layout == torch.strided)
    return {weakref.ref(storage): storage.nbytes() for storage in storages}
