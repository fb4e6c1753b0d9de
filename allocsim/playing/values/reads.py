"""Noting each line that reads an invented value, and stopping a loop that can't end."""

from __future__ import annotations

from collections import Counter

import torch

from .. import native
from ..ending import give_up
from ..journal import current_line, orders
from .contents import Standing

# By one line, with no rise in reserved memory. A run to the end may well read a loss this often.
_MOST_READS, _MOST_READS_TO_THE_END = 10_000, 1_000_000
_CHECK_EVERY = 1000

_standings: dict[str, Standing] = {}
_reads: Counter[str] = Counter()
_last_rise: dict[str, tuple[int, int]] = {}


def note_read(standing: Standing) -> None:
    if standing == Standing.TRUE:
        return
    line = current_line()
    _standings[line] = max(standing, _standings.get(line, standing))
    _reads[line] += 1
    if _reads[line] % _CHECK_EVERY == 0:
        _check_progress(line)


@native.ReadHandler  # type: ignore[untyped-decorator]
def note_unanswered_read() -> None:
    note_read(Standing.ZERO)


def _check_progress(line: str) -> None:
    reserved = torch.cuda.max_memory_reserved()
    if line not in _last_rise or reserved > _last_rise[line][1]:
        _last_rise[line] = _reads[line] - _CHECK_EVERY, reserved
    most = _MOST_READS_TO_THE_END if orders().steps == 0 else _MOST_READS
    if _reads[line] - _last_rise[line][0] >= most:
        give_up(
            f"{line} read an invented value {most:,} times while memory stood still. Nothing is "
            "computed here, so a loop that waits for a result can't end. Give it a limit, or if "
            "it has one, add --steps 0"
        )


def invented_reads() -> dict[str, list[str]]:
    return {
        kind.name.lower(): [line for line, standing in _standings.items() if standing == kind]
        for kind in (Standing.CHOSEN, Standing.GUESSED, Standing.ZERO)
    }
