"""Notes each line that reads an invented value, and stops a loop that can't end."""

from __future__ import annotations

import itertools
import sys
import traceback
from collections import Counter

from .. import cuda_stubs, usage
from ..backward import TORCH_FILES
from ..journal import OWN_FILES, current_line, note_made_up_results, run_config
from ..skipping.steps import step_counter
from ..source.dependence import effect_of_read, is_in_a_while_loop
from ..source.unreached import Place
from ..stopping import abort_run
from ..users_code import is_users
from .host_copies import Provenance

# By one line, with no step and no rise in memory. A run to the end may read a loss this often.
_MOST_READS, _MOST_READS_TO_THE_END = 10_000, 1_000_000
_CHECK_EVERY = 1000

_SIZELESS_READERS = (
    *(
        "/_inductor/",
        "/_dynamo/",
        "/triton/",
        "/torch/amp/",
        "/torch/optim/",
        "/torch/distributed/",
    ),
    *("/clip_grad.py", "/nn/init.py", "/torch/serialization.py", "/torch/_tensor_str.py"),
)

_provenances: dict[str, Provenance] = {}
_places: dict[str, Place | None] = {}
"""For each line, the line outside torch that got the value, if a model or the user's code did."""
_counts: set[str] = set()
_reads: Counter[str] = Counter()
_last_rise: dict[str, tuple[int, int]] = {}


def note_read(provenance: Provenance, is_a_size: bool = False) -> None:
    if provenance == Provenance.TRUE:
        return
    note_made_up_results()
    line = current_line()
    _provenances[line] = max(provenance, _provenances.get(line, provenance))
    if line not in _places:
        _places[line] = _reader()
    if is_a_size:
        _counts.add(line)
    _reads[line] += 1
    if _reads[line] % _CHECK_EVERY == 0:
        _check_progress(line)


def ends_rejection_sampling() -> bool:
    """``trunc_normal_`` draws until no number is out of bounds. Here that takes two rounds."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    for frame in itertools.takewhile(
        lambda f: f.f_code.co_filename.startswith((OWN_FILES, TORCH_FILES)), frames
    ):
        if frame.f_code.co_name == "_no_grad_trunc_normal_":
            _reads[frame.f_code.co_name] += 1
            return _reads[frame.f_code.co_name] % 2 == 0
    return False


@cuda_stubs.ReadHandler  # type: ignore[untyped-decorator]
def note_unanswered_read() -> None:
    note_read(Provenance.ZERO, is_a_size=True)


def _reader() -> Place | None:
    """None for a trainer, a logger or a compiler, whose reads change no size."""
    place = None
    for frame, line in traceback.walk_stack(sys._getframe()):
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        if place is None and any(part in file for part in _SIZELESS_READERS):
            return None
        if place is None and not file.startswith((OWN_FILES, TORCH_FILES)):
            place = file, line
        if place and (name in ("forward", "generate") or (is_users(file) and file == place[0])):
            return place
    return None


def _check_progress(line: str) -> None:
    progress = usage.peak_reserved() + step_counter().taken
    if line not in _last_rise or progress > _last_rise[line][1]:
        _last_rise[line] = _reads[line] - _CHECK_EVERY, progress
    most = _MOST_READS_TO_THE_END if run_config().steps == 0 else _MOST_READS
    place = _places[line]
    # By default any other loop of the user's is stopped with a verdict.
    may_wait = run_config().steps is not None or place is None or is_in_a_while_loop(*place)
    if may_wait and _reads[line] - _last_rise[line][0] >= most:
        abort_run(
            f"{line} read an invented value {most:,} times while memory stood still. Nothing is "
            "computed here, so a loop that waits for a result can't end. Give it a limit, or if "
            "it has one, add --steps 0"
        )


def invented_reads() -> tuple[dict[str, list[str]], list[Place], list[Place]]:
    """By kind, the lines whose read can change the answer. Then what ``Effect`` says of them."""
    lines: dict[str, list[str]] = {"chosen": [], "guessed": [], "zero": []}
    untaken: list[Place] = []
    exits: list[Place] = []
    for line, place in list(_places.items()):
        if place is not None:
            effect = effect_of_read(*place)
            untaken += effect.untaken
            exits += effect.exits
            if any(effect) or line in _counts or _provenances[line] == Provenance.CHOSEN:
                lines[_provenances[line].name.lower()].append(line)
    return lines, untaken, exits
