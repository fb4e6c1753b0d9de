"""Allocates the memory that skipped iterations would have left behind.

Each piece of ballast is tied to a real tensor that the loop left. It is freed with that tensor, and
what is computed from that tensor gets ballast in proportion.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch

from .. import factories, usage
from .growth import Rise

_MOST_PIECES = 64

_tied: dict[int, list[Any]] = {}
"""By the address of a storage, or 0 for what is never freed."""


def has_ballast() -> bool:
    return len(_tied) > (0 in _tied)


def carry(rises: list[Rise], iterations: int) -> None:
    for rise in rises:
        storage, size = rise.storage and rise.storage(), int(rise.size * iterations)
        # One tensor that grows is one block, and the tensors of a list are many.
        pieces = 1 if rise.is_one_tensor else max(_MOST_PIECES // len(rises), 1)
        if size:
            _tie(storage, size, min(pieces, iterations))


def spread(inputs: list[Any], outputs: list[Any]) -> None:
    """Call it after an operator."""
    strided = [t for t in inputs if t.is_cuda and t.layout == torch.strided]
    # A row of a gathered tensor is as large as it would be in the whole job.
    extra = sum(_ballast(t) for t in strided if 2 * t.nbytes >= t.untyped_storage().nbytes())
    for output in outputs if extra else ():
        if output.is_cuda and output.layout == torch.strided:
            size = extra * output.numel() * output.element_size() // sum(t.nbytes for t in strided)
            if output.numel() > 1 and (missing := size - _ballast(output)) > 0:
                _tie(output.untyped_storage(), missing, 1)


def _ballast(tensor: Any) -> int:
    return sum(piece.nbytes for piece in _tied.get(torch._C._storage_address(tensor), ()))


def _tie(storage: Any, size: int, pieces: int) -> None:
    address = 0 if storage is None else storage._cdata
    if address and address not in _tied:
        weakref.finalize(storage, _tied.pop, address, None).atexit = False
    held = _tied.setdefault(address, [])
    device = usage.fullest_device() if storage is None else storage.device
    for _ in range(pieces):
        held.append(factories.empty(size // pieces, dtype=torch.uint8, device=device))
