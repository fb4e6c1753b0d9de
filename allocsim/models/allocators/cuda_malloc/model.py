"""The model in which every request goes straight to the driver."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from allocsim import _core
from allocsim._util.notes import Note
from allocsim._util.sizes import MiB, round_up
from allocsim.errors import InputError
from allocsim.models.allocators.cuda_async.model import CudaAsyncModel
from allocsim.models.allocators.interface import Model, SearchSpace
from allocsim.models.allocators.rmm.model import RmmPoolModel
from allocsim.models.gpus import Machine
from allocsim.trace import DeviceTrace, Trace

_POOLS: dict[str, type[Model]] = {kind.name: kind for kind in (CudaAsyncModel, RmmPoolModel)}
_POOL_FACTORS = (1, 1.02, 1.05, 1.1, 1.2, 1.4)


@dataclass(frozen=True)
class _Pools(SearchSpace):
    floor: int

    def singles(self) -> Iterator[str]:
        yield CudaAsyncModel.name
        for size in dict.fromkeys(round_up(int(self.floor * n), 2 * MiB) for n in _POOL_FACTORS):
            yield f"{RmmPoolModel.name}:initial_pool_size={size // MiB}MiB"


@dataclass(frozen=True)
class CudaMallocModel(Model):
    """It has no settings, so those that ``tune`` tries are pools to put in its place."""

    name = "none"
    framework = "rmm"  # Of the logs that name no other, only RMM's is replayed with it.

    pool: Model | None = None

    @classmethod
    def configure(cls, conf: str | None, release: str | None) -> Self:
        name, _, settings = (conf or "").partition(":")
        if release or (conf and name not in _POOLS):
            raise InputError(
                f"PyTorch's settings and release mean nothing to the allocator '{cls.name}'; "
                "for them, give --allocator torch"
            )
        return cls(_POOLS[name].configure(settings, None), conf=conf) if conf else cls()

    @property
    def title(self) -> str:
        return "plain cudaMalloc"

    def describe(self) -> str:
        return self.pool.describe() if self.pool else self.title

    @property
    def shell_line(self) -> str | None:
        if isinstance(self.pool, CudaAsyncModel):
            return "cudaMallocAsync(&pointer, size, stream);  // and cudaFreeAsync"
        line = self.pool.shell_line if self.pool else None
        return line and f"{line}  # In C++ that is rmm::mr::pool_memory_resource."

    def search_space(
        self, trace: Trace, device_trace: DeviceTrace, without: Sequence[str], _: bool
    ) -> SearchSpace:
        return _Pools(device_trace.peak_requested)

    @property
    def is_pool(self) -> bool:
        return self.pool is not None

    def assumptions(self, machine: Machine, device_trace: DeviceTrace) -> Iterator[Note]:
        if self.pool:
            return self.pool.assumptions(machine, device_trace)
        return super().assumptions(machine, device_trace)

    def to_dict(self) -> dict[str, str | None]:
        return super().to_dict() | {"conf": self.conf or None}

    def build(self, driver: _core.Driver, machine: Machine) -> _core.Allocator:
        if self.pool:
            return self.pool.build(driver, machine)
        return _core.CudaMalloc(driver, machine.driver_figures["alignment"].value)
