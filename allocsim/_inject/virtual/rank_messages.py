"""The files in which each rank leaves what it sent, for the ranks that run after it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Optional

Kind = tuple[Optional[int], str]
"""The receiver, which is None for a broadcast, and the tensor's type and shape."""
Sent = dict[Kind, list[Any]]
"""Each message's values, or None where they are unknown."""


def clear(folder: Path, rank: int) -> None:
    (folder / f"{rank}.sent").write_text("")


def inputs_file(folder: Path, rank: int) -> Path:
    """What it gave to its collectives."""
    return folder / f"{rank}.given"


def post(folder: Path, rank: int, kind: Kind, content: Any) -> None:
    with (folder / f"{rank}.sent").open("a") as file:
        file.write(json.dumps([*kind, content]) + "\n")


def read(folder: Path) -> dict[int, Sent]:
    """For each rank that has run."""
    found: dict[int, Sent] = {}
    for file in folder.glob("*.sent"):
        sent = found[int(file.stem)] = {}
        # A rank that was killed may have left its last line unfinished.
        for receiver, shape, content in map(json.loads, file.read_text().split("\n")[:-1]):
            sent.setdefault((receiver, shape), []).append(content)
    return found


def nearest(sent: dict[int, Sent], rank: int, kind: Kind) -> list[Any] | None:
    """For a sender that doesn't run: what the nearest rank below sent onwards, or broadcast."""
    for sender in sorted((each for each in sent if each < rank), reverse=True):
        for (receiver, shape), messages in sent[sender].items():
            is_alike = receiver is None if kind[0] is None else (receiver or 0) > sender
            if is_alike and shape == kind[1]:
                return messages
    return None
