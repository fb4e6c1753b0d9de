"""No allocator: each request goes straight to cudaMalloc."""

from dataclasses import dataclass

from allocsim import _core
from allocsim.errors import InputError
from allocsim.gpus import Machine
from allocsim.trace import DeviceTrace


@dataclass(frozen=True)
class DirectModel:
    name: str = "none"
    ties: str = ""

    @classmethod
    def configure(cls, conf: str | None, torch: str | None) -> "DirectModel":
        if conf or torch:
            raise InputError(
                "PyTorch's settings and release mean nothing to the allocator 'none'; "
                "for them, give --allocator torch"
            )
        return cls()

    def describe(self) -> str:
        return "plain cudaMalloc"

    def to_dict(self) -> dict[str, str | None]:
        return {"conf": None, "torch": None}

    def build(self, driver: _core.Driver, machine: Machine) -> _core.Allocator:
        return _core.DirectAllocator(driver, machine.driver_figures["alignment"].value)

    def limit(self, machine: Machine) -> int | None:
        return machine.capacity

    def doubts(self, machine: Machine, part: DeviceTrace) -> list[str]:
        return machine.doubts_about(part.sizes)
