"""Starts recording, or the virtual GPU's patches, in a Python that allocsim has launched."""

import os

from .import_hooks import ImportHook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType


def begin() -> None:
    if "ALLOCSIM_RUN_CONFIG" in os.environ:
        from .virtual.adapters import install

        install()
    else:
        ImportHook(_record)


def _record(framework: "ModuleType") -> None:
    from .record.recorded_process import attach

    attach(framework)
