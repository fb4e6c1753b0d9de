"""What each rank gave to its collectives, with which a second run gets their true results."""

from __future__ import annotations

import pickle
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..journal import run_config
from ..rank_messages import inputs_file

_MOST_BYTES = 1 << 28  # Of one rank.


def ranks_in(group: Any) -> list[int]:
    """In the order of their places in it. None stands for the default group."""
    world = torch.distributed.distributed_c10d._world
    places = world.pg_group_ranks.get(group or world.default_pg, {})
    return sorted(places, key=places.get)


def exchange(moment: str | None, own: Any, ranks: list[int]) -> list[Any] | None:
    """Leaves this rank's input for the others. In a second run, it gives those of all ``ranks``."""
    config = run_config()
    if moment is None:
        return None
    if config.has_peers:
        found = [own if rank == config.rank else _given_by(rank).get(moment) for rank in ranks]
        return None if any(each is None for each in found) else found
    entry = pickle.dumps((moment, own))
    with inputs_file(Path(config.messages), config.rank).open("ab") as file:
        file.write(entry if file.tell() + len(entry) < _MOST_BYTES else b"")
    return None


@cache
def _given_by(rank: int) -> dict[str, Any]:
    given: dict[str, Any] = {}
    path = inputs_file(Path(run_config().messages), rank)
    with suppress(OSError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
        while True:
            given.update([pickle.load(file)])
    return given
