"""Keeping what a run downloaded or compiled, so that the next needn't do it again.

A script can also save into these caches. So they are diverted like the rest, and afterwards get
only the new files that match the checksum in their names.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from allocsim._util.files import holes_in, replacing

_GIT_HASH_LENGTH = 40
_TORCH_HASH = re.compile(r"-([0-9a-f]{8,})\.")


def keep_downloads(shadow: Path) -> None:
    """Copies new, verified downloads from the sandbox's ``shadow`` root to the real caches."""
    setting = os.environ.get
    caches = Path(setting("XDG_CACHE_HOME") or "~/.cache")
    home = Path(setting("HF_HOME") or caches / "huggingface").expanduser().resolve()
    hub = Path(setting("HF_HUB_CACHE") or setting("HUGGINGFACE_HUB_CACHE") or home / "hub")
    weights = Path(setting("TORCH_HOME") or caches / "torch", "hub", "checkpoints")
    hub, weights = (folder.expanduser().resolve() for folder in (hub, weights))

    def new(folder: Path, pattern: str) -> Iterator[tuple[Path, Path]]:
        for own in _inside(shadow, folder).glob(pattern):
            real = "/" / own.relative_to(shadow)
            if not os.path.lexists(real):
                yield own, real

    # A blob may be a link into the store that models share. Those files are named by another hash,
    # so the content is kept as the model's own blob.
    kept, store = [], _inside(shadow, hub / "blobs")
    for own, real in new(hub, "*--*/blobs/*"):
        content = own.resolve() if own.resolve().is_relative_to(store) else own
        if _digest(content, own.name) == own.name:
            kept.append((content, real))
    for own, real in new(weights, "*"):
        if (named := _TORCH_HASH.search(own.name)) and _digest(own, named[1]).startswith(named[1]):
            kept.append((own, real))
    with suppress(OSError):  # A cache that can't be written to just stays as it is.
        for own, real in kept:
            _keep(own, real)
        for own, real in list(new(hub, "*--*/snapshots/**/*")):
            if own.is_symlink() and _is_a_blob(real.parent / own.readlink(), hub):
                _keep(own, real)
        for own, real in list(new(hub, "*--*/refs/*")):
            if own.is_file() and (real.parents[1] / "snapshots").is_dir():
                _keep(own, real)


def keep_files(shadow: Path, paths: Iterable[str], changed: Container[str]) -> Iterator[str]:
    """Keeps those that the command wrote, and gives their paths, the shortest first."""
    for path in sorted(set(paths), key=lambda each: (len(each), each)):
        own = _inside(shadow, Path(path))
        if own.is_symlink() or not own.is_file():
            continue
        # Any other only stands in for the real file.
        if own.stat().st_size or path in changed or not os.path.lexists(path):
            _keep(own, Path(path))
            yield path


def keep_bytecode(shadow: Path, created: Iterable[str]) -> None:
    """Keeps the new bytecode of installed packages, which uv leaves for their first import."""
    for path in (each for each in created if re.search("-packages/(.*/)?__pycache__", each)):
        new = _inside(shadow, Path(path))
        for own in new.glob("*.pyc") if new.is_dir() else [new] * (new.suffix == ".pyc"):
            real = "/" / own.relative_to(shadow)
            source = real.parent.with_name(own.name.partition(".")[0] + ".py")
            changed = _inside(shadow, source)
            with suppress(OSError):
                if source.is_file() and not (changed.exists() and changed.stat().st_size):
                    _keep(own, real)


def _inside(shadow: Path, real: Path) -> Path:
    return shadow.joinpath(*real.parts[1:])


def _digest(file: Path, expected: str) -> str:
    """The file's hash, by the function that gives hashes as long as ``expected``."""
    # Weights of which only the header was fetched can't match, and are slow to hash.
    if file.is_symlink() or not file.is_file() or holes_in(file):
        return ""
    as_git = f"blob {file.stat().st_size}\0".encode()
    start = hashlib.sha1(as_git) if len(expected) == _GIT_HASH_LENGTH else hashlib.sha256()
    with file.open("rb") as content:
        return hashlib.file_digest(content, lambda: start).hexdigest()


def _is_a_blob(target: Path, hub: Path) -> bool:
    plain = Path(os.path.normpath(target))
    return plain.match(f"{hub.name}/*/blobs/*") and plain.is_file()


def _keep(own: Path, real: Path) -> None:
    real.parent.mkdir(parents=True, exist_ok=True)
    with replacing(real) as draft:
        try:
            os.link(own, draft, follow_symlinks=False)
        except OSError:  # The two lie on different file systems.
            shutil.copy2(own, draft, follow_symlinks=False)
