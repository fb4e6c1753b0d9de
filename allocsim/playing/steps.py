"""Counting optimizer steps, and stopping after enough of them."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .ending import end
from .journal import tell

# One optimizer may step more seldom than another, or never. This many times the limit is enough.
_PATIENCE = 10
_SETTLING = 2  # The second step is the first to find what an earlier one left.


class Steps:
    def __init__(self, limit: int) -> None:
        self.taken, self.was_stopped = 0, False
        self.growth = 0
        """Bytes by which the last step raised live memory, if it also left more tensors."""
        self._live = (0, 0)
        self._limit = limit
        self._counts: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._has_begun: set[int] = set()
        construct = torch.optim.Optimizer.__init__

        @wraps(construct)
        def construct_and_count(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            construct(optimizer, *args, **kwargs)
            self._counts[optimizer] = 0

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
        self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
        if self._counts[optimizer] > self.taken:
            self.taken += 1
            self._note_growth()
        if self._limit and self._is_enough():
            self.was_stopped = True
            tell("stopped", True)
            end(0)

    def _note_growth(self) -> None:
        stats = torch._C._cuda_memoryStats(0)
        count, size = (stats[name]["all"]["current"] for name in ("allocation", "requested_bytes"))
        has_grown = self.taken > _SETTLING and count > self._live[0]
        self.growth = max(size - self._live[1], 0) if has_grown else 0
        self._live = (count, size)

    def _is_enough(self) -> bool:
        if self.taken >= _PATIENCE * self._limit:
            return True
        return all(count >= self._limit for count in self._counts.values())
