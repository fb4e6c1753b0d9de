"""Writing a file whole or not at all, and finding a sparse file's holes."""

from __future__ import annotations

import gzip
import os
import re
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError

_HEAD = 4096
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


class FileKind(NamedTuple):
    """What a command writes. It replaces a file only if the content is of the same kind."""

    name: str
    signature: bytes
    """A pattern for the start of the content."""

    def may_replace(self, file: Path) -> bool:
        try:
            with file.open("rb") as raw:
                is_gzipped = raw.peek(2).startswith(b"\x1f\x8b")
                head = (gzip.open(raw) if is_gzipped else raw).read(_HEAD)  # noqa: SIM115
        except (OSError, EOFError, zlib.error):
            return False
        return not head or re.match(self.signature, head, re.DOTALL) is not None


PAGE = FileKind("page of allocsim's", rb"<!doctype html>.*<title>allocsim ")
TRACE = FileKind(
    "trace",
    rb'\x80[\x02-\x05].{0,20}segments.{0,200}(device_traces|total_size)|\{"allocsim":\{"format":',
)
PROFILE = FileKind("profile", rb"(?=(.*\n)?format *= *[0-9]).*\n\[(card|context|driver)\]")
READINGS = FileKind("file of readings", rb'\{"format":[0-9]+,.*"multiprocessors":')


def check_output(
    path: str | os.PathLike[str], kind: FileKind, inputs: Iterable[str | os.PathLike[str]] = ()
) -> Path:
    """Refuse, before any long work, a path that can't be written or that holds something else."""
    target = Path(os.path.realpath(path))
    try:
        problem = _why_not(target, kind, inputs)
    except OSError as error:
        problem = f"can't be written: {error.strerror}"
    if problem:
        raise InputError(f"{os.fspath(path)}: {problem}")
    return target


def _why_not(target: Path, kind: FileKind, inputs: Iterable[str | os.PathLike[str]]) -> str | None:
    if not target.parent.is_dir():
        return "its folder doesn't exist"
    if not os.access(target.parent, os.W_OK):
        return "its folder can't be written to"
    if any(os.path.realpath(name) == str(target) for name in inputs):
        return "the output would overwrite the input"
    try:
        mode = target.stat().st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        return "the output must be an ordinary file"
    if not kind.may_replace(target):
        return f"the output would overwrite a file that is no {kind.name}"
    # The mode is looked at too, as root may write to anything.
    if not (mode & _WRITABLE and os.access(target, os.W_OK)):
        return "the output would overwrite a file that is read-only"
    return None


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a temporary path beside the target, which replaces it if the block succeeds."""
    draft = target.with_name(f".allocsim-{os.urandom(4).hex()}")
    try:
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: str | os.PathLike[str], content: bytes, kind: FileKind) -> None:
    """Writes a file, gzipped if its name ends in ``.gz``. A replaced file keeps its mode."""
    target = check_output(path, kind)
    try:
        with replacing(target) as draft, draft.open("xb") as file:
            if target.exists():
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            file.write(gzip.compress(content, 6) if target.suffix == ".gz" else content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise InputError(f"{os.fspath(path)}: can't be written: {error.strerror}") from None


def holes_in(path: str | os.PathLike[str]) -> list[tuple[int, int]]:
    """The start and end of each part of a sparse file that was never written."""
    holes, end = [], 0
    with Path(path).open("rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        while end < size and (start := file.seek(end, os.SEEK_HOLE)) < size:
            try:
                end = file.seek(start, os.SEEK_DATA)
            except OSError:  # No data follows.
                end = size
            holes.append((start, end))
    return holes
