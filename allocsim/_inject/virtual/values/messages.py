"""Passes on what one rank sends to the ranks that run after it.

Ranks tell each other shapes and pickled objects in small tensors of integers. A receiver gets those
that its peer sent it with the same type and shape, in their order. If the peer has yet to
run, the launcher is told, so that it can run this rank again afterwards.
"""

from __future__ import annotations

import sys
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ....run_record import Journal, MissedMessage
from .. import factories, rank_messages
from ..journal import run_config, write_journal
from ..rank_clock import note_collective
from ..stopping import stop
from .host_copies import DISCRETE, Provenance, Value, assign, value_of
from .peer_inputs import ranks_in

MESSAGES = ("send", "recv_", "broadcast_")
_LARGEST, _MOST_OF_A_KIND = 1 << 20, 1000
_UNPICKLING = ("recv_object_list", "broadcast_object_list")

_sent: Counter[rank_messages.Kind] = Counter()
_received: Counter[tuple[int, rank_messages.Kind]] = Counter()
_expected: deque[Any] = deque()


@contextmanager
def expecting(contents: Iterable[Any]) -> Iterator[None]:
    """Says what the next messages are likely to be, in case that their sender hasn't run yet."""
    _expected.extend(contents)
    try:
        yield
    finally:
        _expected.clear()


def pass_on(name: str, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
    tensors, boxed_group, place = list(arguments.values())[:3]
    group, result = torch.distributed.ProcessGroup.unbox(boxed_group), run()
    peer = dict(enumerate(ranks_in(group))).get(place, place)
    receiver = {"send": peer, "recv_": run_config().rank, "broadcast_": None}[name]
    note_collective()
    if receiver is not None:
        _tell_launcher(peer)
    for tensor in tensors:
        if tensor.dtype in DISCRETE and 0 < tensor.nbytes <= _LARGEST:
            kind = receiver, f"{tensor.dtype} {list(tensor.shape)}"
            if name == "send" or (receiver is None and place == group.rank()):
                _send(kind, tensor)
            else:
                _receive(peer, kind, tensor)
    return result


@cache
def _tell_launcher(peer: int) -> None:
    write_journal(Journal(peers=[peer]))


def _send(kind: rank_messages.Kind, tensor: Any) -> None:
    if _sent[kind] < _MOST_OF_A_KIND:
        _sent[kind] += 1
        content = _content_of(tensor)
        rank_messages.post(Path(run_config().messages), run_config().rank, kind, content)


def _content_of(tensor: Any) -> Any:
    value = value_of(tensor)
    return value.host.tolist() if value and value.provenance <= Provenance.MIRRORED else None


def _receive(sender: int, kind: rank_messages.Kind, tensor: Any) -> None:
    index, expected = _received[sender, kind], _expected.popleft() if _expected else None
    _received[sender, kind] += 1
    own, sent = run_config().rank, _sent_by_others()
    messages = sent.get(sender, {}).get(kind)
    if not messages and sender not in sent and sender < own:
        messages = rank_messages.nearest(sent, own, kind)
    content = messages[min(index, len(messages) - 1)] if messages else expected
    if not messages and index < _MOST_OF_A_KIND:
        is_needed = content is None and _is_unpickling()
        # Without its root, a broadcast is taken to change nothing.
        assumed = _content_of(tensor) if content is None and kind[0] is None else content
        if is_needed or kind[0] is not None or sender > own:
            write_journal(Journal(missed=[MissedMessage(sender, *kind, index, assumed)]))
        if is_needed:
            write_journal(Journal(peers=[sender]))
            stop("waiting")
    if content is not None:
        host = factories.tensor(content, dtype=tensor.dtype, device="cpu").view(tensor.shape)
        assign(tensor, Value(host, Provenance.TRUE))
    elif kind[0] is not None:
        assign(tensor, None)


def _is_unpickling() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name in _UNPICKLING for frame, _ in frames)


@cache
def _sent_by_others() -> dict[int, rank_messages.Sent]:
    sent = rank_messages.read(Path(run_config().messages))
    return {rank: messages for rank, messages in sent.items() if rank != run_config().rank}
