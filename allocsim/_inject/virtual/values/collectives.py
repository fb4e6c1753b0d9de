"""What collectives leave in their tensors, if every rank holds what this one does."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..backward import TORCH_FILES
from ..journal import OWN_FILES, run_config
from ..users_code import is_users
from .host_copies import Provenance, Tensor, Value, assign, is_small, value_of

_SUM = 0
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
    if _is_the_users_own_call():  # Such as for the longest of all ranks' inputs, or their count.
        provenance = Provenance.GUESSED
    values = list(_changed(outputs, inputs, change, terms))
    _hold(outputs if name == "allreduce_" else [])
    result = run()
    for output, value in zip(outputs, values):
        assign(output, value and value._replace(provenance=max(value.provenance, provenance)))
    return result


def _is_the_users_own_call() -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next((file for file in files if not file.startswith((OWN_FILES, TORCH_FILES))), "")
    return run_config().ranks > 1 and is_users(caller)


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
    # In a scatter only the root has inputs.
    for index, output in enumerate(outputs if inputs else ()):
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
