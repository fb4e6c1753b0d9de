"""Keeping what a run downloaded, so that the next needn't fetch it again.

A script can also save into these caches. So they are diverted like the rest, and afterwards get
only the new files that match the checksum in their names.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from allocsim.files import replacing

_GIT_HASH_LENGTH = 40
_TORCH_HASH = re.compile(r"-([0-9a-f]{8,})\.")


def keep_downloads(shadow: Path) -> None:
    """``shadow`` has the layout of the real root."""
    setting = os.environ.get
    caches = Path(setting("XDG_CACHE_HOME") or "~/.cache")
    home = Path(setting("HF_HOME") or caches / "huggingface").expanduser().resolve()
    hub = Path(setting("HF_HUB_CACHE") or setting("HUGGINGFACE_HUB_CACHE") or home / "hub")
    weights = Path(setting("TORCH_HOME") or caches / "torch", "hub", "checkpoints")
    hub, weights = (folder.expanduser().resolve() for folder in (hub, weights))

    def new(folder: Path, pattern: str) -> Iterator[tuple[Path, Path]]:
        for own in shadow.joinpath(*folder.parts[1:]).glob(pattern):
            real = "/" / own.relative_to(shadow)
            if not os.path.lexists(real):
                yield own, real

    kept = [(own, real) for own, real in new(hub, "*--*/blobs/*") if _digest(own) == own.name]
    for own, real in new(weights, "*"):
        if (named := _TORCH_HASH.search(own.name)) and _digest(own).startswith(named[1]):
            kept.append((own, real))
    with suppress(OSError):  # A cache that can't be written to just stays as it is.
        for own, real in kept:
            _move(own, real)
        for own, real in list(new(hub, "*--*/snapshots/**/*")):
            if own.is_symlink() and _is_a_blob(real.parent / own.readlink(), hub):
                _move(own, real)
        for own, real in list(new(hub, "*--*/refs/*")):
            if own.is_file() and (real.parents[1] / "snapshots").is_dir():
                _move(own, real)


def _digest(file: Path) -> str:
    if file.is_symlink() or not file.is_file():
        return ""
    as_git = f"blob {file.stat().st_size}\0".encode()
    start = hashlib.sha1(as_git) if len(file.name) == _GIT_HASH_LENGTH else hashlib.sha256()
    with file.open("rb") as content:
        return hashlib.file_digest(content, lambda: start).hexdigest()


def _is_a_blob(target: Path, hub: Path) -> bool:
    plain = Path(os.path.normpath(target))
    return plain.match(f"{hub.name}/*/blobs/*") and plain.is_file()


def _move(own: Path, real: Path) -> None:
    real.parent.mkdir(parents=True, exist_ok=True)
    with replacing(real) as draft:
        shutil.move(own, draft)
