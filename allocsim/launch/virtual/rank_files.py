"""Which files of the other ranks a rank would have read, if they had all run at once.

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
    is_appended: bool


class Lookups:
    """Those of a rank's latest run."""

    def __init__(self, messages: Path, rank: int) -> None:
        entries = _entries(messages / "files" / str(rank) / "sought")
        self._rank, self._times = rank, {(kind, path): time for time, kind, path in entries}
        self._end = max(self._times.values(), default=0)

    def would_find(self, file: Written) -> bool:
        """The sandbox isn't asked about a real file, which another rank may have replaced."""
        listed = self._times.get(("L", file.path.rpartition("/")[0]), 0)
        last = self._end if Path(file.path).is_file() else max(listed, self._named(file))
        return file.time < last

    def lacked(self, then: list[Written], now: list[Written]) -> list[Written]:
        """``then`` is what had been written when the rank began."""
        own = {each.path for each in now if each.rank == self._rank}
        had, ranks = {(each.path, each.size) for each in then}, {each.rank for each in then}
        new = (each for each in now if each.path not in own and (each.path, each.size) not in had)
        # A rank that runs again may give its logs new names, and that would never end.
        return [
            each
            for each in new
            if (each.time < self._named(each) if each.rank in ranks else self.would_find(each))
        ]

    def read_in_part(self, files: list[Written]) -> list[str]:
        """Several ranks appended to these, and each has only its own part."""
        writers: dict[str, set[int]] = {}
        for each in files:
            if each.is_appended and each.time < self._times.get(("O", each.path), 0):
                writers.setdefault(each.path, set()).add(each.rank)
        return [path for path, ranks in writers.items() if len(ranks) > 1]

    def _named(self, file: Written) -> int:
        return self._times.get(("P", file.path), 0)


def new_folder(messages: Path, rank: int) -> Path:
    shutil.rmtree(folder := messages / "files" / str(rank), ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def written(messages: Path) -> list[Written]:
    """By every rank that has run. A folder's size is 0."""
    return [
        Written(int(folder.name), time, path, _size(folder / str(number), kind), kind == "A")
        for folder in messages.glob("files/*")
        for number, (time, kind, path) in enumerate(_entries(folder / "written"))
        if kind != "D"
    ]


def _size(link: Path, kind: str) -> int:
    return 0 if kind == "F" else link.lstat().st_size


def _entries(file: Path) -> Iterator[tuple[int, str, str]]:
    for entry in file.read_bytes().split(b"\0")[:-1] if file.exists() else ():
        time, _, rest = os.fsdecode(entry).partition(" ")
        yield int(time), rest[0], rest[1:]
