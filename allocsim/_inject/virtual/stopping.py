"""Ends the run from inside the user's program."""

from __future__ import annotations

import gc
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from ...run_record import Journal
from .journal import record, write_journal

on_exit: list[Callable[[], None]] = []


def stop(reason: str) -> NoReturn:
    """Ends a run that has gone far enough for a verdict."""
    _note_stop(reason)
    write_journal(Journal(stop_reasons=[reason]))
    end(0)


def save_as_stopped(reason: str) -> None:
    """Saves this process's trace for the last time, and lets the run go on."""
    _note_stop(reason)
    for act in on_exit:
        act()


def _note_stop(reason: str) -> None:
    record.was_stopped, record.stop_reason = True, record.stop_reason or reason
    write_journal(Journal(stopped_at=[time.monotonic()]))


def abort_run(reason: str) -> NoReturn:
    write_journal(Journal(problems=[f"the run was stopped, as {reason}"]))
    end(2)


def skip_last_collections(has_joined: bool) -> None:
    """Python takes a second at its exit to collect torch's objects.

    That could also flush a file of the user's. But once the command's own process has ended, no
    other reads its files, and the sandbox throws them away. A process group must be collected,
    though, or its watchdog outlives CUDA and aborts the process.
    """
    is_command = os.environ.get("ALLOCSIM_SANDBOX") == str(os.getppid())
    if is_command and not has_joined:
        gc.freeze()


def end(status: int) -> NoReturn:
    """Saves the trace and exits at once, so that the program's own handlers don't run."""
    for act in on_exit:
        act()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    if sandbox := os.environ.get("ALLOCSIM_SANDBOX"):
        os.kill(int(sandbox), signal.SIGALRM)
        signal.pause()  # A launcher that saw this process end would act on that.
    os._exit(status)
