"""What this process has done on its GPU so far."""

from __future__ import annotations

from typing import Any

import torch

from . import cuda_stubs


def memory_stats() -> Any:
    return torch._C._cuda_memoryStats(cuda_stubs.own_device())


def live_bytes() -> int:
    return int(memory_stats()["requested_bytes"]["all"]["current"])


def spare_bytes() -> int:
    """The room that is left above the tensors' peak."""
    stats, free = memory_stats(), torch.cuda.mem_get_info(cuda_stubs.own_device())[0]
    capacity = free + stats["reserved_bytes"]["all"]["current"]
    return int(max(capacity - stats["requested_bytes"]["all"]["peak"], 0))
