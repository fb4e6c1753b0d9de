"""Temporary folders, which can grow to the size of a checkpoint."""

import importlib
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

# A lock on a shared file system may not show on other machines, so each removes only its own.
_LOCK = f"allocsim-on-{platform.node()}.lock"
_LEAST_FREE_SPACE = 1 << 20


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. If this process is killed, a later call removes it."""
    for other in Path(tempfile.gettempdir()).glob("allocsim-*"):
        with suppress(OSError):  # Its own run may remove it at any moment.
            if (other / _LOCK).lstat().st_uid == os.getuid():
                with (other / _LOCK).open("r+b") as file:
                    _lock(file)
                    _remove(other)
    folder = Path(tempfile.mkdtemp(prefix="allocsim-")).resolve()
    try:
        with (folder / "unlocked").open("wb") as file:
            with suppress(OSError, ImportError):  # Without locks, a later call leaves it alone.
                _lock(file)
                Path(file.name).rename(folder / _LOCK)
            yield folder
    finally:
        _remove(folder)


def _lock(file: IO[bytes]) -> None:
    fcntl = importlib.import_module("fcntl")  # Windows lacks it.
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove(folder: Path) -> None:
    """Removes a folder, including any that the command made read-only."""
    if folder.is_symlink():
        return
    for parent, names, _ in os.walk(folder):
        for inner in (Path(parent, name) for name in names):
            with suppress(OSError):
                if not inner.is_symlink():
                    inner.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def is_full(folder: Path) -> bool:
    """Whether a write fails there. Unlike the free space, that also shows a quota."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            return file.write(bytes(_LEAST_FREE_SPACE)) < _LEAST_FREE_SPACE
    except OSError:
        return True
