"""Finds the batch that a loader's largest sample would make, where chance may have left it out."""

from __future__ import annotations

import random
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.utils.data import Subset, default_collate

from .batches import sizes_of

_SECONDS = 2.0


class Samples:
    """Those from which a loader's batches are drawn."""

    def __init__(self, iterator: Any) -> None:
        self._data, self._collate = iterator._dataset, iterator._collate_fn
        batches = iterator._index_sampler
        sampler = getattr(batches, "sampler", batches)
        self._batch_size = getattr(batches, "batch_size", None)
        self._is_batched = iterator._auto_collation
        self.is_random = getattr(sampler, "shuffle", False) or "Random" in type(sampler).__name__
        self.is_shuffled = self.is_random and getattr(batches, "batch_size", 1) != 1
        """Chance decides which of them share a batch."""
        self.is_partial = bool(getattr(sampler, "replacement", False))
        """Even a whole epoch leaves some of them out."""
        if type(self._data) is Subset and _is_jumbled(self._data.indices):
            self._data, self.is_random, self.is_partial = self._data.dataset, True, True

    @property
    def may_differ(self) -> bool:
        """The default way to make a batch fails for samples of several sizes."""
        return self._collate is not default_collate or self._batch_size == 1

    def largest_batch(self) -> int:
        """In elements, or 0 if the samples can't be read here."""
        with suppress(Exception), _same_draws():
            end, largest, most = time.monotonic() + _SECONDS, None, -1
            for index in range(len(self._data)):
                if (size := sizes_of([sample := self._data[index]])["", "total"]) > most:
                    largest, most = sample, size
                if time.monotonic() > end:
                    break
            last = range(len(self._data))[::-1][: (self._batch_size or 1) - 1]
            batch = [largest, *(self._data[each] for each in last)]
            return sizes_of(self._collate(batch if self._is_batched else largest))["", "total"]
        return 0


def _is_jumbled(indices: Any) -> bool:
    first = list(indices[:16])
    return first != sorted(first)


@contextmanager
def _same_draws() -> Iterator[None]:
    """Reading a sample may draw numbers, which a seeded script must still get."""
    with ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy.random"):
            stack.callback(numpy.set_state, numpy.get_state())
        yield
