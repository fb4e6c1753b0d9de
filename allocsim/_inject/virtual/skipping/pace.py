"""Decides when a run has shown all that it will, and stops it there."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from .. import DEFAULT_STEPS, USUAL_LENGTH, cuda_stubs, usage
from ..journal import run_config
from ..source.unreached import lines_ahead
from ..stopping import stop
from .steps import step_counter

# How long a job may repeat itself. Kernels come first, since they make the answer repeatable.
_KERNELS, _SECONDS = 50_000, 20
_FEWEST_KERNELS_A_STEP = 40
# It gets so many times as long while its memory grows, or while GPU code lies ahead of the loop.
PATIENCE = 4
_FEWEST_STEPS_OF_GROWTH = 12
_STEPS_TO_SETTLE = 3  # A leak may skip a step or two.
_MOST_RESERVED_PER_BYTE = 4  # A growing tensor is copied, and blocks don't fill their segments.
_NOTABLE_RISE = 1.01


class Trainer(NamedTuple):
    """A library's training loop, as its adapter presents it."""

    planned_steps: int | None
    finish: Callable[[], None]
    """Makes it leave the loop, as it would after its last step."""


class Budget:
    """The kernels and seconds that have passed since a moment."""

    def __init__(self) -> None:
        self._kernels, self._time = cuda_stubs.kernels(), time.monotonic()
        self._steps = step_counter().taken

    @property
    def kernels(self) -> int:
        return int(cuda_stubs.kernels() - self._kernels)

    def is_spent(self, times: int = 1) -> bool:
        seconds = time.monotonic() - self._time
        work = max(self.kernels, _FEWEST_KERNELS_A_STEP * (step_counter().taken - self._steps))
        return work > times * _KERNELS or seconds > min(times, 3) * _SECONDS


class Pace:
    def __init__(self) -> None:
        self.steps = step_counter()
        self.skipped_steps = 0
        self.planned_steps: int | None = None
        self.has_left_loop = False
        """A trainer was told to finish early."""
        self.activity: str | None = None
        """What the job is doing, where that is neither setting up nor training."""
        self._trainer: Trainer | None = None
        self._since_news = self._since_step = Budget()
        self._has_code_ahead: bool | None = None
        self._longest_step = self._highest = self._growth = self._last_rise = self._level = 0
        self.steps.on_new_step.append(self._measure_step)
        self.steps.on_any_step.append(self._after_step)

    def enter(self, trainer: Trainer | None) -> None:
        """Says which trainer's loop is running, or with None that it has ended."""
        self._trainer = trainer
        if trainer and trainer.planned_steps:
            self.planned_steps = self.steps.taken + self.skipped_steps + trainer.planned_steps
        elif trainer is None:
            self.planned_steps = None
        self.note_news()

    @property
    def steps_left(self) -> int | None:
        done = self.steps.taken + self.skipped_steps
        return max(self.planned_steps - done, 0) if self.planned_steps else None

    def note_news(self) -> None:
        """The job has done something new, so its budget for repeating starts afresh."""
        self._since_news, self._has_code_ahead = Budget(), None

    def after_repeated_line(self) -> None:
        """Stops a loop of the user's that takes no optimizer steps."""
        # Unlike a count of seconds, this is never reached by work on the host.
        is_long = self._since_step.kernels > max(_KERNELS, 2 * self._longest_step)
        if not (is_long and self._since_news.kernels > _KERNELS and self._is_spent(False)):
            return
        if (live := usage.live_bytes()) > self._level * _NOTABLE_RISE:
            self._level = live
            self.note_news()
        elif self.steps.has_taken(DEFAULT_STEPS) and self._trainer is None:
            stop("repeats")

    def _measure_step(self) -> None:
        taken, live = self.steps.taken, usage.live_bytes()
        if taken > 1:
            self._longest_step = max(self._since_step.kernels, self._longest_step)
        if taken <= DEFAULT_STEPS:
            self.note_news()
        if taken > 1 and live > self._highest:
            self._growth, self._last_rise = live - self._highest, taken
        elif taken - self._last_rise >= _STEPS_TO_SETTLE:
            self._growth = 0
        self._since_step, self._highest = Budget(), max(live, self._highest)

    def _after_step(self, _: Any) -> None:
        if (limit := run_config().steps) is not None:
            if limit and self.steps.has_taken(limit):
                stop("steps")
            return
        if not (self._since_news.is_spent() and self.steps.has_taken(DEFAULT_STEPS)):
            return
        to_come = USUAL_LENGTH if self.steps_left is None else self.steps_left
        could_fill_card = self._growth * _MOST_RESERVED_PER_BYTE * to_come > usage.spare_bytes()
        if self._trainer and not could_fill_card:
            self._trainer.finish()
            self._trainer, self.has_left_loop = None, True
            self.note_news()
        elif self._is_spent(could_fill_card) and (
            not could_fill_card or self.steps.taken >= _FEWEST_STEPS_OF_GROWTH
        ):
            stop("repeats")

    def _is_spent(self, is_growing: bool) -> bool:
        if self._has_code_ahead is None:
            self._has_code_ahead = bool(lines_ahead())
        return self._since_news.is_spent(PATIENCE if is_growing or self._has_code_ahead else 1)


pace = cache(Pace)
