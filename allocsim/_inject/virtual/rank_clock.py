"""Tells the sandbox where real ranks would wait for each other, and names each such moment."""

from __future__ import annotations

import atexit
import os
import sys
import traceback
from collections import Counter
from functools import cache, partial
from typing import Any

import torch

from .journal import current_line, run_config
from .patching import optional, override, patch
from .steps import step_counter

# The bit of the clock that each one raises.
COLLECTIVE, STEP, BARRIER, END = 0, 16, 40, 58

_ticks: Counter[int] = Counter()
_calls: Counter[str] = Counter()


def tick(bit: int) -> None:
    os.access(f"/proc/allocsim/tick {bit}", os.F_OK)
    if bit != COLLECTIVE:
        _ticks[STEP] = _ticks[STEP] + 1 if bit == STEP else 0
        _ticks[BARRIER] += bit == BARRIER
        _calls.clear()


def note_collective() -> str | None:
    """Gives a name that it has on every rank. None in a model, whose calls one rank may skip."""
    if run_config().ranks == 1 or torch._C._current_graph_task_id() != -1:
        return None
    if "_call_impl" in [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())]:
        return None
    tick(COLLECTIVE)
    _calls[line := current_line()] += 1
    return f"{_ticks[BARRIER]} {_ticks[STEP]} {line} {_calls[line]}"


@cache
def end() -> None:
    tick(END)


def ends_with_the_process() -> None:
    """Whatever started it may go on, and read the files of all ranks."""
    atexit.register(end)


@optional("a rank may not see the files that another wrote before a barrier")
def follow_barriers(distributed: Any) -> None:
    step_counter().on_new_step.append(partial(tick, STEP))
    torch.cuda._lazy_call(ends_with_the_process)

    @patch(distributed.distributed_c10d, "barrier")
    def barrier(original: Any, *args: Any, **options: Any) -> Any:
        tick(BARRIER)
        return original(*args, **options)

    distributed.barrier = barrier
    # The group that stands in for Gloo's has none.
    override(distributed.ProcessGroup, monitored_barrier=lambda *_, **__: tick(BARRIER))
