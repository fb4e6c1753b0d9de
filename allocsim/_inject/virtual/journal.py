"""The launcher's options for a process, and the journal in which the process reports back."""

from __future__ import annotations

import json
import os
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from . import VARIABLE

OWN_FILES = str(Path(__file__).parent)
_JOBS = str(Path(__file__).parents[1] / "estimate")
_LIBRARIES = ("-packages/", f"/lib/python3.{sys.version_info.minor}/", "<frozen")


class RunConfig(NamedTuple):
    journal: str
    card: str
    compute_capability: float
    steps: int | None
    """None for the default, which goes on while memory grows."""
    gpus: int
    lag: int
    online: bool
    true_total: int | None
    """The card's size, where its limit was lifted."""


@cache
def run_config() -> RunConfig:
    return RunConfig(**json.loads(os.environ[VARIABLE]))


def write_journal(kind: str, value: object) -> None:
    with Path(run_config().journal).open("a", encoding="utf-8") as journal:
        journal.write(json.dumps([kind, value]) + "\n")


def current_line() -> str:
    """The user's innermost line on the stack, and the library's line that it led to, if any."""
    places: list[str] = []
    frame = sys._getframe().f_back
    while frame is not None and not frame.f_code.co_filename.startswith(_JOBS):
        file = frame.f_code.co_filename
        is_users = not any(part in file for part in _LIBRARIES)
        if not file.startswith(OWN_FILES) and (is_users or not places):
            places.insert(0, f"{file.rpartition('/')[2]}:{frame.f_lineno}")
            if is_users:
                break
        frame = frame.f_back
    return " through ".join(places) or "C++ code"
