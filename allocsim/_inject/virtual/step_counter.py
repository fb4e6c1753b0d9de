"""Counting optimizer steps, and stopping after enough of them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..record.capture import warn
from . import DEFAULT_STEPS, USUAL_LENGTH
from .journal import write_journal
from .planned_steps import planned_steps
from .stopping import end

# One optimizer may step more seldom than another, or never. This many times the limit is enough.
_PATIENCE = 10
# Growth is followed until it stops, or for at least the first and at most the second number of
# steps. In between, the count of allocations limits the time taken, and the answer is repeatable.
_FEWEST_STEPS_OF_GROWTH, _MOST_STEPS_OF_GROWTH = 12, 1000
_MOST_ALLOCATIONS_OF_GROWTH = 200_000
_STEPS_TO_SETTLE = 3  # A leak may skip a step or two.
_MOST_RESERVED_PER_BYTE = 4  # A growing tensor is copied, and blocks don't fill their segments.


class StepCounter:
    def __init__(self, limit: int | None) -> None:
        """With no limit it takes the default one, and goes on while memory grows."""
        self.taken, self.was_stopped = 0, False
        self.planned: int | None = None
        self.on_step: Callable[[], None] = lambda: None
        self._limit, self._follows_growth = DEFAULT_STEPS if limit is None else limit, limit is None
        self._highest = self._growth = self._last_rise = 0
        self._growing_since: int | None = None
        self._counts: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._allocations: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._has_begun: set[int] = set()
        construct = torch.optim.Optimizer.__init__

        @wraps(construct)
        def construct_and_count(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            construct(optimizer, *args, **kwargs)
            self._counts[optimizer], self._allocations[optimizer] = 0, _allocations()

        torch.optim.Optimizer.__init__ = construct_and_count
        register_optimizer_step_pre_hook(torch._disable_dynamo(partial(self._before)))
        register_optimizer_step_post_hook(torch._disable_dynamo(partial(self._after)))

    def _before(self, optimizer: Any, *_: Any) -> None:
        self._has_begun.add(id(optimizer))

    def _after(self, optimizer: Any, *_: Any) -> None:
        # A step that calls its base class's ends twice.
        if id(optimizer) not in self._has_begun or not torch.cuda.is_initialized():
            return
        self._has_begun.remove(id(optimizer))
        # One on the host counts only if the GPU has worked since its last step, as in offloading.
        before, self._allocations[optimizer] = self._allocations.get(optimizer), _allocations()
        if before == self._allocations[optimizer] and not _is_on_gpu(optimizer):
            return
        self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
        if self._counts[optimizer] > self.taken:
            self.taken += 1
            self.on_step()
            live = _stats()["requested_bytes"]["all"]["current"]
            if self.taken > 1 and live > self._highest:
                self._growth, self._last_rise = live - self._highest, self.taken
            elif self.taken - self._last_rise >= _STEPS_TO_SETTLE:
                self._growth = 0
            self._highest = max(live, self._highest)
        if not (self._limit and self._is_enough()):
            return
        self.planned = self.planned or planned_steps()
        if not (self._follows_growth and self._could_fill_card() and self._may_go_on()):
            self.was_stopped = True
            write_journal("stopped", True)
            end(0)

    def _is_enough(self) -> bool:
        return self.taken >= _PATIENCE * self._limit or not any(
            count < self._limit and (count or _is_on_gpu(optimizer))
            for optimizer, count in self._counts.items()
        )

    def _could_fill_card(self) -> bool:
        stats = _stats()
        capacity = torch.cuda.mem_get_info(0)[0] + stats["reserved_bytes"]["all"]["current"]
        spare = capacity - stats["requested_bytes"]["all"]["peak"]
        steps_to_come = (self.planned or USUAL_LENGTH) - self.taken
        return bool(self._growth * _MOST_RESERVED_PER_BYTE * steps_to_come > max(spare, 0))

    def _may_go_on(self) -> bool:
        if self._growing_since is None:
            self._growing_since = _allocations()
            warn("memory has grown since the first step, so the run goes on")
        is_long = _allocations() - self._growing_since >= _MOST_ALLOCATIONS_OF_GROWTH
        return self.taken < (_FEWEST_STEPS_OF_GROWTH if is_long else _MOST_STEPS_OF_GROWTH)


def _stats() -> Any:
    return torch._C._cuda_memoryStats(0)


def _allocations() -> int:
    return _stats()["allocation"]["all"]["allocated"] if torch.cuda.is_initialized() else 0


def _is_on_gpu(optimizer: Any) -> bool:
    return any(each.is_cuda for group in optimizer.param_groups for each in group["params"])
