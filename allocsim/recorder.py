"""Capturing the trace of a PyTorch or CuPy program on a real GPU."""

import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from allocsim import libcuda
from allocsim.capture import MAX_EVENTS
from allocsim.capture.process import VARIABLE
from allocsim.capture.session import Session, rank
from allocsim.errors import InputError
from allocsim.files import check_output, write_atomically
from allocsim.text import quote

_STARTUP = Path(__file__).with_name("capture") / "startup"
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


@dataclass(frozen=True)
class Recorded:
    status: int
    """The command's exit status, as a shell gives it."""
    traces: tuple[Path, ...]

    def to_dict(self) -> dict[str, Any]:
        return {"status": self.status, "traces": list(map(str, self.traces))}


@contextmanager
def record(output: str | os.PathLike[str], *, max_events: int = MAX_EVENTS) -> Iterator[list[Path]]:
    """Record what this process does on its GPUs inside the block, also if that raises.

    Gives a list, which afterwards holds the files written. In a job of several ranks, the name gets
    the rank's number unless it holds that already.
    """
    _check_ready(output, max_events)
    path = Path(output).absolute()
    session = Session(max_events)
    written: list[Path] = []
    try:
        yield written
    finally:
        try:
            contents = session.contents()
        finally:
            session.close()
        is_unique = rank() is None or rank() in [int(n) for n in re.findall("[0-9]+", path.name)]
        for framework, content in contents.items():
            labels = [] if is_unique else [f"rank{rank()}"]
            written.append(_labelled(path, labels + [framework] * (len(contents) > 1)))
            write_atomically(written[-1], content)


def record_command(
    command: Sequence[str],
    output: str | os.PathLike[str],
    *,
    max_events: int = MAX_EVENTS,
    stdout: int | None = None,
) -> Recorded:
    """Run a command, and save one trace for each of its Python processes that used a GPU."""
    if not command:
        raise InputError("there is no command to record; put it after --")
    pynvml = _check_ready(output, max_events, command)
    with TemporaryDirectory(
        prefix="allocsim-recording-", dir=check_output(output).parent
    ) as folder:
        settings = {"folder": folder, "max_events": max_events, "pynvml": pynvml}
        search_path = filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH")))
        added = {VARIABLE: json.dumps(settings), "PYTHONPATH": os.pathsep.join(search_path)}
        status = run_in_foreground(command, os.environ | added, stdout)
        return Recorded(status, _collect(Path(folder), Path(output)))


def _check_ready(
    output: str | os.PathLike[str], max_events: int, inputs: Sequence[str] = ()
) -> str | None:
    """Returns where NVML's binding lies."""
    check_output(output, inputs)
    if not 0 < max_events < 2**32:
        raise InputError("the number of events to keep must lie from 1 to about 4 billion")
    libcuda.start()
    spec = importlib.util.find_spec("pynvml")
    if spec is None:
        raise InputError("NVML's binding is missing; run: pip install nvidia-ml-py")
    return spec.origin


def run_in_foreground(command: Sequence[str], environment: Any, stdout: int | None) -> int:
    """Wait for a command however it is signalled, so that its traces can be collected."""
    try:
        child = subprocess.Popen(command, env=environment, stdout=stdout)
    except OSError as error:
        raise InputError(f"{quote(command[0])} can't be run: {error.strerror}") from None

    def pass_on(number: int, _: object) -> None:
        if number != signal.SIGINT or not _terminal_interrupts_us():
            child.send_signal(number)

    can_handle = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name) and can_handle]
    before = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        status = child.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def _terminal_interrupts_us() -> bool:
    """Then the command has had the same interrupt."""
    if sys.platform == "win32":
        return True
    with suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _collect(folder: Path, output: Path) -> tuple[Path, ...]:
    """Name each trace by as much as tells it from the others, and from other machines' ranks."""
    found = {path: path.name.split(".") for path in folder.glob("[0-9]*")}
    frameworks_of = Counter(pid for pid, _, _ in found.values())
    processes_of = Counter({pid: place for pid, _, place in found.values()}.values())
    traces = []
    for path, (pid, framework, place) in found.items():
        labels = (
            [f"rank{place}"] * place.isdecimal()
            + [f"pid{pid}"] * (processes_of[place] > 1)
            + [framework] * (frameworks_of[pid] > 1)
        )
        traces.append(_labelled(output, labels))
        if output.suffix == ".gz":
            write_atomically(traces[-1], path.read_bytes())
        else:
            path.replace(check_output(traces[-1]))
    return tuple(sorted(traces))


def _labelled(path: Path, labels: Sequence[str]) -> Path:
    suffix = "".join(path.suffixes[-2 if path.suffix == ".gz" else -1 :])
    return path.with_name(".".join([path.name.removesuffix(suffix), *labels]) + suffix)
