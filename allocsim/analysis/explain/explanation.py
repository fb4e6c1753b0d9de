"""What an explanation holds. Sizes are in bytes, and one that the input lacks is None."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from allocsim._util.display import Displayed
from allocsim._util.notes import Note, as_dicts, sentences
from allocsim.analysis.account import Account
from allocsim.analysis.explain.parsers.card_state import CardState
from allocsim.analysis.explain.parsers.figures import MemoryFigures
from allocsim.analysis.replay import Result
from allocsim.analysis.replay.inspection import Inspection
from allocsim.analysis.verdict import Cause


@dataclass(frozen=True)
class Finding:
    figures: MemoryFigures
    cause: Cause | None
    """None where nothing failed."""
    notes: tuple[Note, ...]
    """What happened and why, the arithmetic, the next steps and the assumptions."""
    accounts: tuple[Account, ...] = ()
    inspection: Inspection | None = None
    """For a trace."""
    times_seen: int = 1

    @property
    def verdict(self) -> str:
        return " ".join(sentences(self.notes, "statement", "cause"))

    @property
    def arithmetic(self) -> tuple[str, ...]:
        return sentences(self.notes, "arithmetic")

    @property
    def next_steps(self) -> tuple[str, ...]:
        return sentences(self.notes, "next_step")

    @property
    def assumptions(self) -> tuple[str, ...]:
        return sentences(self.notes, "assumption")

    def with_notes(self, *more: Note) -> "Finding":
        return replace(self, notes=(*self.notes, *more))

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
            "notes": as_dicts(self.notes),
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
