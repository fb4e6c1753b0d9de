"""The card that a replay runs on."""

from dataclasses import dataclass, replace

from allocsim import _core
from allocsim.errors import InputError
from allocsim.gpus.catalog import GpuOrName, find_gpu
from allocsim.gpus.profile import Figures, Gpu, driver_family
from allocsim.ledger import Range
from allocsim.sizes import Size, parse_size


@dataclass(frozen=True)
class Machine:
    """A profile, a capacity, both or neither."""

    gpu: Gpu | None = None
    capacity: int | None = None
    """The room for allocations. None means no limit."""
    addresses_reversed: bool = False

    @classmethod
    def choose(cls, gpu: GpuOrName | None, capacity: Size | None) -> "Machine":
        profile = None if gpu is None else find_gpu(gpu)
        if capacity is None:
            return cls(profile, profile.room if profile else None)
        try:
            room = parse_size(capacity)
        except InputError as error:
            raise InputError(f"capacity: {error}") from None
        if room == 0:
            raise InputError("capacity: it must be above 0")
        return cls(profile, room)

    @property
    def total(self) -> int | None:
        """The card's size, of which a memory fraction is taken."""
        return max(self.gpu.total, self.capacity or 0) if self.gpu else self.capacity

    @property
    def driver_figures(self) -> Figures:
        return self.gpu.figures["driver"] if self.gpu else driver_family("modern")

    def with_addresses_reversed(self) -> "Machine":
        return replace(self, addresses_reversed=not self.addresses_reversed)

    def nvidia_smi(self, committed: int) -> Range | None:
        """This process's row in nvidia-smi, if the card is known."""
        return self.gpu.context.plus(committed) if self.gpu else None

    def is_near_limit(self, committed: int) -> bool:
        """Whether it depends on the context, which is an estimate, that so much fits the card."""
        gpu = self.gpu
        if gpu is None or self.capacity != gpu.room:
            return False
        return committed > gpu.least_room

    def rules(self) -> _core.DriverRules:
        values = {name: figure.value for name, figure in self.driver_figures.items()}
        values["placement"] = _core.Placement[values["placement"].upper()]
        falling = (values.pop("addresses") == "falling") != self.addresses_reversed
        return _core.DriverRules(**values, falling_addresses=falling)

    def new_driver(self) -> _core.Driver:
        return _core.Driver(
            self.rules(), self.capacity or _core.UNLIMITED, self.total or _core.UNLIMITED
        )
