"""A request that failed in a replay."""

from dataclasses import dataclass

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
        """Whether no allocator could have done with that room."""
        return self.limit is not None and self.needed > self.limit
