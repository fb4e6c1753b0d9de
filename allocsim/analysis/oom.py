"""A request that failed, in a replay or in the recording."""

from dataclasses import dataclass
from typing import NamedTuple

from allocsim.models.ledger import Ledger


@dataclass(frozen=True)
class Oom:
    event: int
    """Its position among the file's events; -1 if the starting state itself doesn't fit."""
    requested: int
    ledger: Ledger
    """The state once the allocator had given back all that it could."""
    limit: int | None
    """The most that the allocator could have reserved."""
    needed: int
    """What even a perfect allocator must hold: in a what-if, the tensors at their highest in the
    whole trace; in a recording, the live tensors and this request."""

    @property
    def is_too_big(self) -> bool:
        """Whether no allocator could have done within that limit."""
        return self.limit is not None and self.needed > self.limit


class CapacityAtOom(NamedTuple):
    """What a recorded OOM shows of the card's capacity."""

    size: int
    """How much the allocator could have reserved."""
    unused: int
    """What the device had free, if that was enough and something else must have set the limit."""
