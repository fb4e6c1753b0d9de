"""Options and output that the commands share."""

import json
import sys
from argparse import ArgumentParser
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from allocsim.errors import InputError
from allocsim.readers import load
from allocsim.sizes import MiB
from allocsim.trace import Trace

_SLOW_TO_READ = 4 * MiB


def add_trace_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("trace", metavar="TRACE", help="a PyTorch snapshot or a plain CSV, gzipped or not")
    add(
        "--conf",
        metavar="TEXT",
        help="the text of PYTORCH_CUDA_ALLOC_CONF; left out, the recording's own settings; "
        "'' means PyTorch's defaults",
    )
    add(
        "--torch",
        metavar="RELEASE",
        help="the release whose rules apply, such as 2.14; left out, inferred from the recording",
    )
    add("--device", metavar="N", type=int, help="only this GPU of the trace")


def load_with_progress(path: str) -> Trace:
    if not (sys.stderr.isatty() and _is_large(Path(path))):
        return load(path)
    # Imported here, since a small replay should not wait for it.
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Reading")
        return load(path, lambda done, size: progress.update(task, completed=done, total=size))


def _is_large(path: Path) -> bool:
    try:
        return path.stat().st_size > _SLOW_TO_READ
    except OSError:
        return False  # Loading it will say what is wrong.


def print_json(content: dict[str, Any]) -> None:
    print_lines([json.dumps(content, indent=2)])


def print_lines(lines: Iterable[str]) -> None:
    try:
        for line in lines:
            print(line)
        print(end="", flush=True)
    except OSError as error:
        sys.stdout = None  # Or Python would fail on it once more as it exits.
        raise InputError(f"the output can't be written: {error.strerror}") from None
