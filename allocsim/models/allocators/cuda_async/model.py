"""The driver's pool behind cudaMallocAsync, on its own or as PyTorch's backend."""

from dataclasses import dataclass, field

from allocsim import _core
from allocsim.models.allocators.torch.conf import parse_conf
from allocsim.models.allocators.torch.release import Release, release_or_newest
from allocsim.models.gpus import Machine
from allocsim.trace import DeviceTrace, Op


@dataclass(frozen=True)
class StreamOrderedModel:
    release: Release | None = None
    """PyTorch's, where it drives the pool."""
    memory_fraction: float = 1.0
    text: str = field(default="", compare=False)
    name: str = "async"
    ties: str = ""

    @classmethod
    def configure(cls, conf: str | None, torch: str | None) -> "StreamOrderedModel":
        if not conf and not torch:
            return cls()
        release = release_or_newest(torch)
        return cls(release, parse_conf(conf or "", release).memory_fraction, (conf or "").strip())

    def describe(self) -> str:
        if self.release is None:
            return "cudaMallocAsync's pool"
        return f"torch {self.release}, {self.text or 'backend:cudaMallocAsync'}"

    def to_dict(self) -> dict[str, str | None]:
        return {"conf": self.text, "torch": str(self.release) if self.release else None}

    def build(self, driver: _core.Driver, machine: Machine) -> _core.Allocator:
        settings = _core.StreamOrderedSettings(
            alignment=machine.driver_figures["alignment"].value,
            step=machine.driver_figures["pool_step"].value,
            release_threshold=_core.UNLIMITED if self.release else 0,
            live_limit=int(self.memory_fraction * machine.total)
            if machine.total
            else _core.UNLIMITED,
        )
        return _core.StreamOrderedPool(driver, settings)

    def limit(self, machine: Machine) -> int | None:
        return machine.share_of_capacity(self.memory_fraction)

    def assumptions(self, machine: Machine, device_trace: DeviceTrace) -> list[str]:
        assumptions = [
            "The model of cudaMallocAsync's pool has not been checked against a GPU. How it places "
            "blocks and remaps pages is a guess."
        ]
        if self.memory_fraction < 1 and machine.total is None:
            assumptions.append(
                "The memory fraction has no effect, as no card or capacity was given."
            )
        if device_trace.requests["stream"][device_trace.requests["op"] == Op.ALLOC].any():
            assumptions.append(
                "Streams share freed memory only after a sync or when memory runs out. "
                "The driver may see sooner that it is safe, and so reserve less."
            )
        if len(device_trace.pools) > 1:
            assumptions.append("Private pools' blocks are put in the one pool.")
        return assumptions
