"""Tells the user's own code from that of installed packages, wherever those were installed."""

from __future__ import annotations

import csv
import os
import site
from contextlib import suppress
from functools import cache
from pathlib import Path

INJECTED = str(Path(__file__).parents[1])
_GENERATED = (
    *("<frozen", "<eval_with_key>", "/transformers_modules/"),
    str(Path(__file__).parents[2]) + os.sep,  # An editable install of allocsim lists no files.
    os.environ.get("TORCHINDUCTOR_CACHE_DIR", INJECTED),
)
# What a system's package manager puts in these may have no RECORD.
_FOLDERS = (str(Path(os.__file__).parent), *site.getsitepackages(), site.getusersitepackages())
_PYTHONS_OWN = tuple(os.path.realpath(folder) + os.sep for folder in _FOLDERS)


@cache
def is_users(file: str) -> bool:
    path = Path(os.path.abspath(file))  # noqa: PTH100 (a package's file may be a link to elsewhere)
    if any(part in file for part in _GENERATED) or _is_pythons_own(path.parent):
        return False
    return not any(
        str(path.relative_to(folder)) in _installed_in(folder) for folder in path.parents
    )


@cache
def _is_pythons_own(folder: Path) -> bool:
    return (os.path.realpath(folder) + os.sep).startswith(_PYTHONS_OWN)


@cache
def _installed_in(folder: Path) -> frozenset[str]:
    """The files that the packages in a folder list. An editable install lists none of its code."""
    files: set[str] = set()
    with suppress(OSError):
        for record in folder.glob("*.dist-info/RECORD"):
            rows = csv.reader(record.read_text("utf-8", "replace").splitlines())
            files.update(row[0] for row in rows if row and row[0].endswith(".py"))
    return frozenset(files)
