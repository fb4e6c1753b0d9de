"""A cause of a failure, with the words and sums that show it."""

from typing import NamedTuple

from allocsim._util.sizes import format_size
from allocsim.analysis.explain.explanation import Cause

SHRINK = (
    "Use less at once: a smaller batch or length, gradient checkpointing, lower precision or "
    "sharding. Or use a larger card."
)


class Diagnosis(NamedTuple):
    cause: Cause
    words: str
    arithmetic: tuple[str, ...] = ()
    next_steps: tuple[str, ...] = ()


def cut_short() -> Diagnosis:
    return Diagnosis("unknown", "The message doesn't have the figures to say why.")


def sum_against(what: str, held: int, requested: int, against: str, capacity: int) -> str:
    terms = f"{format_size(held)} {what} + {format_size(requested)} requested"
    return f"{terms} = {format_size(held + requested)}, against {format_size(capacity)} {against}."
