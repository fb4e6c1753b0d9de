"""Findings as data.

A note has a code, a severity and its figures, and no wording. ``reports/sentences`` has the
sentence for each code, and ``str(note)`` gives it.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from allocsim._util import display

Kind = Literal["statement", "cause", "arithmetic", "next_step", "assumption", "caution", "phrase"]
Severity = Literal["info", "warning", "error"]


@dataclass(frozen=True)
class Note:
    code: str
    """A topic and a name, such as ``replay.late_start``."""
    kind: Kind
    severity: Severity
    figures: Mapping[str, Any] = field(hash=False)
    """Sizes are in bytes. A figure may be another note."""

    def __str__(self) -> str:
        return display.renderers.sentence(self)

    def to_dict(self) -> dict[str, Any]:
        figures = {name: _as_json(value) for name, value in self.figures.items()}
        return {"code": self.code, "kind": self.kind, "severity": self.severity, "figures": figures}


def _as_json(value: Any) -> Any:
    if isinstance(value, Note):
        return value.to_dict()
    return list(value) if isinstance(value, tuple) else value


def _maker(kind: Kind, severity: Severity) -> Callable[..., Note]:
    return lambda code, /, **figures: Note(code, kind, severity, figures)


statement = _maker("statement", "info")
"""A part of the answer's first lines."""
cause = _maker("cause", "error")
"""A part of the first lines that says why the job fails."""
arithmetic = _maker("arithmetic", "info")
next_step = _maker("next_step", "info")
assumption = _maker("assumption", "info")
"""Something that makes the answer less than exact."""
risk = _maker("assumption", "warning")
"""An assumption under which the real job may need more than the answer says."""
caution = _maker("caution", "warning")
"""A drawback of a setting that is advised."""
omission = _maker("caution", "info")
"""Something that a search left out."""
phrase = _maker("phrase", "info")
"""A label, or a part of another note's sentence."""


def sentences(notes: Iterable[Note], *kinds: Kind) -> tuple[str, ...]:
    """The wording of the notes, or with ``kinds`` only of the notes of those kinds."""
    return tuple(str(note) for note in notes if not kinds or note.kind in kinds)


def as_dicts(notes: Iterable[Note]) -> list[dict[str, Any]]:
    return [note.to_dict() for note in notes]
