"""The launcher's options for a process, and the journal in which the process reports back."""

from __future__ import annotations

import errno
import json
import os
import signal
import sys
import traceback
from bisect import bisect_right
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ...run_record import Journal, VirtualRunInfo, cell_name
from . import VARIABLE
from .users_code import INJECTED, is_users

OWN_FILES = str(Path(__file__).parent)
SANDBOX = "/proc/allocsim/"  # It answers access() of a path under this.


class RunConfig(NamedTuple):
    journal: str
    card: str
    compute_capability: float
    steps: int | None
    """None for the default, which runs to the end if there is time."""
    time_limit: float | None
    """None for the default, which depends on ``steps``."""
    deadline: float | None
    """The seconds after the first use of the GPU at which the run ends, whatever it is doing."""
    skips: bool
    """Work that is known to repeat may be skipped."""
    real_calls: list[tuple[int, int]]
    """The ranges of models' calls that must not be."""
    shortens: bool
    """A job that is too long may have its loops shortened."""
    max_events: int
    gpus: int
    ranks: int
    """As many as there are GPUs, or 1 if one process has them all."""
    rank: int
    messages: str
    """The folder in which each rank leaves what it sent."""
    has_peers: bool
    """Every rank has run, so its collectives can get the others' true inputs."""
    lag: int
    online: bool
    allowed: list[str]
    """The hosts from which it may always read."""
    total: int
    """The card's true size."""
    is_limitless: bool
    python: str
    """The one that runs allocsim itself."""
    surveys: bool
    """It notes what ``--fix`` needs to know."""
    notebook: tuple[str, str, list[int]] | None
    """The script that was made of one, its own path, and the line at which each cell begins."""


@cache
def run_config() -> RunConfig:
    return RunConfig(**json.loads(os.environ[VARIABLE]))


def run_everything() -> None:
    """Makes ``--steps 0`` the default, for this process and those that it starts."""
    if run_config().steps is None:
        limit = run_config().time_limit
        os.environ[VARIABLE] = json.dumps(
            run_config()._replace(steps=0, skips=False, deadline=limit)._asdict()
        )
        run_config.cache_clear()


record = VirtualRunInfo()
"""This process's, which goes into its trace."""
refused_requests: set[str] = set()
"""Those of this process's HTTP clients. The sandbox knows of the other connections."""


def write_journal(entry: Journal) -> None:
    text = json.dumps({name: items for name, items in asdict(entry).items() if items})
    try:
        with Path(run_config().journal).open("a", encoding="utf-8") as journal:
            journal.write(text + "\n")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        # No verdict can rest on a journal with gaps. The launcher names the full folder.
        os.kill(os.getpid(), signal.SIGKILL)


@cache
def note_made_up_results() -> None:
    """Tells each of the job's processes that it may now hold a made-up result."""
    had_refusals_before_results()
    _made_up().touch()


@cache
def had_refusals_before_results() -> bool:
    return os.access(f"{SANDBOX}refused", os.F_OK)


def has_refusals() -> bool:
    return bool(refused_requests) or os.access(f"{SANDBOX}refused", os.F_OK)


def has_made_up_results() -> bool:
    return _made_up().exists()


def _made_up() -> Path:
    return Path(run_config().journal).with_name("made-up")


def ended_processes() -> set[Path]:
    """A file for each of this rank's processes that has used the GPU and ended."""
    return {*Path(run_config().messages).glob(f"{run_config().rank}.*.made-up")}


def note_change(code: str, **figures: bool | int | str) -> None:
    known = record.changes.setdefault(code, figures)
    known.update((key, True) for key, value in figures.items() if value is True)


def place_of(file: str, line: int) -> tuple[str, int]:
    """In a notebook, the cell and the line within it."""
    script, path, starts = run_config().notebook or ("", "", [])
    if not starts or file != script:
        return file, line
    cell = max(bisect_right(starts, line), 1)
    return cell_name(path, cell), line - starts[cell - 1] + 1


def text_of(file: str, line: int) -> str:
    """Such as ``train.py:12``."""
    file, line = place_of(file, line)
    return f"{file.rpartition('/')[2]}:{line}"


def users_line() -> str:
    """The user's innermost line on the stack."""
    return current_line().partition(" through ")[0]


def current_line() -> str:
    """The user's innermost line on the stack, and the library's line that it led to, if any."""
    places: list[str] = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        is_outside = not file.startswith(INJECTED) and "/torch/" not in file
        if is_users(file) or (is_outside and not places):
            places.insert(0, text_of(file, line))
            if is_users(file):
                break
    return " through ".join(places) or "C++ code"
