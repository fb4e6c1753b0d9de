"""A ledger as titled lines, for an input that may give only some of them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from allocsim._util.notes import Note
from allocsim.models.allocators import Model
from allocsim.models.ledger import Ledger, rows_of


class AccountLine(NamedTuple):
    sign: str
    """``+`` for a part, and ``=`` for the sum of all parts so far."""
    name: str
    size: int
    label: Note | None = None
    is_estimate: bool = False
    parts: tuple["AccountLine", ...] = ()
    """What it is made of."""

    @property
    def meaning(self) -> str:
        return str(self.label or "")

    def to_dict(self) -> dict[str, Any]:
        figures = {"sign": self.sign, "name": self.name, "size": self.size}
        parts = {"parts": [part.to_dict() for part in self.parts]} if self.parts else {}
        return figures | {"meaning": self.meaning, "is_estimate": self.is_estimate} | parts


@dataclass(frozen=True)
class Account:
    """A total, and the lines that add up to it exactly."""

    heading: Note
    lines: tuple[AccountLine, ...]

    @property
    def title(self) -> str:
        return str(self.heading)

    def size_of(self, name: str) -> int | None:
        return next((line.size for line in self.lines if line.name == name), None)

    def to_dict(self) -> dict[str, Any]:
        return {"title": self.title, "lines": [line.to_dict() for line in self.lines]}


def lines_of(ledger: Ledger, model: Model) -> tuple[AccountLine, ...]:
    return tuple(
        AccountLine(sign, name, getattr(ledger, name), model.meaning_of(name))
        for sign, name in rows_of(ledger)
    )
