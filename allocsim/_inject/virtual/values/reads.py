"""Notes each line that reads an invented value, and stops a loop that can't end."""

from __future__ import annotations

from collections import Counter

import torch

from .. import cuda_stubs
from ..journal import current_line, run_config
from ..stopping import abort_run
from .host_copies import Provenance

# By one line, with no rise in reserved memory. A run to the end may well read a loss this often.
_MOST_READS, _MOST_READS_TO_THE_END = 10_000, 1_000_000
_CHECK_EVERY = 1000

_provenances: dict[str, Provenance] = {}
_reads: Counter[str] = Counter()
_last_rise: dict[str, tuple[int, int]] = {}


def note_read(provenance: Provenance) -> None:
    if provenance == Provenance.TRUE:
        return
    line = current_line()
    _provenances[line] = max(provenance, _provenances.get(line, provenance))
    _reads[line] += 1
    if _reads[line] % _CHECK_EVERY == 0:
        _check_progress(line)


@cuda_stubs.ReadHandler  # type: ignore[untyped-decorator]
def note_unanswered_read() -> None:
    note_read(Provenance.ZERO)


def _check_progress(line: str) -> None:
    reserved = torch.cuda.max_memory_reserved()
    if line not in _last_rise or reserved > _last_rise[line][1]:
        _last_rise[line] = _reads[line] - _CHECK_EVERY, reserved
    most = _MOST_READS_TO_THE_END if run_config().steps == 0 else _MOST_READS
    if _reads[line] - _last_rise[line][0] >= most:
        abort_run(
            f"{line} read an invented value {most:,} times while memory stood still. Nothing is "
            "computed here, so a loop that waits for a result can't end. Give it a limit, or if "
            "it has one, add --steps 0"
        )


def invented_reads() -> dict[str, list[str]]:
    return {
        kind.name.lower(): [line for line, provenance in _provenances.items() if provenance == kind]
        for kind in (Provenance.CHOSEN, Provenance.GUESSED, Provenance.ZERO)
    }
