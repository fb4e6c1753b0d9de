"""Tensors on the host whose values are made up, and which are therefore never computed or written.

A placeholder is an ordinary tensor over pages that were never touched, so it reads as zeros.
"""

from __future__ import annotations

import bisect
import ctypes
import mmap
import re
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

LARGE = 64 << 10
"""In bytes. Work on less is done for real."""
NO_RESERVE = 0x4000  # Without it, Linux refuses to map or fork more than the host has.
_FIXED = 0x10
_INITIALISER = re.compile(r"reset_parameters|_?init_\w*weights?\w*|_?initialize\w*")

_map = ctypes.CDLL(None).mmap
_map.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)

made_up_in: list[str] = []
"""The libraries whose large tensors of zeros on the host only ever hold made-up values."""
_storages: set[int] = set()
_ranges: list[tuple[int, int]] = []
"""The addresses at which the holes of files are mapped, in order."""


def is_placeholder(tensor: Any) -> bool:
    if not (tensor.is_cpu and (_storages or _ranges) and torch._C._has_storage(tensor)):
        return False
    if not (tensor.is_floating_point() or tensor.nbytes > LARGE):
        return False
    return torch._C._storage_address(tensor) in _storages or _is_in_a_hole(
        tensor.data_ptr() + tensor.nbytes // 2 * tensor.is_contiguous()
    )


def is_placeholder_storage(storage: Any) -> bool:
    return storage._cdata in _storages or _is_in_a_hole(storage.data_ptr() + storage.nbytes() // 2)


def _is_in_a_hole(address: int) -> bool:
    index = bisect.bisect(_ranges, (address, sys.maxsize))
    return index > 0 and address < _ranges[index - 1][1]


def add_ranges(owner: Any, ranges: list[tuple[int, int]]) -> None:
    """Marks addresses as placeholders, for as long as ``owner`` lives."""

    def remove() -> None:
        _ranges[:] = sorted(set(_ranges).difference(ranges))

    _ranges[:] = sorted([*_ranges, *ranges])
    weakref.finalize(owner, remove).atexit = False


def mark(tensor: Any) -> None:
    storage = tensor.untyped_storage()
    if storage._cdata not in _storages:
        _storages.add(storage._cdata)
        weakref.finalize(storage, _storages.discard, storage._cdata).atexit = False


def make_placeholder(tensor: Any) -> None:
    """Gives the tensor's pages back to the host."""
    storage, size = tensor.untyped_storage(), tensor.nbytes
    is_dense = tensor.is_contiguous() or size == storage.nbytes()
    if is_dense and size > LARGE and storage.resizable() and not storage.is_shared():
        start = tensor.data_ptr()
        head, tail = -start % mmap.PAGESIZE, (start + size) % mmap.PAGESIZE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE | _FIXED
        _map(start + head, size - head - tail, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        ctypes.memset(start, 0, head)
        ctypes.memset(start + size - tail, 0, tail)
    mark(tensor)


def run_on_host(operator: Any, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
    """Runs an operator on the host, unless all that it would make is a placeholder."""
    if not (_storages or _ranges or made_up_in or operator.is_random):
        return run()
    written, read = operator.written_and_read(arguments)
    if not any(_is_large(tensor) for tensor in (*written, *read)):
        return run()
    has_made_up_input = any(_is_large(tensor) and is_placeholder(tensor) for tensor in read)
    returns = len(operator.op._schema.returns)
    if not written:
        return _result_of(operator, arguments, run) if has_made_up_input else run()
    if returns > 1 or not all(map(_is_large, written)):
        return run()
    can_be_made_up = operator.name == "copy_" or all(t.is_floating_point() for t in written)
    is_initialising = operator.is_random or operator.name == "zero_"
    if can_be_made_up and (has_made_up_input or (is_initialising and _is_a_weight(written[0]))):
        for tensor in written:
            if not is_placeholder(tensor):
                make_placeholder(tensor)
        return written[0] if returns else None
    for tensor in written:
        if tensor.nbytes == tensor.untyped_storage().nbytes():
            _storages.discard(torch._C._storage_address(tensor))
    return run()


def _is_large(tensor: Any) -> bool:
    return bool(tensor.is_cpu and tensor.layout == torch.strided and tensor.nbytes > LARGE)


def _result_of(operator: Any, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
    def shape_only(argument: Any) -> Any:
        if isinstance(argument, list):
            return [shape_only(each) for each in argument]
        return argument.to("meta") if isinstance(argument, torch.Tensor) else argument

    try:
        like = operator.op(**{name: shape_only(each) for name, each in arguments.items()})
    except RuntimeError:  # Its shape depends on values.
        return run()
    if not (isinstance(like, torch.Tensor) and like.is_floating_point() and like.nbytes > LARGE):
        return run()
    result = torch.empty_like(like, device="cpu")
    make_placeholder(result)
    return result


def _is_a_weight(tensor: Any) -> bool:
    """Whether random numbers are a model's first weights. Random data may decide a size."""
    frame: Any = sys._getframe()
    while frame is not None and "/allocsim/_inject/" in frame.f_code.co_filename:
        frame = frame.f_back
    code = frame and frame.f_code
    return isinstance(tensor, torch.nn.Parameter) or bool(
        code
        and (
            any(part in code.co_filename for part in ("nn/init.py", *made_up_in))
            or _INITIALISER.fullmatch(code.co_name)
        )
    )
