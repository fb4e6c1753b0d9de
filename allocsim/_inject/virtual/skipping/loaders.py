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

from .. import USUAL_LENGTH, cuda_stubs
from ..backward import passes
from ..journal import run_config, users_line, write_journal
from ..source.dependence import has_size_by_step
from ..source.unreached import lines_due_later
from ..stopping import stop
from . import ballast
from .batches import DataSet, Sizes, holds_only_references, raise_records, scan
from .footprints import Footprints
from .growth import Rise, find_growth
from .pace import Budget, pace
from .shards import all_shards, is_sharded

_SHORT_JOB = 20_000
"""In kernels. A loop that ends within so many of the job's start is not shortened."""
_FEWEST_KERNELS_A_BATCH = 100  # Loading a batch takes time too.
# A first epoch runs for at least so many kernels or batches, to show what happens now and then.
_WARM_KERNELS, _WARM_BATCHES = 5_000, 32
_CHEAP = 2_500  # In kernels for each batch.
_BATCHES_BETWEEN_LOOKS = 16
_PATIENCE = 4
_MOST_ACCUMULATED = 1024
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
    def __init__(self, iterator: Any) -> None:
        self.rest: deque[tuple[int, Any]] | None = None
        """The batches that are still to run, once the others have been skipped, and their
        positions after those that ran before."""
        self.read: Counter[Any] = Counter()
        self._place, self._length = users_line(), _length_of(iterator)
        key = self._place, self._length, type(iterator._dataset)
        self._data = _data_sets.setdefault(key, DataSet())
        self._data.epochs += 1
        self._played = self._position = self._next_look = 0
        self._batches_a_step = self._last_step_at = 0
        self._records: Sizes = {}
        self._first_step, self._first_pass = pace().steps.taken, passes()
        self._step = self._first_step
        self._work = Budget()
        self._growth: Iterator[None] | None = None
        self._is_new = self._data.epochs <= 2
        self._footprints, self._has_references = Footprints(), False
        self._iterator, self._is_sharded = weakref.ref(iterator), is_sharded(iterator)
        _open.add(self)

    @property
    def trains(self) -> bool:
        return pace().steps.taken > self._first_step

    def has_come_to(self, step: int) -> bool:
        """Whether the whole epoch would be at that step of the job, or this one is about to end."""
        in_epoch = (self._played + self._position) // self._batches_a_step
        return self._first_step + in_epoch >= step or len(self.rest or ()) <= self._batches_a_step

    @property
    def _name(self) -> str:
        return f"the {'training ' * self.trains}loop at {self._place}"

    def next_batch(self, fetch: Callable[[], Any]) -> Any:
        if self.rest is None and self._played and (rises := self._rises_if_ready()) is not None:
            self._skip(fetch, rises)
        if self._is_new and self._work.kernels:
            pace().note_news()
        if self.rest is None:
            try:
                batch = fetch()
            except StopIteration:
                self._data.seen = self._data.length = self._played
                if self._is_sharded and self._work.kernels:
                    self._data.has_unseen_shards |= bool(self._data.larger_than(self._records))
                self._close()
                raise
            raise_records(self._records, sizes := self._data.note(batch))
            self._footprints.note(sizes)
            if not self._played:
                self._has_references = holds_only_references(batch)
            self._played += 1
            return batch
        if self.rest:
            self._position, batch = self.rest.popleft()
            return batch
        _gathered.update((n, self._name) for n in self.read.values() if n >= _FEWEST_GATHERED)
        self._close()
        raise StopIteration

    def _close(self) -> None:
        _open.discard(self)
        _epochs_at[self._place, self.trains] += 1
        pace().activity, self._is_new = None, False

    def _rises_if_ready(self) -> list[Rise] | None:
        """What each step leaves behind, once the steps repeat. Until then, None."""
        steps = pace().steps
        has_stepped, self._step = steps.taken > self._step, steps.taken
        if has_stepped:
            self._batches_a_step = self._played - self._last_step_at
            self._last_step_at = self._played
            if steps.taken == 1:
                self._records.clear()  # Those batches ran without the optimizer's state.
        elif self.trains or not self._work.kernels or self._awaits_a_step():
            return None
        else:
            pace().activity = f"in {self._name}, batch {self._played:,}"
        # A second epoch is worth waiting for if it has larger batches to come.
        epochs_before = _epochs_at[self._place, self.trains]
        self._is_new = epochs_before < 1 + self._data.is_uneven
        self._is_new |= self._data.is_irregular and not self._data.work.is_spent(_PATIENCE)
        if self._is_sharded and not self._data.has_looked_at_shards:
            self._scan_shards()
        if self._name in run_config().whole_loops:
            self._is_new &= not self.trains and self._length is not None
            return None
        # Through a proxy, so that an epoch which the script leaves is gone at once.
        self._growth = self._growth or find_growth(weakref.proxy(self))
        try:
            return next(self._growth)
        except StopIteration as found:
            self._growth = None
            return found.value if self._batches_left() > self._fewest_left() else None

    def is_warm(self) -> bool:
        is_irregular = self._is_irregular()
        is_short = cuda_stubs.kernels() + self.kernels_left() < _SHORT_JOB
        if is_short and not (self._is_sharded and self._data.is_uneven):
            return False
        if is_irregular:
            return self._data.work.is_spent(_PATIENCE)
        has_begun = self._work.kernels >= _WARM_KERNELS or self._played >= _WARM_BATCHES
        if self._data.epochs > 1:
            return has_begun or not self._data.has_grown
        return has_begun and not self._awaits_a_branch()

    def note_growth(self) -> None:
        self._data.has_grown = True

    def _is_irregular(self) -> bool:
        """Whether something else than a batch's shape may decide the sizes in its step."""
        is_by_step = self.trains and has_size_by_step()
        is_unexplained = self._footprints.are_unexplained or self._has_references
        self._data.is_irregular |= is_unexplained or is_by_step
        return self._data.is_irregular

    def _scan_shards(self) -> None:
        """The largest batches are kept, and played at the end of this epoch."""
        data = self._data
        data.has_looked_at_shards = data.has_unseen_shards = True
        with suppress(Exception):  # The data set may work only in a loader's worker.
            if shards := all_shards(self._iterator()):
                found = scan(shards[0], data, {}, shards[1], 1, 0, _show_scan)
                data.has_unseen_shards = not found.has_ended
        pace().activity = None

    def _awaits_a_step(self) -> bool:
        is_accumulating = passes() > self._first_pass and pace().steps.has_optimizer
        return is_accumulating and self._played < _MOST_ACCUMULATED

    def _awaits_a_branch(self) -> bool:
        """Where steps are cheap, code that is due every so many of them is waited for."""
        if self._work.is_spent() or self._work.kernels > _CHEAP * self._played:
            return False
        if self._played >= self._next_look and any(lines_due_later()):
            self._next_look = self._played + _BATCHES_BETWEEN_LOOKS
        return self._played < self._next_look

    def _batches_left(self) -> float:
        steps = pace().steps_left if self.trains else None
        in_epoch = math.inf if self._length is None else self._length - self._played
        return in_epoch if steps is None else min(in_epoch, steps * self._batches_a_step)

    def kernels_left(self) -> float:
        each = max(self._work.kernels / self._played, _FEWEST_KERNELS_A_BATCH)
        return each * self._batches_left()

    def _fewest_left(self) -> int:
        """A trainer evaluates after the next step, and a batch more shows what that leaves."""
        return self._batches_a_step + 1 if self.trains and not self._data.seen else 1

    def _skip(self, fetch: Callable[[], Any], rises: list[Rise]) -> None:
        data, left, period = self._data, self._batches_left(), self._batches_a_step or 1
        most, fewest = None if left == math.inf else int(left), self._fewest_left()
        write_journal("shortened", self._name)

        affordable = (
            2 * _SHORT_JOB * self._played // max(self._work.kernels, 1) if data.epochs == 1 else 0
        )
        found = scan(fetch, data, self._records, most, fewest + period - 1, affordable, _show_scan)
        pace().activity = None
        length = found.length if found.has_ended else most
        # Those of earlier epochs and of other ranks.
        others = data.larger_than(self._records) if data.epochs > 1 or self._is_sharded else []
        self.rest = found.to_play(others, period, fewest, length or 0)

        skipped = max((USUAL_LENGTH if length is None else length) - len(self.rest), 0)
        data.seen = max(data.seen, self._played + found.length)
        data.length = data.length if length is None else self._played + length
        if self.trains:
            pace().skipped_steps += skipped // period
        about = shortened.setdefault(data, {"played": self._played + len(self.rest), "carried": 0})
        about["is_irregular"] = self._is_irregular()
        about.update(place=self._place, trains=self.trains, is_uneven=data.is_uneven)
        about.update(length=data.length, seen=data.seen)
        about["carried"] += int(sum(rise.size for rise in rises) * (skipped // period))
        ballast.carry(rises, skipped // period)


def _show_scan(count: int) -> None:
    pace().activity = f"looking for the largest batches, {count:,} seen"


def _length_of(iterator: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        if not isinstance(iterator._dataset, torch.utils.data.IterableDataset):
            return min(len(iterator), sys.maxsize)
        samples = len(iterator._dataset)
        return -(-samples // (getattr(iterator._index_sampler, "batch_size", None) or 1))
    return None
