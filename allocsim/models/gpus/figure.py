from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from allocsim.models.ledger import Range


@dataclass(frozen=True)
class Figure:
    """One fact about a card, and how it is known."""

    value: Any
    provenance: str
    """``measured`` on the card by allocsim, from a ``public`` source, or ``inferred``."""
    source: str = ""
    low: int | None = None
    high: int | None = None
    """The bounds of a cost in the context, where it can vary."""

    @property
    def range(self) -> Range:
        low, high = (self.value if bound is None else bound for bound in (self.low, self.high))
        return Range(low, self.value, high)

    def to_dict(self) -> dict[str, Any]:
        bounds = {"low": self.low, "high": self.high}
        known = {name: size for name, size in bounds.items() if size is not None}
        return {"value": self.value, **known, "standing": self.provenance, "source": self.source}


Figures = Mapping[str, Figure]
