"""Runs an operator on the device, and works out its outputs' values on the host."""

from __future__ import annotations

import ctypes
import mmap
import threading
import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from .. import cuda_stubs, factories
from ..weights import placeholders
from . import recipes
from .host_copies import (
    Provenance,
    Tensor,
    Value,
    assign,
    forget,
    guess,
    is_constant,
    is_part_of_large,
    is_small,
    is_worth_guessing,
)
from .invented_values import INVENTED_VALUES, succeeded
from .operator_call import Call, Operator
from .reads import ends_rejection_sampling, note_read

Kernel = Callable[[], Any]

# These read their output's length from memory that no tensor stands for.
_COUNTING = (
    *("nonzero", "_unique", "_unique2", "unique_consecutive"),
    *("unique_dim", "unique_dim_consecutive"),
)
_PLACING = ("scatter_", "index_put_", "_index_put_impl_", "index_copy_")
_SCALAR = ("_local_scalar_dense", "equal")


class _Thread(threading.local):
    is_inside = False
    """The operator in hand has its answer, so those that it calls are left alone."""


_thread = _Thread()


def follows_values(name: str) -> bool:
    """Whether the operator does more than make unknown numbers of unknown ones."""
    return name in (*_SCALAR, *_COUNTING, *INVENTED_VALUES, "nms", "mode", "_coalesce")


def track(operator: Operator, arguments: dict[str, Any], run: Kernel) -> Any:
    if _thread.is_inside:
        return run()
    if operator.name == "copy_" and placeholders.is_placeholder(arguments["src"]):
        forget(arguments["self"])
        return run()
    if (host := _written_from_the_host(operator, arguments)) is not None:
        result = _run_alone(run)
        assign(arguments["self"], Value(host, Provenance.TRUE))
        return result
    call = Call(operator, arguments)
    if operator.name in _SCALAR:
        return _read_scalar(call, run)
    if operator.name in _COUNTING:
        return _count(call, run)
    if operator.name == "nms":
        return _keep_every_box(call, run)
    if operator.name == "copy_" and arguments["self"].is_cpu:
        return _read_tensor(call, run)
    result = _find_mode(call, run) if operator.name == "mode" else run()
    _follow(call, call.outputs(result, arguments))
    return result


def _follow(call: Call, outputs: list[Tensor]) -> None:
    # Whole numbers can decide a size at any time, also beside an input that is unknown.
    if call.deferred and all(is_worth_guessing(each) and is_small(each) for each in outputs):
        recipes.work_out(call)
    if (call.deferred or any(map(is_part_of_large, outputs))) and recipes.defer(call, outputs):
        return
    # A fused optimizer has thousands of inputs and outputs, so nothing is asked once for each pair.
    has_large_input = not all(map(is_small, call.inputs))
    values = _values(call, outputs)
    are_large = [
        value is None and (has_large_input or not is_small(output))
        for output, value in zip(outputs, values)
    ]
    is_deferred = any(are_large) and recipes.defer(call, outputs)
    for output, value, is_large in zip(outputs, values, are_large):
        if not (is_large and is_deferred):
            assign(output, value)


def _written_from_the_host(operator: Operator, arguments: dict[str, Any]) -> Tensor | None:
    """Each step has a fill or an upload, whose values take no computing."""
    if operator.name not in ("copy_", "fill_", "zero_") or is_part_of_large(arguments["self"]):
        return None
    if operator.name == "copy_":
        source = arguments["src"]
        needs_recipe = recipes.are_indices(source) and not is_small(source)
        return source.detach() if source.is_cpu and not needs_recipe else None
    if type(number := arguments.get("value", 0)) in (int, float):
        return _scalar(number, arguments["self"].dtype)
    return None


@lru_cache(256, typed=True)
def _scalar(number: float, dtype: Any) -> Tensor:
    return factories.tensor(
        number, dtype=torch.float64 if type(number) is float else torch.int64
    ).to(dtype)


def _values(call: Call, outputs: list[Tensor]) -> list[Value | None]:
    if call.provenance == Provenance.GUESSED and (
        invent := INVENTED_VALUES.get(call.operator.name)
    ):
        invented = [invent(call, output) for output in outputs]
        if any(invented):
            return invented
    if call.provenance == Provenance.GUESSED and "info" in call.operator.results:
        return [succeeded(name) for name in call.operator.results]
    is_worthwhile = not call.unknown or all(map(is_worth_guessing, outputs))
    found = call.on_host(outputs) if is_worthwhile else None
    if found is None:
        return [None] * len(outputs)
    if call.operator.name in _PLACING and call.unknown == 1:
        _learn_if_all_replaced(call, outputs, found[0])
    # A graph will run again on other inputs, unseen.
    provenance = Provenance.GUESSED if torch.cuda.is_current_stream_capturing() else call.provenance
    return [
        Value(host, provenance) if host.shape == output.shape or host.numel() == 1 else None
        for host, output in zip(found[1], outputs)
    ]


def _learn_if_all_replaced(call: Call, outputs: list[Tensor], from_ones: Tensor) -> None:
    """An unknown tensor is of no matter where each element is written, as to invert an order."""
    if id(target := call["self"]) not in call.values:
        call.values[id(target)] = Value(torch.zeros_like(from_ones), Provenance.TRUE)
        from_zeros = call.on_host(outputs)
        call.unknown -= bool(from_zeros and from_zeros[0].equal(from_ones))


def _run_alone(run: Kernel, count: int = 0) -> Any:
    _thread.is_inside = True
    cuda_stubs.answer_reads_with(count)
    try:
        return run()
    finally:
        cuda_stubs.answer_reads_with(cuda_stubs.NO_ANSWER)
        _thread.is_inside = False


def _read_scalar(call: Call, run: Kernel) -> Any:
    _run_alone(run)
    recipes.work_out(call)
    found = call.on_host([])
    if call.provenance == Provenance.GUESSED and ends_rejection_sampling():
        return False
    is_alike = call.operator.name != "equal" or call["self"].shape == call["other"].shape
    outcome, provenance = (found[0], call.provenance) if found else (is_alike, Provenance.GUESSED)
    note_read(provenance, outcome, is_whole_number=not call["self"].is_floating_point())
    return outcome


def _read_tensor(call: Call, run: Kernel) -> Any:
    result, source = _run_alone(run), call["src"]
    if is_small(source) or is_worth_guessing(source):
        recipes.work_out(call)
    value = call.values.get(id(source))
    outcome = value and _digest(value.host)
    note_read(call.provenance, outcome, is_whole_number=not source.is_floating_point())
    # Unknown bytes are a whole storage on its way into a checkpoint.
    if value or (is_small(source) and source.dtype != torch.uint8):
        assign(call["self"], value or guess(source))
        if value is None and source.is_floating_point() and source.nbytes > mmap.PAGESIZE:
            placeholders.mark(call["self"])
    else:
        placeholders.make_placeholder(call["self"])
    return result


def _digest(host: Tensor) -> int:
    dense = (host[(slice(1),) * host.dim()] if is_constant(host) else host).contiguous()
    return zlib.crc32(ctypes.string_at(dense.data_ptr(), dense.nbytes))


def _count(call: Call, run: Kernel) -> Any:
    """Runs an operator whose output's length depends on values. Unknown ones give the longest."""
    source, is_nonzero = call["self"], call.operator.name == "nonzero"
    dim = 0 if is_nonzero else call["dim"]
    count = source.numel() if is_nonzero or dim is None else source.shape[dim]
    recipes.work_out(call)
    found, provenance = None, call.provenance
    if provenance == Provenance.GUESSED:
        if is_nonzero:
            call.values.clear()
            found = call.on_host([])
    elif (found := call.on_host([])) is not None:
        count = found[1][0].shape[dim or 0]
    elif is_constant(host := call.values[id(source)].host):
        count = count * bool(host[(0,) * host.dim()]) if is_nonzero else 1
    else:
        provenance = Provenance.GUESSED
    # Ranks with other elements may have as many, and yet more together.
    is_mirrored = provenance == Provenance.MIRRORED
    outcome = _digest(call.values[id(source)].host) if is_mirrored else count
    note_read(provenance, outcome, is_a_count=True)
    result = _run_alone(run, count)
    for index, output in enumerate(call.outputs(result, call.arguments)):
        is_found = found is not None and found[1][index].shape == output.shape
        assign(output, Value(found[1][index], provenance) if found and is_found else None)
    return result


def _keep_every_box(call: Call, run: Kernel) -> Any:
    note_read(Provenance.GUESSED, is_a_count=True)
    kept = _run_alone(run, len(call["dets"]))
    assign(kept, Value(factories.arange(len(kept)), Provenance.GUESSED))
    return kept


def _find_mode(call: Call, run: Kernel) -> Any:
    """For a long row PyTorch reads how many values differ, and then if it found the commonest."""
    length = call["self"].shape[call["dim"]] if call["self"].dim() else 1
    return _run_alone(run, max(length - 2, 0) | 1)


def coalesce(tensor: Tensor, run: Kernel) -> Any:
    """With unknown indices, none is taken to come twice, which takes the most memory.

    So it is for an embedding's gradient, whose count would otherwise make each step another.
    """
    shape = tensor.shape[: tensor.sparse_dim()]
    known = None if tensor.dense_dim() else recipes.true_value(tensor._indices())
    if known is None:
        note_read(Provenance.GUESSED, is_a_count=True)
        return _run_alone(run, min(tensor._nnz(), shape.numel()))
    marks = factories.ones(known.shape[1], dtype=torch.bool)
    merged = torch.sparse_coo_tensor(known, marks, shape, check_invariants=False).coalesce()
    note_read(Provenance.TRUE, merged._nnz())
    result = _run_alone(run, merged._nnz())
    assign(result._indices(), Value(merged._indices(), Provenance.TRUE))
    return result
