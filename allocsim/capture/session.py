"""Attaching to each framework as soon as the program has imported it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ..nvml import Nvml
from .base import Capture, Options, warn
from .of_cupy import CupyCapture
from .of_torch import TorchCapture

_FRAMEWORKS: dict[str, Callable[[Any, Options], Capture]] = {
    "torch": TorchCapture,
    "cupy": CupyCapture,
}
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def rank() -> int | None:
    """This process's place in a job of several, as its launcher gave it."""
    for own, count in _RANK_VARIABLES:
        if os.environ.get(own, "").isdecimal() and os.environ.get(count, "1") != "1":
            return int(os.environ[own])
    return None


class Session:
    def __init__(
        self,
        max_events: int,
        make_nvml: Callable[[], Nvml] = Nvml,
        on_start: Callable[[], None] = lambda: None,
        on_first_oom: Callable[[], None] = lambda: None,
    ) -> None:
        self._make_options: Callable[[], Options] = lambda: Options(
            make_nvml(), max_events, on_start, on_first_oom
        )
        self._captures: dict[str, Capture] = {}
        sys.meta_path.insert(0, self)
        for name in _FRAMEWORKS:
            if sys.modules.get(name):
                self._attach(sys.modules[name])

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _FRAMEWORKS or name in self._captures:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            execute: Any = spec.loader.exec_module

            def execute_and_attach(module: ModuleType) -> None:
                execute(module)
                self._attach(module)

            spec.loader.exec_module = execute_and_attach  # type: ignore[method-assign]
        return spec

    def _attach(self, module: ModuleType) -> None:
        name = module.__name__
        if name not in _FRAMEWORKS or name in self._captures:
            return
        try:
            self._captures[name] = _FRAMEWORKS[name](module, self._make_options())
        except Exception as error:  # The program matters more than its recording.
            warn(f"{name} can't be recorded: {error!r}")

    def contents(self) -> dict[str, bytes]:
        """The traces so far, by framework."""
        found = {name: capture.content() for name, capture in self._captures.items()}
        return {name: content for name, content in found.items() if content}

    def close(self) -> None:
        sys.meta_path.remove(self)
        for capture in self._captures.values():
            capture.detach()
