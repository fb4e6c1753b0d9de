"""Writing a file whole or not at all."""

from __future__ import annotations

import gzip
import os
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .errors import InputError


class Kind(NamedTuple):
    """What a command writes. A file is replaced only if it is named or begins like one."""

    name: str
    suffixes: tuple[str, ...]
    starts: tuple[bytes, ...] = ()

    def may_replace(self, file: Path) -> bool:
        try:
            with (gzip.open if file.suffix == ".gz" else open)(file, "rb") as content:
                head = content.read(64)
        except (OSError, EOFError, zlib.error):
            return not file.exists()
        is_named_so = file.name.lower().removesuffix(".gz").endswith(self.suffixes)
        return not head or is_named_so or head.startswith(self.starts)


PAGE = Kind("page", (".html", ".htm"))
TRACE = Kind("trace", (".pickle",), (b"\x80\x04", b'{"allocsim":'))
PROFILE = Kind("profile", (), (b"format = ",))
READINGS = Kind("file of readings", (), (b'{"format":',))


def check_output(
    path: str | os.PathLike[str],
    inputs: Iterable[str | os.PathLike[str]] = (),
    kind: Kind | None = None,
) -> Path:
    """Refuse, before any long work, a path that can't be written or that holds something else."""
    target = Path(os.path.realpath(path))
    try:
        if not stat.S_ISREG(target.stat().st_mode):
            raise InputError(f"{os.fspath(path)}: the output must be an ordinary file")
    except FileNotFoundError:
        pass
    except OSError as error:
        raise InputError(f"{os.fspath(path)}: can't be written: {error.strerror}") from None
    if not target.parent.is_dir():
        raise InputError(f"{os.fspath(path)}: its folder doesn't exist")
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"{os.fspath(path)}: its folder can't be written to")
    if any(os.path.realpath(name) == str(target) for name in inputs):
        raise InputError(f"{os.fspath(path)}: the output would overwrite the input")
    if kind and not kind.may_replace(target):
        raise InputError(
            f"{os.fspath(path)}: the output would overwrite a file that is no {kind.name}"
        )
    return target


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A draft beside the target, which takes its place only if the block ends well."""
    draft = target.with_name(f".allocsim-{os.urandom(4).hex()}")
    try:
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """A name that ends in ``.gz`` gets the content gzipped."""
    target = check_output(path)
    try:
        with replacing(target) as draft, draft.open("xb") as file:
            file.write(gzip.compress(content, 6) if target.suffix == ".gz" else content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise InputError(f"{os.fspath(path)}: can't be written: {error.strerror}") from None
