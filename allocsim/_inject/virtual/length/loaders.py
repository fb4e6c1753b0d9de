"""Follows each DataLoader, and shortens its epochs if the job is too long to finish."""

from __future__ import annotations

import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from ....run_record import Journal, ShortenedLoop
from .. import variation
from ..journal import record, run_config, users_line, write_journal
from ..patching import patch
from .batches import DataSet, Sizes, copy_of, raise_records, scan
from .undrawn import Samples

_RECENT = 2.0  # In seconds.

_data_sets: dict[tuple[Any, ...], DataSet] = {}
_shortened: dict[DataSet, ShortenedLoop] = {}
_open: weakref.WeakSet[Epoch] = weakref.WeakSet()


def follow_loaders() -> None:
    base = torch.utils.data.dataloader._BaseDataLoaderIter

    @patch(base, "__next__")
    def fetch(original: Any, iterator: Any) -> Any:
        if "_allocsim" not in vars(iterator):
            iterator._allocsim = Epoch(iterator)
        return iterator._allocsim.next_batch(partial(original, iterator))

    @patch(base, "_reset")
    def begin_again(original: Any, iterator: Any, *args: Any, **kwargs: Any) -> None:
        vars(iterator).pop("_allocsim", None)
        original(iterator, *args, **kwargs)


def in_use() -> list[Epoch]:
    return sorted(_open, key=lambda epoch: epoch.fetched_at)


def current() -> Epoch | None:
    """The epoch that feeds the work in progress."""
    return next((epoch for epoch in in_use()[-1:] if epoch.is_recent), None)


def shortened_training() -> Epoch | None:
    return next((epoch for epoch in _open if epoch.is_ending and epoch.trains), None)


def has_batches_to_show() -> bool:
    """Whether the first of a loader's shortened epochs has yet to run its largest batches."""
    return any(epoch.rest and epoch.is_first_shortened for epoch in _open)


class Epoch:
    """One pass over a loader."""

    def __init__(self, iterator: Any) -> None:
        self.place, self.length, self.position = users_line(), _length_of(iterator), -1
        self.rest: deque[tuple[int, Any]] | None = None
        """Once the loader is no longer asked: the largest batches, with their positions."""
        self.is_first_shortened = False
        self.fetched_at = self._began_at = time.monotonic()
        self._loading = self._longest_wait = 0.0
        key = self.place, self.length, type(iterator._dataset)
        self._data = _data_sets.setdefault(key, DataSet())
        self._records: Sizes = {}
        self._samples, self._draws = Samples(iterator), variation.draws[key[1:]]
        self._first_step = self._step = record.steps
        self._batches_a_step, self._last_step_at, self._filler = 1, -1, None
        _open.add(self)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.look_at_undrawn_samples()

    def look_at_undrawn_samples(self) -> None:
        samples, draws = self._samples, self._draws
        is_partial = samples.is_partial or self.position + 1 < (self.length or 0)
        is_wanted = draws.possible is None and not (run_config().steps or self._data.is_shortened)
        if is_wanted and is_partial and samples.is_random and samples.may_differ:
            draws.possible, draws.place = samples.largest_batch(), self.place

    @property
    def trains(self) -> bool:
        return record.steps > self._first_step

    @property
    def is_ending(self) -> bool:
        return self.rest is not None and self._filler is None

    @property
    def is_recent(self) -> bool:
        return time.monotonic() - self.fetched_at < _RECENT + 2 * self._longest_wait

    @property
    def can_be_shortened(self) -> bool:
        return self._data.repeats_a_batch or not self._data.is_shortened

    def has_come_to(self, step: int) -> bool:
        """Whether the whole epoch would be at that step of the job, or this one is about to end."""
        is_due = self._first_step + self.position // self._batches_a_step >= step
        return is_due or len(self.rest or ()) <= self._batches_a_step

    def shorten(self) -> None:
        """It takes effect at the next batch."""
        is_slow = self._loading > (time.monotonic() - self._began_at) / 3
        self._data.repeats_a_batch = bool(is_slow and self.length and not self._data.is_shortened)
        self._data.is_shortened = True
        if self._filler is not None:
            self._filler = None
            self._note_shortened()

    def next_batch(self, fetch: Callable[[], Any]) -> Any:
        start, has_stepped = time.monotonic(), record.steps > self._step
        self._longest_wait = max(self._longest_wait, start - self.fetched_at)
        if has_stepped:
            self._batches_a_step = max(self.position - self._last_step_at, 1)
            self._last_step_at, self._step = self.position, record.steps
        is_between_steps = has_stepped or not (self.trains or self._data.trains)
        if self.rest is None and self._data.is_shortened and self.position > 0 and is_between_steps:
            self._find_largest(fetch)
        try:
            return self._fetch(fetch) if self.rest is None else self._known_batch()
        except StopIteration:
            _open.discard(self)
            self.look_at_undrawn_samples()
            raise
        finally:
            self.fetched_at = time.monotonic()
            self._loading += self.fetched_at - start

    def _fetch(self, fetch: Callable[[], Any]) -> Any:
        batch, self.position = fetch(), self.position + 1
        self._data.seen = max(self._data.seen, self.position + 1)
        raise_records(self._records, sizes := self._data.note(batch))
        self._draws.note(sizes["", "total"])
        record.has_uneven_batches |= self._data.is_uneven
        if self._samples.is_shuffled and (self._data.is_uneven or self._data.names_its_data):
            variation.is_shuffled.set()
        return batch

    def _known_batch(self) -> Any:
        assert self.rest is not None
        if self._filler is None and self.rest:
            self.position, batch = self.rest.popleft()
            return batch
        if self._filler is None or self.position + 1 >= (self.length or 0):
            raise StopIteration
        self.position += 1
        is_due = self.rest and self.rest[0][0] <= self.position
        return self.rest.popleft()[1] if is_due else copy_of(self._filler)

    def _find_largest(self, fetch: Callable[[], Any]) -> None:
        data, period, start = self._data, self._batches_a_step, self.position + 1
        self.is_first_shortened, data.trains = data not in _shortened, self.trains
        most = None if self.length is None else self.length - start
        # A trainer evaluates after the next step, and a batch more shows what that leaves.
        fewest = period + 1 if self.trains and self.is_first_shortened else 1
        write_journal(Journal(shortened=[self.place]))
        found = scan(fetch, data, self._records, most, fewest + period - 1)
        data.seen = max(data.seen, start + found.length)
        length = found.length if found.has_ended else most
        chosen = found.to_run(data.larger_than(self._records), period, fewest, length or 0)
        self.rest = deque((start + position, batch) for position, batch in chosen)
        if data.repeats_a_batch and found.last:
            self._filler = copy_of(found.last[0][1])
        if length != len(chosen):
            self._note_shortened()

    def _note_shortened(self) -> None:
        data, keeps_length = self._data, self._filler is not None
        keeps_length &= data not in _shortened or _shortened[data].keeps_length
        _shortened[data] = ShortenedLoop(
            self.place,
            self.trains,
            self.length,
            data.seen,
            data.is_uneven or (keeps_length and data.names_its_data),
            keeps_length,
        )
        record.shortened = tuple(_shortened.values())


def _length_of(iterator: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        if not isinstance(iterator._dataset, torch.utils.data.IterableDataset):
            return min(len(iterator), sys.maxsize)
        samples = len(iterator._dataset)
        return -(-samples // (getattr(iterator._index_sampler, "batch_size", None) or 1))
    return None
