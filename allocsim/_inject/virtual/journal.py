"""The launcher's options for a process, and the journal in which the process reports back."""

from __future__ import annotations

import errno
import json
import os
import signal
import sys
import traceback
from functools import cache
from pathlib import Path
from typing import NamedTuple

from . import VARIABLE
from .users_code import INJECTED, is_users

OWN_FILES = str(Path(__file__).parent)


class RunConfig(NamedTuple):
    journal: str
    card: str
    compute_capability: float
    steps: int | None
    """None for the default, which skips ahead."""
    time_limit: float | None
    """None for the default, which depends on ``steps``."""
    whole_loops: list[str]
    """Those that must not be shortened."""
    gpus: int
    ranks: int
    """As many as there are GPUs, or 1 if one process has them all."""
    rank: int
    messages: str
    """The folder in which each rank leaves what it sent."""
    lag: int
    online: bool
    allowed: list[str]
    """The hosts from which it may always read."""
    total: int
    """The card's true size."""
    is_limitless: bool
    python: str
    """The one that runs allocsim itself."""


@cache
def run_config() -> RunConfig:
    return RunConfig(**json.loads(os.environ[VARIABLE]))


def skip_nothing() -> None:
    """Makes ``--steps 0`` the default, for this process and those that it starts."""
    if run_config().steps is None:
        os.environ[VARIABLE] = json.dumps(run_config()._replace(steps=0)._asdict())
        run_config.cache_clear()


def write_journal(kind: str, value: object) -> None:
    try:
        with Path(run_config().journal).open("a", encoding="utf-8") as journal:
            journal.write(json.dumps([kind, value]) + "\n")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        # No verdict can rest on a journal with gaps. The launcher names the full folder.
        os.kill(os.getpid(), signal.SIGKILL)


@cache
def note_made_up_results() -> None:
    """Tells each of the job's processes that it may now hold a made-up result."""
    _made_up().touch()


def has_made_up_results() -> bool:
    return _made_up().exists()


def _made_up() -> Path:
    return Path(run_config().journal).with_name("made-up")


changes: dict[str, dict[str, object]] = {}
"""What the adapters have changed, by the code of the note that says so."""

serving: dict[str, object] = {}
"""What an inference engine's adapter has found, as the fields of ``ServingInfo``."""


def note_change(code: str, **figures: object) -> None:
    known = changes.setdefault(code, figures)
    known.update((key, True) for key, value in figures.items() if value is True)


def users_line() -> str:
    """The user's innermost line on the stack."""
    return current_line().partition(" through ")[0]


def current_line() -> str:
    """The user's innermost line on the stack, and the library's line that it led to, if any."""
    places: list[str] = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if not file.startswith(INJECTED) and (is_users(file) or not places):
            places.insert(0, f"{file.rpartition('/')[2]}:{line}")
            if is_users(file):
                break
    return " through ".join(places) or "C++ code"
