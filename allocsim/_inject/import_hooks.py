"""Calls a function as soon as the program has imported a module.

This loads while Python starts. A module imported then would hide any file of the program's own that
has the same name, so this imports nothing that Python hasn't already.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

FRAMEWORKS = ("torch", "cupy")


class ImportHook:
    def __init__(
        self,
        on_import: Callable[[ModuleType], None],
        names: Collection[str] = FRAMEWORKS,
        wrap: Callable[[Any], Any] = lambda execute: execute,
    ) -> None:
        """``wrap`` decorates the function that runs such a module's code."""
        self._on_import, self._awaited, self._wrap = on_import, set(names), wrap
        sys.meta_path.insert(0, self)
        for name in names:
            if sys.modules.get(name):
                self._arrived(sys.modules[name])

    def close(self) -> None:
        sys.meta_path.remove(self)

    def _arrived(self, module: ModuleType) -> None:
        if module.__name__ in self._awaited:
            self._awaited.remove(module.__name__)
            self._on_import(module)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            execute = self._wrap(spec.loader.exec_module)

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                self._arrived(module)

            spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec
