"""Notes which of the user's own lines have run, on any of Python's threads."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable
from functools import cache, wraps
from types import CodeType, FrameType
from typing import Any

from ..users_code import is_users

_TOOL = 4  # One of the ids that sys.monitoring leaves free.
_monitoring: Any = getattr(sys, "monitoring", None)

hits: dict[str, set[int]] = {}
"""By file."""
_lately: dict[str, set[int]] = {}
"""Those since ``note_first_doubt`` was called, or all of them until then."""
on_new_line: list[Callable[[], None]] = []
"""They are called before the line runs."""
_tracers: dict[str, Any] = {}
_uncompiled: list[Callable[..., Any]] = []
_is_tracing = _is_displaced = False


def trace_lines(uncompiled: Callable[..., Any]) -> None:
    """``uncompiled`` calls a function out of torch.compile's sight."""
    global _is_tracing, _is_displaced
    _uncompiled[:] = [uncompiled]
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    os.register_at_fork(after_in_child=_stop_in_loader_workers)
    if _monitoring and _monitoring.get_tool(_TOOL) is None:  # From Python 3.12 on.
        _monitoring.use_tool_id(_TOOL, "allocsim")
        _monitoring.register_callback(_TOOL, _monitoring.events.LINE, on_line_once)
        _monitoring.register_callback(_TOOL, _monitoring.events.PY_START, on_start_once)
        _monitoring.set_events(_TOOL, _monitoring.events.PY_START)
        for frame in frames:
            on_start_once(frame.f_code, 0)
        atexit.register(_monitoring.set_events, _TOOL, 0)
    elif sys.gettrace() is None:
        for frame in frames:
            frame.f_trace = on_call(frame, "call", None)
        sys.settrace(on_call)
        threading.settrace(on_call)
        _is_tracing = True
        atexit.register(sys.settrace, None)
    else:
        _is_displaced = True


@cache
def note_first_doubt() -> None:
    """A line that doesn't run again can't depend on what the script reads from now on."""
    _lately.clear()
    for top in sys._current_frames().values():
        for frame, line in traceback.walk_stack(top):
            _lately.setdefault(frame.f_code.co_filename, set()).add(line)
    if _monitoring:
        _monitoring.restart_events()


def doubt_all_lines() -> None:
    _lately.update((file, set(lines)) for file, lines in hits.items())


def may_have_run(file: str, lines: range, in_doubt: bool = False) -> bool:
    """With ``in_doubt``, since the first doubt. A library's lines are not traced."""
    ran = (_lately if in_doubt else hits).get(file, set())
    return _is_displaced or file not in hits or not ran.isdisjoint(lines)


def is_displaced() -> bool:
    """Whether a debugger or a coverage tool has taken the tracer's place, so lines were missed."""
    return _is_displaced


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """For work that runs no new line of the user's. Before Python 3.12, tracing would slow it."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        global _is_displaced
        if (tracer := sys.gettrace()) is not on_call:
            _is_displaced |= _is_tracing and tracer is not None
            return function(*args, **kwargs)
        sys.settrace(None)
        try:
            return function(*args, **kwargs)
        finally:
            sys.settrace(on_call)

    return call


def _stop_in_loader_workers() -> None:
    if sys.modules["torch"].cuda._is_in_bad_fork():
        on_new_line.clear()
        sys.settrace(None)


def on_start_once(code: CodeType, _offset: int) -> Any:
    if _uncompiled[0](is_users, code.co_filename):
        _monitoring.set_local_events(_TOOL, code, _monitoring.events.LINE)
    return _monitoring.DISABLE


def on_line_once(code: CodeType, line: int) -> Any:
    _uncompiled[0](_note_line, code.co_filename, line)
    return _monitoring.DISABLE


def on_call(frame: FrameType, _event: str, _argument: Any) -> Any:
    try:
        return _tracers[frame.f_code.co_filename]
    except KeyError:
        file = frame.f_code.co_filename
        return _tracers.setdefault(file, on_line if _uncompiled[0](is_users, file) else None)


def on_line(frame: FrameType, event: str, _argument: Any) -> Any:
    if event == "line" and frame.f_lineno not in _lately.get(frame.f_code.co_filename, ()):
        _uncompiled[0](_note_line, frame.f_code.co_filename, frame.f_lineno)
    return on_line


def _note_line(file: str, line: int) -> None:
    _lately.setdefault(file, set()).add(line)
    if line not in hits.setdefault(file, set()):
        hits[file].add(line)
        for tell in on_new_line:
            tell()
