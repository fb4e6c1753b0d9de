"""Writing a file whole or not at all."""

from __future__ import annotations

import gzip
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from .errors import InputError


def check_output(
    path: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str]] = ()
) -> Path:
    """Refuse, before any long work, a path that can't be written or that is one of the inputs."""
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
    return target


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """A name that ends in ``.gz`` gets the content gzipped."""
    target = check_output(path)
    draft = target.with_name(f".allocsim-{os.urandom(4).hex()}")
    try:
        with draft.open("xb") as file:
            file.write(gzip.compress(content, 6) if target.suffix == ".gz" else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise InputError(f"{os.fspath(path)}: can't be written: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)
