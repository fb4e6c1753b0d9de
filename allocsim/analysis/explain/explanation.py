"""What an explanation holds. Sizes are in bytes, and one that the input lacks is None."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from allocsim._util.display import Displayed
from allocsim.analysis.explain.parsers.card_state import CardState
from allocsim.analysis.explain.parsers.figures import MemoryFigures
from allocsim.analysis.replay import Result
from allocsim.analysis.replay.inspection import Inspection
from allocsim.analysis.verdict import Cause as Cause


class AccountLine(NamedTuple):
    sign: str
    """``+`` for a part, and ``=`` for the sum of all parts so far."""
    name: str
    size: int
    meaning: str = ""
    is_estimate: bool = False


@dataclass(frozen=True)
class Account:
    """A ledger, as far as the input determines it. Its parts add up exactly."""

    title: str
    lines: tuple[AccountLine, ...]

    def size_of(self, name: str) -> int | None:
        return next((line.size for line in self.lines if line.name == name), None)

    def to_dict(self) -> dict[str, Any]:
        return {"title": self.title, "lines": [line._asdict() for line in self.lines]}


@dataclass(frozen=True)
class Finding:
    figures: MemoryFigures
    cause: Cause | None
    """None where nothing failed."""
    verdict: str
    arithmetic: tuple[str, ...] = ()
    next_steps: tuple[str, ...] = ()
    accounts: tuple[Account, ...] = ()
    assumptions: tuple[str, ...] = ()
    inspection: Inspection | None = None
    """For a trace."""
    times_seen: int = 1

    def to_dict(self) -> dict[str, Any]:
        figures = self.figures
        names = ("requested", "total", "free", "allocated", "reserved", "process", "other_process")
        return {
            "cause": self.cause,
            "framework": figures.framework,
            "device": figures.device,
            "rank": figures.rank,
            **{f"{name}_bytes": getattr(figures, name) for name in (*names, "limit")},
            "is_warning": figures.is_warning,
            "times_seen": self.times_seen,
            "verdict": self.verdict,
            "arithmetic": list(self.arithmetic),
            "next_steps": list(self.next_steps),
            "accounts": [account.to_dict() for account in self.accounts],
            "assumptions": list(self.assumptions),
            "trace": self.inspection and asdict(self.inspection),
        }


@dataclass(frozen=True)
class Explanation(Displayed):
    findings: Sequence[Finding]
    """The one that matters most comes first: the first failure, if there is one."""
    cards: Sequence[CardState] = ()
    """What nvidia-smi or NVML said."""
    replay: Result | None = field(default=None, repr=False, compare=False)
    """Of the trace, if there was one."""

    def to_dict(self) -> dict[str, Any]:
        """What ``allocsim explain --json`` prints."""
        return {
            "fits": self.replay.fits if self.replay else None,
            "findings": [finding.to_dict() for finding in self.findings],
            "cards": [card.to_dict() for card in self.cards],
        }
