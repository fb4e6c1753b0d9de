"""What nvidia-smi says of a card, in any of its forms."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    used: int | None
    """None on Windows."""
    is_graphics: bool = False
    instance: int | None = None
    """Its MIG slice."""


@dataclass(frozen=True)
class Slice:
    instance: int
    total: int | None
    used: int | None


@dataclass
class CardState:
    index: int
    name: str = ""
    total: int | None = None
    used: int | None = None
    driver_reserve: int | None = None
    free: int | None = None
    processes: list[Process] = field(default_factory=list)
    slices: list[Slice] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        sizes = ("total", "used", "driver_reserve", "free")
        return {
            "device": self.index,
            "name": self.name,
            **{f"{name}_bytes": getattr(self, name) for name in sizes},
            "processes": [
                {"pid": p.pid, "name": p.name, "used_bytes": p.used, "mig_instance": p.instance}
                for p in self.processes
            ],
            "mig": [
                {"instance": s.instance, "total_bytes": s.total, "used_bytes": s.used}
                for s in self.slices
            ],
        }
