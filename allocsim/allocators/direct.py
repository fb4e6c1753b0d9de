"""No allocator: each request goes straight to cudaMalloc."""

from dataclasses import dataclass

from allocsim import _core
from allocsim.errors import InputError
from allocsim.gpus import Machine
from allocsim.trace import DeviceTrace, Op

_SMALL_RULES = ("class_limits", "placement", "release_empty_chunks", "reuse_tails")


@dataclass(frozen=True)
class DirectModel:
    name: str = "none"

    @classmethod
    def configure(cls, conf: str | None, torch: str | None) -> "DirectModel":
        if conf or torch:
            raise InputError("PyTorch's settings and release mean nothing to the allocator 'none'")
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
        figures = machine.driver_figures
        small_limit = figures["small_limit"].value
        sizes = part.requests["size"][part.requests["op"] == Op.ALLOC]
        any_small = (sizes <= small_limit).any() or (part.start.blocks["size"] <= small_limit).any()
        if any_small and any(figures[rule].standing == "inferred" for rule in _SMALL_RULES):
            return ["How the driver packs small allocations into its chunks is partly a guess."]
        return []
