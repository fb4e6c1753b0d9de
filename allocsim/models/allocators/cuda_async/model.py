"""The pool on its own, or as the backend that PyTorch's settings can choose."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

from allocsim import _core
from allocsim._util.notes import Note, assumption
from allocsim.models.allocators.interface import Model
from allocsim.models.allocators.torch.model import TorchModel, parse_settings
from allocsim.models.gpus import Machine
from allocsim.run_record import Overhead
from allocsim.trace import DeviceTrace
from allocsim.trace.overheads import STREAM_POOL

# What an H100's memory takes in the 10 microseconds that PyTorch needs to launch a kernel.
_WRITTEN_PER_CALL = 32 << 20


@dataclass(frozen=True)
class CudaAsyncModel(Model):
    name = "async"

    torch: TorchModel | None = None
    """PyTorch's release and settings, where it drives the pool."""
    release_threshold: int = 0

    @classmethod
    def configure(cls, conf: str | None, release: str | None) -> Self:
        if not conf and not release:
            return cls()
        torch = parse_settings(conf, release)
        return cls(torch, conf=torch.conf)

    def for_device(self, device_trace: DeviceTrace) -> Self:
        return replace(self, release_threshold=min(device_trace.release_threshold, _core.UNLIMITED))

    @property
    def title(self) -> str:
        return self.torch.title if self.torch else "cudaMallocAsync's pool"

    @property
    def release(self) -> str | None:
        return self.torch.release if self.torch else None

    @property
    def memory_fraction(self) -> float:
        return self.torch.memory_fraction if self.torch else 1.0

    @property
    def overheads(self) -> Mapping[Overhead, int]:
        """PyTorch's backend takes a side stream, to free blocks on."""
        return {"streams": STREAM_POOL} if self.torch else {}

    def describe(self) -> str:
        return super().describe() + ", backend:cudaMallocAsync" * bool(self.torch and not self.conf)

    def meaning_of(self, line: str) -> Note | None:
        return self.torch.meaning_of(line) if self.torch else super().meaning_of(line)

    def build(self, driver: _core.Driver, machine: Machine) -> _core.Allocator:
        total = machine.total
        settings = _core.StreamOrderedSettings(
            alignment=machine.driver_figures["alignment"].value,
            step=machine.driver_figures["pool_step"].value,
            release_threshold=_core.UNLIMITED if self.torch else self.release_threshold,
            live_limit=int(self.memory_fraction * total) if total else _core.UNLIMITED,
            written_per_call=_WRITTEN_PER_CALL if self.torch else _core.UNLIMITED,
        )
        return _core.StreamOrderedPool(driver, settings)

    def assumptions(self, machine: Machine, device_trace: DeviceTrace) -> Iterator[Note]:
        yield assumption("cuda_async.lag" if self.torch else "cuda_async.no_lag")
        if self.memory_fraction < 1 and machine.total is None:
            yield assumption("replay.fraction_without_card")
        if len(device_trace.pools) > 1:
            yield assumption("replay.pools_merged")
