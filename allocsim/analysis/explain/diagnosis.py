"""The cause of a failure, with the notes that show it."""

from typing import NamedTuple

from allocsim._util.notes import Note, arithmetic, cause, next_step, phrase
from allocsim.analysis.verdict import Cause

SHRINK = next_step("message.shrink")
TOO_FEW_FIGURES = cause("message.too_few_figures")


class Diagnosis(NamedTuple):
    cause: Cause
    why: Note
    sums: tuple[Note, ...] = ()
    next_steps: tuple[Note, ...] = ()
    """Left empty, they are the usual ones for the cause."""


def sum_against(what: str, held: int, requested: int, against: Note, limit: int) -> Note:
    """The note that sets the memory held against a limit. ``what`` is the code of its name."""
    figures = {"held": held, "requested": requested, "sum": held + requested, "limit": limit}
    return arithmetic("message.sum", what=phrase(what), against=against, **figures)
