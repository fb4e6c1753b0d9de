"""Runs an experiment's steps on the GPU, through each kind of allocator."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from allocsim.calibration.probe.cuda_api import Api, attribute, binding, call, page_properties
from allocsim.calibration.probe.sequences import MOST_COMMITTED
from allocsim.calibration.readings import ProbeCall
from allocsim.errors import InputError


class _Runner(ABC):
    def __init__(self, api: Api, steps: Sequence[ProbeCall]) -> None:
        self._api = api
        self._held: dict[int, Any] = {}

    @abstractmethod
    def alloc(self, step: ProbeCall) -> int: ...

    @abstractmethod
    def free(self, step: ProbeCall) -> None: ...

    def sync(self, step: ProbeCall) -> None:
        self._api.synchronize()

    def totals(self) -> tuple[int, int] | None:
        """A pool's used and reserved bytes."""
        return None


class _Malloc(_Runner):
    def alloc(self, step: ProbeCall) -> int:
        address = self._held[step.block] = self._api.malloc(step.size)
        return address

    def free(self, step: ProbeCall) -> None:
        self._api.free(self._held.pop(step.block))


class _StreamOrdered(_Runner):
    def __init__(self, api: Api, steps: Sequence[ProbeCall]) -> None:
        super().__init__(api, steps)
        if not attribute(api.device, "MEMORY_POOLS_SUPPORTED"):
            raise InputError("this card or driver has no stream-ordered pool")
        self._streams = {number: api.new_stream() for number in sorted({s.stream for s in steps})}

    def alloc(self, step: ProbeCall) -> int:
        self._held[step.block] = self._api.malloc_async(step.size, self._streams[step.stream])
        return int(self._held[step.block])

    def free(self, step: ProbeCall) -> None:
        self._api.free_async(self._held.pop(step.block), self._streams[step.stream])

    def empty_cache(self, step: ProbeCall) -> None:
        self._api.synchronize()
        self._api.trim_pool()

    def totals(self) -> tuple[int, int]:
        return self._api.pool_totals()


class _Cupy(_Runner):
    def __init__(self, api: Api, steps: Sequence[ProbeCall]) -> None:
        super().__init__(api, steps)
        try:
            cupy = importlib.import_module("cupy")
        except ImportError:
            raise InputError("CuPy is not installed (pip install cupy-cuda12x, or 13x)") from None
        cupy.cuda.runtime.setDevice(api.device)
        self._pool = cupy.cuda.MemoryPool()
        self._pool.set_limit(size=0)

    def alloc(self, step: ProbeCall) -> int:
        self._held[step.block] = self._pool.malloc(step.size)
        return int(self._held[step.block].ptr)

    def free(self, step: ProbeCall) -> None:
        del self._held[step.block]

    def empty_cache(self, step: ProbeCall) -> None:
        self._pool.free_all_blocks()

    def totals(self) -> tuple[int, int]:
        return self._pool.used_bytes(), self._pool.total_bytes()


class _VirtualMemory(_Runner):
    def alloc(self, step: ProbeCall) -> int:
        driver = binding("driver")
        address = call(driver.cuMemAddressReserve, step.size, 0, 0, 0)
        pages = call(driver.cuMemCreate, step.size, page_properties(self._api.device), 0)
        call(driver.cuMemMap, address, step.size, 0, pages, 0)
        self._held[step.block] = address, pages
        return int(address)

    def free(self, step: ProbeCall) -> None:
        driver = binding("driver")
        address, pages = self._held.pop(step.block)
        call(driver.cuMemUnmap, address, step.size)
        call(driver.cuMemRelease, pages)
        call(driver.cuMemAddressFree, address, step.size)


_RUNNERS: dict[str, type[_Runner]] = {
    "none": _Malloc,
    "async": _StreamOrdered,
    "cupy": _Cupy,
    "virtual_memory": _VirtualMemory,
}


def run_steps(api: Api, allocator: str, steps: Sequence[ProbeCall]) -> dict[str, list[int]]:
    """Runs the steps, and returns the columns of a Repetition."""
    runner = _RUNNERS[allocator](api, steps)
    floor = min(MOST_COMMITTED, api.free_memory() // 2)
    names = ("addresses", "free_before", "free_after", "pool_used", "pool_reserved")
    columns: dict[str, list[int]] = {name: [] for name in names}
    for step in steps:
        before = api.free_memory()
        if before < floor:
            raise InputError("the card is filling up, so the probe has left it alone")
        address = getattr(runner, step.op)(step) or 0
        row = (address, before, api.free_memory(), *(runner.totals() or ()))
        for name, value in zip(names, row, strict=False):
            columns[name].append(value)
    return columns
