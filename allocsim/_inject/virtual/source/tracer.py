"""Counts how often each of the user's own lines runs on the main thread."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any

import torch

from ..users_code import is_users

_set_frame_hook = torch._C._dynamo.eval_frame.set_eval_frame
_REPEATS = 8

hits: dict[str, dict[int, int]] = {}
"""By file and line."""
_tracers: dict[str, Any] = {}
_listeners: list[Callable[[], None]] = []


def trace_lines(on_new_line: Callable[[], None], on_repeated_line: Callable[[], None]) -> None:
    if sys.gettrace() is not None:  # A debugger's, or that of a coverage tool.
        return
    _listeners[:] = on_new_line, on_repeated_line
    frame: Any = sys._getframe()
    while frame is not None:
        frame.f_trace, frame = on_call(frame, "call", None), frame.f_back
    sys.settrace(on_call)
    atexit.register(sys.settrace, None)
    os.register_at_fork(after_in_child=_stop_in_loader_workers)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a library's long work that calls no code of the user's. Tracing would slow it."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        tracer = sys.gettrace()
        if tracer is not on_call:
            return function(*args, **kwargs)
        sys.settrace(None)
        try:
            return function(*args, **kwargs)
        finally:
            sys.settrace(tracer)

    return call


def spare_dtensor(module: Any) -> None:
    owner, name = module.ShardingPropagator, "propagate_op_sharding_non_cached"
    setattr(owner, name, untraced(getattr(owner, name)))


def _stop_in_loader_workers() -> None:
    if torch.cuda._is_in_bad_fork():
        sys.settrace(None)


def on_call(frame: FrameType, _event: str, _argument: Any) -> Any:
    try:
        return _tracers[frame.f_code.co_filename]
    except KeyError:
        frame_hook, file = _set_frame_hook(None), frame.f_code.co_filename
        _tracers[file] = on_line if is_users(file) else None
        if _tracers[file]:
            hits[file] = {}
        _set_frame_hook(frame_hook)
        return _tracers[file]


def on_line(frame: FrameType, event: str, _argument: Any) -> Any:
    if event == "line":
        lines, line = hits[frame.f_code.co_filename], frame.f_lineno
        count = lines[line] = lines.get(line, 0) + 1
        if count == 1 or _REPEATS <= count < 1024 or count % 64 == 0:
            frame_hook = _set_frame_hook(None)  # torch.compile must not take the listener up.
            _listeners[count > 1]()
            _set_frame_hook(frame_hook)
    return on_line
