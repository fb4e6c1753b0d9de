"""Notes the failures that an exit status doesn't show, so that none of them reads as "fits"."""

from __future__ import annotations

import os
import re
import sys
import threading
import time
import traceback
from types import TracebackType
from typing import Any

from ...run_record import Journal
from .journal import write_journal
from .patching import patch
from .users_code import INJECTED, is_users

_RUN_KERNELS = ("dispatch.py", "tracking.py")
# These only decide whether a newer card is worth a run.
_ABOUT_THE_CARD = re.compile(
    r"bf(loat)?16|f(loat|p)8|tf32|capabilit|\bsm_?\d|ampere|hopper|\bkernel\b|architecture",
    re.IGNORECASE,
)


def note_failures(processes: Any) -> None:
    """Reports a failed worker of multiprocessing, as its parent may ignore it and exit with 0."""

    @patch(processes.BaseProcess, "_bootstrap")
    def bootstrap_and_tell(bootstrap: Any, *args: Any, **kwargs: Any) -> Any:
        status = bootstrap(*args, **kwargs)
        if status and _uses_gpu():
            _note_crash()
        return status


def note_uncaught() -> None:
    """Reports an uncaught exception at once, as the process may hang until it is interrupted.

    A script of the user's counts even before it uses the GPU, since it may be the job's next stage.
    """
    error, script = (
        getattr(sys, "last_value", None),
        getattr(sys.modules["__main__"], "__file__", ""),
    )
    is_stage = script and is_users(script) and "PYTEST_CURRENT_TEST" not in os.environ
    if isinstance(error, Exception) and (_uses_gpu() or (is_stage and not _is_refusal(error))):
        _note_crash()
        if _ABOUT_THE_CARD.search(str(error)):
            write_journal(Journal(about_the_card=[str(error).strip().partition("\n")[0][:200]]))


def hide_own_frames(entry: TracebackType | None) -> None:
    """Takes allocsim's wrappers out of a traceback, but not a line of its own that failed."""
    while entry and (inner := entry.tb_next):
        file = inner.tb_frame.f_code.co_filename
        if file.startswith(INJECTED) and (inner.tb_next or file.endswith(_RUN_KERNELS)):
            entry.tb_next = inner.tb_next
        else:
            entry = inner


def watch_process(torch: Any) -> None:
    show = threading.excepthook

    def note_and_show(about: Any) -> None:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(about.exc_traceback))
        error = about.exc_value
        # A thread that only reports to a server may end with the refusal, and the job goes on.
        if isinstance(error, Exception) and any(map(is_users, files)) and not _is_refusal(error):
            _note_crash()
        show(about)

    threading.excepthook = note_and_show
    # For a script that sets its own hook. Unlike atexit, it runs before the threads are joined.
    threading._register_atexit(note_uncaught)  # type: ignore[attr-defined]
    # The sandbox sees how the process ends, where a shell or a parent hides that.
    torch.cuda._lazy_call(lambda: write_journal(Journal(on_gpu=[os.getpid()])))


def _uses_gpu() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())


def _is_refusal(error: BaseException) -> bool:
    earlier = error.__cause__ or error.__context__
    return isinstance(error, ConnectionRefusedError) or bool(earlier and _is_refusal(earlier))


def _note_crash() -> None:
    write_journal(Journal(crashed_at=[time.monotonic()]))
