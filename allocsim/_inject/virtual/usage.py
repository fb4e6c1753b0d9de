"""What this process has done on its GPUs so far."""

from __future__ import annotations

import torch

from . import cuda_stubs


def totals(*counters: tuple[str, str]) -> tuple[int, ...]:
    """Each of the allocator's counters, such as ``("allocation", "peak")``, over all GPUs."""
    stats = list(map(torch._C._cuda_memoryStats, cuda_stubs.devices_in_use()))
    return tuple(sum(each[name]["all"][figure] for each in stats) for name, figure in counters)


def live_bytes() -> int:
    return totals(("requested_bytes", "current"))[0]


def peak_reserved() -> int:
    return totals(("reserved_bytes", "peak"))[0]


def fullest_device() -> int:
    return min(cuda_stubs.devices_in_use(), key=_spare_on)


def spare_bytes() -> int:
    """The room that is left above the tensors' peak, on the fullest GPU."""
    return min(map(_spare_on, cuda_stubs.devices_in_use()), default=0)


def _spare_on(device: int) -> int:
    stats, free = torch._C._cuda_memoryStats(device), torch.cuda.mem_get_info(device)[0]
    capacity = free + stats["reserved_bytes"]["all"]["current"]
    return int(max(capacity - stats["requested_bytes"]["all"]["peak"], 0))
