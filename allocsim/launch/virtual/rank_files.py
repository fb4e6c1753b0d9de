"""Whether a rank looked for a file that another has written since.

``native/sandbox/rank_files.hpp`` describes the lists.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

VARIABLE = "ALLOCSIM_RANK_FILES"


class Written(NamedTuple):
    rank: int
    time: int
    path: str
    size: int


def new_folder(messages: Path, rank: int) -> Path:
    shutil.rmtree(folder := messages / "files" / str(rank), ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def written(messages: Path) -> list[Written]:
    """By every rank that has run. A folder's size is 0."""
    return [
        Written(int(folder.name), time, path, _size(folder / str(number)) if kind == "R" else 0)
        for folder in messages.glob("files/*")
        for number, (time, kind, path) in enumerate(_entries(folder / "written"))
        if kind != "D"
    ]


def lacked_a_file(messages: Path, rank: int, then: list[Written], now: list[Written]) -> bool:
    """``then`` is what had been written when the rank began."""
    lookups = _entries(messages / "files" / str(rank) / "sought")
    sought = {(kind, path): time for time, kind, path in lookups}
    own = {each.path for each in now if each.rank == rank}
    had, ranks = {(each.path, each.size) for each in then}, {each.rank for each in then}

    def was_sought(file: Written) -> bool:
        # A rank that runs again may give its logs new names, and that would never end.
        listed = 0 if file.rank in ranks else sought.get(("L", file.path.rpartition("/")[0]), 0)
        return file.time < max(listed, sought.get(("P", file.path), 0))

    new = (each for each in now if each.path not in own and (each.path, each.size) not in had)
    return any(map(was_sought, new))


def _size(link: Path) -> int:
    return link.lstat().st_size


def _entries(file: Path) -> Iterator[tuple[int, str, str]]:
    for entry in file.read_bytes().split(b"\0")[:-1] if file.exists() else ():
        time, _, rest = os.fsdecode(entry).partition(" ")
        yield int(time), rest[0], rest[1:]
