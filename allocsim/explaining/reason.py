"""A cause of a failure, with the words and sums that show it."""

from typing import NamedTuple

from allocsim.explaining.result import Cause
from allocsim.sizes import format_size

SHRINK = (
    "Use less at once: a smaller batch or length, gradient checkpointing, lower precision or "
    "sharding. Or use a larger card."
)


class Reason(NamedTuple):
    cause: Cause
    words: str
    arithmetic: tuple[str, ...] = ()
    next_steps: tuple[str, ...] = ()


def cut_short() -> Reason:
    return Reason("unknown", "The message doesn't have the figures to say why.")


def sum_against(what: str, held: int, requested: int, against: str, room: int) -> str:
    terms = f"{format_size(held)} {what} + {format_size(requested)} requested"
    return f"{terms} = {format_size(held + requested)}, against {format_size(room)} {against}."
