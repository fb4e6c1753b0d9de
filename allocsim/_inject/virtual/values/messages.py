"""Passes on what one rank sends to the ranks that are played after it.

Ranks tell each other shapes and pickled objects in small tensors of integers. A receiver gets
those that an earlier rank sent with the same shape, in their order.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from .. import factories
from ..journal import run_config, write_journal
from .host_copies import DISCRETE, Provenance, Value, assign, value_of

MESSAGES = ("send", "recv_", "broadcast_")
_LARGEST, _MOST_OF_A_KIND = 1 << 20, 1000

_sent: Counter[str] = Counter()
_received: Counter[str] = Counter()


def pass_on(name: str, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
    tensors, boxed_group, peer = list(arguments.values())[:3]
    group, result = torch.distributed.ProcessGroup.unbox(boxed_group), run()
    if name != "broadcast_":
        _note_peer(group, peer)
    is_sending = name == "send" or (name == "broadcast_" and peer == group.rank())
    for tensor in tensors:
        if tensor.dtype in DISCRETE and tensor.nbytes <= _LARGEST:
            kind = f"{name == 'broadcast_'} {tensor.dtype} {list(tensor.shape)}"
            (_send if is_sending else _receive)(kind, tensor)
    return result


def _note_peer(group: Any, peer: int) -> None:
    ranks = torch.distributed.distributed_c10d._world.pg_group_ranks.get(group, {})
    _tell_launcher(next((rank for rank, own in ranks.items() if own == peer), peer))


@cache
def _tell_launcher(peer: int) -> None:
    write_journal("peer", peer)


def _send(kind: str, tensor: Any) -> None:
    value = value_of(tensor)
    if value and value.provenance == Provenance.TRUE and _sent[kind] < _MOST_OF_A_KIND:
        _sent[kind] += 1
        with Path(run_config().messages, str(run_config().rank)).open("a") as file:
            file.write(json.dumps([kind, value.host.tolist()]) + "\n")


def _receive(kind: str, tensor: Any) -> None:
    if messages := _earlier_messages().get(kind):
        content = messages[min(_received[kind], len(messages) - 1)]
        _received[kind] += 1
        host = factories.tensor(content, dtype=tensor.dtype, device="cpu").view(tensor.shape)
        assign(tensor, Value(host, Provenance.TRUE))


@cache
def _earlier_messages() -> dict[str, list[Any]]:
    """For each kind, those of the highest rank below this one that sent any."""
    found: dict[str, list[Any]] = {}
    for rank in range(run_config().rank):
        if (file := Path(run_config().messages, str(rank))).exists():
            own: dict[str, list[Any]] = {}
            for kind, content in map(json.loads, file.read_text().splitlines()):
                own.setdefault(kind, []).append(content)
            found.update(own)
    return found
