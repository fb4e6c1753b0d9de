"""What collectives give. Until their inputs are known, the others hold what this rank does."""

from __future__ import annotations

import inspect
import itertools
import pickle
import sys
import threading
import traceback
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import factories
from ..journal import OWN_FILES, run_config
from ..patching import optional, patch
from ..rank_clock import note_collective
from .host_copies import Provenance, Tensor, Value, assign, is_small, value_of
from .peer_inputs import exchange, ranks_in
from .reads import note_gathered_object, note_own_share

_SUM = 0
_REDUCTIONS = {_SUM: torch.sum, 3: torch.amin, 4: torch.amax}
_MOST_EXCHANGED = 1 << 16
Transform = Callable[[Tensor, Tensor, int], Tensor]

_buckets: dict[int, list[Tensor]] = {}


def _repeated(host: Tensor, output: Tensor, _: int) -> Tensor:
    copies = -(-output.numel() // max(host.numel(), 1))
    return host.flatten().repeat(copies)[: output.numel()].view(output.shape)


def _summed(host: Tensor, output: Tensor, terms: int) -> Tensor:
    return _repeated(host * terms, output, terms)


def _flat(tensors: Any) -> list[Tensor]:
    return [t for each in tensors for t in _flat(each)] if isinstance(tensors, list) else [tensors]


# By name: which arguments are written and read, and what becomes of the values.
COLLECTIVES: dict[str, tuple[int, int, Transform]] = {
    **dict.fromkeys(("allreduce_", "allreduce_coalesced_", "reduce_"), (0, 0, _summed)),
    **dict.fromkeys(
        ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
        (0, 1, _summed),
    ),
    **dict.fromkeys(
        (
            *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"),
            *("gather_", "scatter_", "alltoall_", "alltoall_base_"),
        ),
        (0, 1, _repeated),
    ),
}


def mirror(name: str, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
    written, read, change = COLLECTIVES[name]
    listed = list(arguments.values())
    outputs, inputs = _flat(listed[written]), _flat(listed[read])
    terms, provenance = _terms(arguments)
    moment = note_collective()
    values = _true_results(name, arguments, outputs, inputs, moment) if moment else None
    if run_config().ranks > 1 and not values:
        is_guessed = _is_by_rank(name) and not moment
        provenance = max(provenance, Provenance.GUESSED if is_guessed else Provenance.MIRRORED)
        if _is_by_rank(name) and moment:
            note_own_share()
    # In a scatter only the root has inputs.
    values = values or list(_changed(outputs, inputs or outputs, change, terms))
    _hold(outputs if name == "allreduce_" else [])
    result = run()
    for output, value in zip(outputs, values):
        assign(output, value and value._replace(provenance=max(value.provenance, provenance)))
    return result


def _is_by_rank(name: str) -> bool:
    """Whether each rank gets another part, even if all hold the same."""
    return "scatter" in name or "alltoall" in name


def _true_results(
    name: str, arguments: dict[str, Any], outputs: list[Tensor], inputs: list[Tensor], moment: str
) -> list[Value | None] | None:
    """Of a collective of small tensors, if each rank's are known."""
    operation: Any = arguments.get("reduce_op")
    reduce = _REDUCTIONS.get(operation.op() if hasattr(operation, "op") else -1)
    is_small_enough = sum(each.numel() for each in inputs) <= _MOST_EXCHANGED
    if "coalesced" in name or not is_small_enough or (operation is not None and not reduce):
        return None
    own = [value.host for value in map(value_of, inputs) if value and not value.provenance]
    if len(own) < len(inputs):
        return None
    group = torch.distributed.ProcessGroup.unbox(arguments["process_group"])
    if _is_by_rank(name) and len(own) == 1:
        rows = arguments.get("input_split_sizes")
        own = own[0].split(rows) if rows else own[0].flatten().tensor_split(group.size())
    given = exchange(moment, [each.flatten().tolist() for each in own], ranks_in(group))
    parts = [each[group.rank() * _is_by_rank(name)] for each in given or () if each]
    if not (parts and outputs) or (reduce and len(set(map(len, parts))) > 1):
        return None
    numbers = [number for each in parts for number in each]
    whole = factories.tensor(numbers, dtype=outputs[0].dtype, device="cpu")
    whole = reduce(whole.view(len(parts), len(parts[0])), 0).to(whole.dtype) if reduce else whole
    if whole.numel() != sum(each.numel() for each in outputs):
        return None
    pieces = whole.split([each.numel() for each in outputs])
    return [Value(p.view(out.shape), Provenance.TRUE) for p, out in zip(pieces, outputs)]


@optional("a gathered object is taken to be the same on every rank")
def mirror_objects(distributed: Any) -> None:
    """A large object's bytes are not kept on their way through the GPU."""
    groups, thread = distributed.distributed_c10d, threading.local()

    @patch(groups, "_tensor_to_object")
    def unpickle(original: Any, *args: Any, **options: Any) -> Any:
        parts = getattr(thread, "pickled", None)
        return original(*args, **options) if parts is None else pickle.loads(next(parts))

    def gather(original: Any, *args: Any, **options: Any) -> Any:
        given = inspect.signature(original).bind(*args, **options).arguments
        own = pickle.dumps(given["obj"])
        parts = exchange(note_collective(), own, ranks_in(given.get("group")))
        thread.pickled = iter(parts) if parts else itertools.repeat(own)
        if not parts:
            note_gathered_object(zlib.crc32(own))
        try:
            return original(*args, **options)
        finally:
            thread.pickled = None

    for name in ("all_gather_object", "gather_object"):
        setattr(distributed, name, patch(groups, name, "obj")(gather))


def _hold(reduced: list[Tensor]) -> None:
    """Keeps DDP's buckets until a later backward pass or collective.

    Nothing waits for their sums, so PyTorch holds them until a thread that looks every 100 ms has
    seen those end. On a card the first buckets can thus outlive their rebuilding, or not. Here
    they always do.
    """
    task = torch._C._current_graph_task_id()
    if task not in _buckets:
        _buckets.clear()
    callers = traceback.walk_stack(sys._getframe(1))
    if task != -1 and all(frame.f_code.co_filename.startswith(OWN_FILES) for frame, _ in callers):
        _buckets.setdefault(task, []).extend(reduced)


def _changed(
    outputs: list[Tensor], inputs: list[Tensor], change: Transform, terms: int
) -> Iterator[Value | None]:
    for index, output in enumerate(outputs):
        source = inputs[index % len(inputs)]
        is_tracked = output.is_cpu or (is_small(source) and is_small(output))
        value = value_of(source) if is_tracked and source.numel() else None
        yield value and Value(change(value.host, output, terms), value.provenance)


def _terms(arguments: dict[str, Any]) -> tuple[int, Provenance]:
    """How many ranks' values are added up. Older releases don't say which reduction it is."""
    reduction = arguments.get("reduce_op")
    is_known = reduction is None or hasattr(reduction, "op")
    if reduction is None or (is_known and reduction.op() != _SUM):
        return 1, Provenance.TRUE
    ranks = torch.distributed.ProcessGroup.unbox(arguments["process_group"]).size()
    return ranks, Provenance.TRUE if is_known else Provenance.GUESSED
