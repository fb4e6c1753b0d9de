"""What this process has done on its GPUs so far."""

from __future__ import annotations

from typing import NamedTuple

import torch

from . import cuda_stubs

BLOCK = 512
"""The most that the allocator's rounding adds to a small tensor."""


class Usage(NamedTuple):
    """Over all GPUs, in bytes."""

    live: int = 0
    """What the tensors asked for, and a block more for each. Unlike ``allocated``, it doesn't
    depend on where they landed."""
    ever_requested: int = 0
    peak_requested: int = 0
    peak_reserved: int = 0
    cache_changes: int = 0
    """It rises whenever the allocator takes memory from the driver, or gives some back."""
    events: int = 0
    ooms: int = 0


def usage() -> Usage:
    return Usage(*map(sum, zip(*map(_usage_of, cuda_stubs.devices_in_use()))))


def _usage_of(device: int) -> Usage:
    stats = torch._C._cuda_memoryStats(device)
    requested, reserved = stats["requested_bytes"]["all"], stats["reserved_bytes"]["all"]
    blocks = stats["allocation"]["all"]
    return Usage(
        requested["current"] + BLOCK * blocks["current"],
        requested["allocated"],
        requested["peak"],
        reserved["peak"],
        reserved["allocated"] + reserved["freed"],
        blocks["allocated"] + 2 * blocks["freed"],  # A free is requested, and then completed.
        stats["num_ooms"],
    )


def spare_bytes() -> int:
    """The room that is left above the tensors' peak, on the fullest GPU."""
    return min(map(_spare_on, cuda_stubs.devices_in_use()), default=0)


def _spare_on(device: int) -> int:
    stats, free = torch._C._cuda_memoryStats(device), torch.cuda.mem_get_info(device)[0]
    capacity = free + stats["reserved_bytes"]["all"]["current"]
    return int(max(capacity - stats["requested_bytes"]["all"]["peak"], 0))
