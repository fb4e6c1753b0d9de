"""The models that have no settings, which the core lists."""

from dataclasses import dataclass

from allocsim import _core
from allocsim.errors import InputError
from allocsim.models.gpus import Machine
from allocsim.trace import DeviceTrace


@dataclass(frozen=True)
class PlainModel:
    name: str
    ties: str = ""

    def configure(self, conf: str | None, torch: str | None) -> "PlainModel":
        if conf or torch:
            raise InputError(
                f"PyTorch's settings and release mean nothing to the allocator '{self.name}'; "
                "for them, give --allocator torch"
            )
        return self

    def describe(self) -> str:
        return "plain cudaMalloc"

    def to_dict(self) -> dict[str, str | None]:
        return {"conf": None, "torch": None}

    def build(self, driver: _core.Driver, machine: Machine) -> _core.Allocator:
        alignment = machine.driver_figures["alignment"].value
        return _core.CudaMalloc(driver, alignment)

    def limit(self, machine: Machine) -> int | None:
        return machine.capacity

    def assumptions(self, machine: Machine, device_trace: DeviceTrace) -> list[str]:
        return machine.assumptions_about(device_trace.sizes)
