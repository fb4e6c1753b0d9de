"""Shortens the epochs of each DataLoader, and keeps its largest batches."""

from __future__ import annotations

import math
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, wraps
from typing import Any

import torch

from .. import USUAL_LENGTH
from ..journal import run_config, users_line, write_journal
from ..stopping import stop
from . import ballast
from .batches import DataSet, Sizes, raise_records, scan
from .growth import Rise, find_growth
from .pace import PATIENCE, pace
from .repetition import SHORT_JOB, Repetition
from .shards import all_shards, is_sharded

_FEWEST_GATHERED = 1024

_data_sets: dict[tuple[Any, ...], DataSet] = {}
_epochs_at: Counter[tuple[str, bool]] = Counter()
_open: weakref.WeakSet[Epoch] = weakref.WeakSet()
_gathered: dict[int, str] = {}
"""The element counts of what shortened loops have gathered on the host, and those loops."""
shortened: dict[DataSet, dict[str, Any]] = {}
"""What the recording says of each shortened loop."""


def shorten_loaders() -> None:
    base = torch.utils.data.dataloader._BaseDataLoaderIter
    fetch, reset = base.__next__, base._reset

    @wraps(fetch)
    def fetch_or_skip(iterator: Any) -> Any:
        if "_allocsim" not in vars(iterator):
            iterator._allocsim = Epoch(iterator)
        return iterator._allocsim.next_batch(partial(fetch, iterator))

    @wraps(reset)
    def begin_again(iterator: Any, *args: Any, **kwargs: Any) -> None:
        vars(iterator).pop("_allocsim", None)
        reset(iterator, *args, **kwargs)

    base.__next__, base._reset = fetch_or_skip, begin_again


def unseen_shards() -> list[str]:
    """The loops in which other ranks may get larger batches than any that ran here."""
    return [key[0] for key, data in _data_sets.items() if data.is_uneven and data.has_unseen_shards]


def shortened_training() -> Epoch | None:
    """The epoch of training that is being shortened, if any."""
    return next((epoch for epoch in _open if epoch.rest is not None and epoch.trains), None)


def note_copy(source: Any) -> None:
    """Notices a result that a shortened loop gathered on the host, and that goes back to the GPU.

    It is smaller than in the whole job, so the launcher runs again with that loop whole.
    """
    if source.is_cuda:
        for epoch in _open:
            epoch.read[source.shape[1:]] += source.numel()
    elif loop := _gathered.get(source.numel()):
        write_journal("shortened", loop)
        stop("gathered")


class Epoch:
    """One pass over a loader."""

    def __init__(self, iterator: Any) -> None:
        self.rest: deque[tuple[int, Any]] | None = None
        """Once the others are skipped: the batches still to run, with their positions."""
        self.read: Counter[Any] = Counter()
        """The elements that have been copied to the host, by the shape of a row."""
        self._place, length = users_line(), _length_of(iterator)
        self._data = _data_sets.setdefault(
            (self._place, length, type(iterator._dataset)), DataSet()
        )
        self._data.epochs += 1
        self._loop = Repetition(self._data, length, is_sharded(iterator))
        self._iterator, self._position = weakref.ref(iterator), 0
        self._records: Sizes = {}
        self._growth: Iterator[None] | None = None
        self._is_new = self._data.epochs <= 2
        _open.add(self)

    @property
    def trains(self) -> bool:
        return self._loop.trains

    @property
    def _name(self) -> str:
        return f"the {'training ' * self.trains}loop at {self._place}"

    def has_come_to(self, step: int) -> bool:
        """Whether the whole epoch would be at that step of the job, or this one is about to end."""
        loop = self._loop
        in_epoch = (loop.played + self._position) // loop.batches_a_step
        return loop.first_step + in_epoch >= step or len(self.rest or ()) <= loop.batches_a_step

    def next_batch(self, fetch: Callable[[], Any]) -> Any:
        if self.rest is None and self._loop.is_between_steps():
            self._note_step()
            if (rises := self._rises_if_ready()) is not None:
                self._skip(fetch, rises)
        if self._is_new and self._loop.work.kernels:
            pace().note_news()
        if self.rest is None:
            return self._fetch(fetch)
        if self.rest:
            self._position, batch = self.rest.popleft()
            return batch
        _gathered.update((n, self._name) for n in self.read.values() if n >= _FEWEST_GATHERED)
        self._close()
        raise StopIteration

    def _fetch(self, fetch: Callable[[], Any]) -> Any:
        data, loop = self._data, self._loop
        try:
            batch = fetch()
        except StopIteration:
            data.seen = data.length = loop.played
            if loop.is_sharded and loop.work.kernels:
                data.has_unseen_shards |= bool(data.larger_than(self._records))
            self._close()
            raise
        raise_records(self._records, sizes := data.note(batch))
        loop.note_batch(batch, sizes)
        return batch

    def _close(self) -> None:
        _open.discard(self)
        _epochs_at[self._place, self.trains] += 1
        pace().activity, self._is_new = None, False

    def _note_step(self) -> None:
        data = self._data
        if not self.trains:
            pace().activity = f"in {self._name}, batch {self._loop.played:,}"
        elif pace().steps.taken == 1:
            self._records.clear()  # Those batches ran without the optimizer's state.
        # A second epoch is worth waiting for if it has larger batches to come.
        self._is_new = _epochs_at[self._place, self.trains] < 1 + data.is_uneven
        self._is_new |= data.is_irregular and not data.work.is_spent(PATIENCE)
        if self._name in run_config().whole_loops:
            self._is_new &= not self.trains and self._loop.length is not None
        if self._loop.is_sharded and not data.has_looked_at_shards:
            self._scan_shards()

    def _scan_shards(self) -> None:
        """The largest batches are kept, and played at the end of this epoch."""
        data = self._data
        data.has_looked_at_shards = data.has_unseen_shards = True
        with suppress(Exception):  # The data set may work only in a loader's worker.
            if shards := all_shards(self._iterator()):
                found = scan(shards[0], data, {}, shards[1], 1, 0, _show_scan)
                data.has_unseen_shards = not found.has_ended
        pace().activity = None

    def _rises_if_ready(self) -> list[Rise] | None:
        """What each step leaves behind, once the rest may be skipped. Until then, None."""
        if self._name in run_config().whole_loops:
            return None
        self._growth = self._growth or find_growth(self._loop)
        try:
            return next(self._growth)
        except StopIteration as found:
            self._growth = None
            return found.value if self._loop.batches_left() > self._fewest_left() else None

    def _fewest_left(self) -> int:
        """A trainer evaluates after the next step, and a batch more shows what that leaves."""
        return self._loop.batches_a_step + 1 if self.trains and not self._data.seen else 1

    def _skip(self, fetch: Callable[[], Any], rises: list[Rise]) -> None:
        data, loop = self._data, self._loop
        left, period, fewest = loop.batches_left(), loop.batches_a_step or 1, self._fewest_left()
        most = None if left == math.inf else int(left)
        write_journal("shortened", self._name)

        affordable = 2 * SHORT_JOB * loop.played // max(loop.work.kernels, 1) * (data.epochs == 1)
        found = scan(fetch, data, self._records, most, fewest + period - 1, affordable, _show_scan)
        pace().activity = None
        length = found.length if found.has_ended else most
        # Those of earlier epochs and of other ranks.
        others = data.larger_than(self._records) if data.epochs > 1 or loop.is_sharded else []
        self.rest = found.to_play(others, period, fewest, length or 0)

        skipped = max((USUAL_LENGTH if length is None else length) - len(self.rest), 0) // period
        data.seen = max(data.seen, loop.played + found.length)
        data.length = data.length if length is None else loop.played + length
        pace().skipped_steps += skipped * self.trains
        about = shortened.setdefault(data, {"played": loop.played + len(self.rest), "carried": 0})
        about.update(place=self._place, trains=self.trains, length=data.length, seen=data.seen)
        about.update(is_uneven=data.is_uneven, is_irregular=loop.is_irregular())
        about["carried"] += int(sum(rise.size for rise in rises) * skipped)
        ballast.carry(rises, skipped)


def _show_scan(count: int) -> None:
    pace().activity = f"looking for the largest batches, {count:,} seen"


def _length_of(iterator: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        if not isinstance(iterator._dataset, torch.utils.data.IterableDataset):
            return min(len(iterator), sys.maxsize)
        samples = len(iterator._dataset)
        return -(-samples // (getattr(iterator._index_sampler, "batch_size", None) or 1))
    return None
