"""Watches the steps of one epoch, and says when they repeat well enough to be skipped."""

from __future__ import annotations

import math
from typing import Any

from .. import cuda_stubs
from ..backward import passes
from ..source.dependence import has_size_by_step
from ..source.unreached import lines_due_later
from .batches import DataSet, Sizes, holds_only_references
from .footprints import Footprints
from .pace import PATIENCE, Budget, pace

SHORT_JOB = 20_000
"""In kernels. A loop that ends within so many of the job's start is not shortened."""
_FEWEST_KERNELS_A_BATCH = 100  # Loading a batch takes time too.
# A first epoch runs for at least so many kernels or batches, to show what happens now and then.
_WARM_KERNELS, _WARM_BATCHES = 5_000, 32
_CHEAP = 2_500  # In kernels for each batch.
_BATCHES_BETWEEN_LOOKS = 16
_MOST_ACCUMULATED = 1024


class Repetition:
    def __init__(self, data: DataSet, length: int | None, is_sharded: bool) -> None:
        self.length, self.is_sharded = length, is_sharded
        self.played = self.batches_a_step = 0
        self.first_step, self.work = pace().steps.taken, Budget()
        self._data, self._footprints = data, Footprints()
        self._step, self._first_pass = self.first_step, passes()
        self._last_step_at = self._next_look = 0
        self._has_references = False

    @property
    def trains(self) -> bool:
        return pace().steps.taken > self.first_step

    def note_batch(self, batch: Any, sizes: Sizes) -> None:
        self._footprints.note(sizes)
        if not self.played:
            self._has_references = holds_only_references(batch)
        self.played += 1

    def is_between_steps(self) -> bool:
        """Call it once before each batch. Where nothing trains, each batch is a step."""
        steps = pace().steps
        has_stepped, self._step = steps.taken > self._step, steps.taken
        if has_stepped:
            self.batches_a_step, self._last_step_at = self.played - self._last_step_at, self.played
            return True
        is_accumulating = passes() > self._first_pass and steps.has_optimizer
        awaits_a_step = self.trains or (is_accumulating and self.played < _MOST_ACCUMULATED)
        return bool(self.played and self.work.kernels) and not awaits_a_step

    def is_warm(self) -> bool:
        is_irregular = self.is_irregular()
        is_short = cuda_stubs.kernels() + self.kernels_left() < SHORT_JOB
        if is_short and not (self.is_sharded and self._data.is_uneven):
            return False
        if is_irregular:
            return self._data.work.is_spent(PATIENCE)
        has_begun = self.work.kernels >= _WARM_KERNELS or self.played >= _WARM_BATCHES
        if self._data.epochs > 1:
            return has_begun or not self._data.has_grown
        return has_begun and not self._awaits_a_branch()

    def note_growth(self) -> None:
        self._data.has_grown = True

    def is_irregular(self) -> bool:
        """Whether something else than a batch's shape may decide the sizes in its step."""
        is_unexplained = self._footprints.are_unexplained or self._has_references
        self._data.is_irregular |= is_unexplained or (self.trains and has_size_by_step())
        return self._data.is_irregular

    def batches_left(self) -> float:
        steps = pace().steps_left if self.trains else None
        in_epoch = math.inf if self.length is None else self.length - self.played
        return in_epoch if steps is None else min(in_epoch, steps * self.batches_a_step)

    def kernels_left(self) -> float:
        return max(self.work.kernels / self.played, _FEWEST_KERNELS_A_BATCH) * self.batches_left()

    def _awaits_a_branch(self) -> bool:
        """Where steps are cheap, code that is due every so many of them is waited for."""
        if self.work.is_spent() or self.work.kernels > _CHEAP * self.played:
            return False
        if self.played >= self._next_look and any(lines_due_later()):
            self._next_look = self.played + _BATCHES_BETWEEN_LOOKS
        return self.played < self._next_look
