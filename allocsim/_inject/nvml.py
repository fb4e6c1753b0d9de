"""nvidia-smi's figures, read through NVML. A figure that a card doesn't report is None."""

from __future__ import annotations

import importlib
import os
from collections.abc import Collection
from typing import Any, NamedTuple

from . import libcuda

_VIRTUAL_DRIVER = "allocsim-virtual"


class NvmlSample(NamedTuple):
    process: int | None
    """None on Windows, and in a container that sees other process ids than the driver does."""
    used: int
    free: int
    total: int
    driver_reserve: int | None
    other_processes: int


class Nvml:
    """Create this before the CUDA context, as it notes what each card held beforehand."""

    def __init__(self, pynvml: Any = None) -> None:
        self._api = pynvml or importlib.import_module("pynvml")
        self.ask("nvmlInit")
        self.driver_version: str | None = self.ask("nvmlSystemGetDriverVersion")
        count = self.ask("nvmlDeviceGetCount") or 0
        cards = (self.ask("nvmlDeviceGetHandleByIndex", index) for index in range(count))
        self._meters = {index: Meter(self, card) for index, card in enumerate(cards) if card}

    @property
    def is_virtual(self) -> bool:
        return self.driver_version == _VIRTUAL_DRIVER

    def cards(self) -> dict[int, Meter]:
        """Each card's handle, by its number in nvidia-smi."""
        return self._meters

    def meter(self, cuda_ordinal: int) -> Meter | None:
        return self.meter_at(libcuda.bus_id(cuda_ordinal)) if self._meters else None

    def meter_at(self, bus_id: str | None) -> Meter | None:
        card = bus_id and self.ask("nvmlDeviceGetHandleByPciBusId", bus_id)
        # A MIG slice has the bus id of its whole card, whose figures are not the slice's.
        if not card or (self.ask("nvmlDeviceGetMigMode", card) or [0])[0]:
            return None
        return self._meters.get(self.ask("nvmlDeviceGetIndex", card))

    def memory(self, card: Any) -> Any:
        """The card's memory.

        Old drivers only have NVML's first version, which counts their reserve as used.
        """
        newer = self.ask("nvmlDeviceGetMemoryInfo", card, self._api.nvmlMemory_v2)
        return newer or self.ask("nvmlDeviceGetMemoryInfo", card)

    def processes(self, card: Any, kind: str = "Compute") -> dict[int, int | None]:
        found = self.ask(f"nvmlDeviceGet{kind}RunningProcesses", card) or ()
        return {process.pid: process.usedGpuMemory for process in found}

    def ask(self, function: str, *arguments: Any) -> Any:
        try:
            return getattr(self._api, function)(*arguments)
        # The second is for an older driver, and the third for names under WSL.
        except (self._api.NVMLError, self._api.NVMLLibraryMismatchError, UnicodeDecodeError):
            return None


class Meter:
    """Reads one card."""

    def __init__(self, nvml: Nvml, card: Any) -> None:
        self._nvml, self.card = nvml, card
        self.before = self.read()

    def read(self, pids: Collection[int] = ()) -> NvmlSample | None:
        """The memory of these processes together, or of this process if none are given."""
        memory = self._nvml.memory(self.card)
        if memory is None:
            return None
        processes = self._nvml.processes(self.card)
        own = [processes[pid] for pid in pids or [os.getpid()] if pid in processes]
        return NvmlSample(
            process=sum(filter(None, own)) or None,
            used=memory.used,
            free=memory.free,
            total=memory.total,
            driver_reserve=getattr(memory, "reserved", None),
            other_processes=len(processes) - len(own),
        )

    def share(self, sample: NvmlSample) -> int:
        """The process's own figure or, where NVML gives none, how much the card's use has grown."""
        return sample.process or max(sample.used - (self.before.used if self.before else 0), 0)
