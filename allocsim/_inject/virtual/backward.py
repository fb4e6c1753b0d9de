"""Ties what a backward pass allocates to the forward operation that caused it.

Autograd runs in a thread of its own, with no Python stack. So each node of the graph keeps the
lines that made it, and labels the allocator's events while it runs.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable
from functools import cache, partial, wraps
from types import CodeType
from typing import Any

import torch

from . import BACKWARD_FILE, cuda_stubs
from .journal import OWN_FILES
from .users_code import is_users

TORCH_FILES = torch.__path__[0] + "/"
_LABEL = "allocsim:"

_frames: dict[str, dict[str, Any]] = {}
"""By the text that a node keeps."""
_labels: list[list[dict[str, Any]]] = []
"""The frames that each label stands for."""
_passes = 0


def passes() -> int:
    """How many backward passes have used the GPU."""
    return _passes


def watch_backward() -> None:
    run = torch.autograd.graph._engine_run_backward
    # Before torch 2.10 an event can't be labelled.
    can_label = hasattr(torch._C, "_cuda_setMemoryMetadata")

    @wraps(run)
    def run_and_label(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        global _passes
        kernels, before = cuda_stubs.kernels(), None
        if can_label and torch.cuda.is_initialized() and not torch.compiler.is_compiling():
            before = torch._C._cuda_getMemoryMetadata()
            _label_nodes(each.grad_fn for each in outputs if isinstance(each, torch.Tensor))
        try:
            return run(outputs, *args, **kwargs)
        finally:
            _passes += cuda_stubs.kernels() > kernels
            if before is not None:
                torch._C._cuda_setMemoryMetadata(before)

    torch.autograd._engine_run_backward = run_and_label
    if can_label:
        # In anomaly mode each new node keeps what this function returns.
        fx: Any = importlib.import_module("torch.fx.traceback")
        original = fx.format_stack
        fx.format_stack = lambda: original() if fx.has_preserved_node_meta() else _forward_lines()
        # Lightning, for one, switches it off again.
        set_mode = torch.set_anomaly_enabled
        torch.set_anomaly_enabled = lambda on, check_nan=True: set_mode(True, on and check_nan)
        set_mode(True, False)


def _forward_lines() -> list[str]:
    """The innermost line outside torch, and the user's own if that is another. Outermost first."""
    lines: list[str] = []
    frame: Any = sys._getframe()
    while frame is not None:
        is_outside_torch, is_own = _kind(frame.f_code.co_filename)
        if is_own or (is_outside_torch and not lines):
            lines.insert(0, _text(frame.f_code, frame.f_lineno))
            if is_own:
                break
        frame = frame.f_back
    return lines


@cache
def _kind(file: str) -> tuple[bool, bool]:
    return not file.startswith((TORCH_FILES, OWN_FILES, "<")), is_users(file)


@cache
def _text(code: CodeType, line: int) -> str:
    """As in a traceback, since PyTorch prints it when a backward pass fails."""
    text = f'  File "{code.co_filename}", line {line}, in {code.co_name}\n'
    _frames[text] = {"filename": code.co_filename, "line": line, "name": code.co_name}
    return text


def _label_nodes(roots: Iterable[Any]) -> None:
    waiting = [node for node in roots if node is not None]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        # A leaf's node outlives the graph. It keeps the label of the node that ran before it.
        if following := node.next_functions:
            node.register_prehook(_hook(node.name(), *node.metadata.get("traceback_", ())[-2:]))
        for other, _ in following:
            if other is not None and other not in seen:
                seen.add(other)
                waiting.append(other)


@cache
def _hook(name: str, *lines: str) -> Any:
    forward = [_frames[text] for text in reversed(lines) if text in _frames]
    _labels.append([{"filename": BACKWARD_FILE, "line": 0, "name": name}, *forward])
    return partial(_set_label, f"{_LABEL}{len(_labels) - 1}")


def _set_label(label: str, _gradients: Any) -> None:
    torch._C._cuda_setMemoryMetadata(label)


def take_label(event: dict[str, Any]) -> str | None:
    """Removes a node's label from an event of the allocator's, and gives it."""
    label: str = event.get("user_metadata", "")
    if not label.startswith(_LABEL):
        return None
    event["user_metadata"] = ""
    return label


def frames_for(label: str | None) -> list[dict[str, Any]]:
    """The node, and then the lines that made it."""
    return _labels[int(label[len(_LABEL) :])] if label else []
