"""Notes each line that reads an invented value, and stops a loop that can't end."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import traceback
import zlib
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ....run_record import Journal, MirroredRead
from .. import cuda_stubs
from ..backward import TORCH_FILES
from ..journal import (
    OWN_FILES,
    current_line,
    ended_processes,
    had_refusals_before_results,
    has_refusals,
    note_change,
    note_made_up_results,
    record,
    run_config,
    write_journal,
)
from ..source.chance import effect_of_chance
from ..source.dependence import (
    Effect,
    effect_of_a_call,
    effect_of_a_plateau,
    effect_of_fewer,
    effect_of_files,
    effect_of_gathering,
    effect_of_read,
    effect_of_starting,
    is_in_a_while_loop,
)
from ..source.refusals import effect_of_refusals
from ..source.syntax import Place
from ..source.timing import effect_of_the_clock
from ..source.tracer import note_first_doubt
from ..source.unreached import Untaken, as_text, read_at
from ..stopping import abort_run
from ..usage import usage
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


@dataclass
class _Reads:
    """Those of one line."""

    places: list[Place]
    """The lines outside torch that got the value, if a model or the user's code did."""
    is_followed: bool
    is_helpers: bool
    """A library read it outside any model. Its branches are taken to be for logging."""
    provenance: Provenance
    callers: Sequence[Place] = ()
    """The user's line that called the library, if it may get the value."""
    is_a_count: bool = False
    is_whole_number: bool = False
    count: int = 0
    last_rise: tuple[int, int] = (0, -1)
    is_of_objects: bool = False
    checksum: int = 0
    """Of the mirrored values that it read."""

    def add_to_checksum(self, outcome: Hashable) -> None:
        self.checksum = zlib.crc32(repr(outcome).encode(), self.checksum)

    def effects(self, is_highest: bool = False) -> list[Effect]:
        places = self.places if self.is_followed else []
        if self.is_of_objects:
            return [effect_of_gathering(*place) for place in places]
        if is_highest:
            return [effect_of_fewer(*place) for place in places]
        if self.is_a_count:
            return [Effect(self.places, [], [])]
        if self.is_helpers:
            whole = places if self.is_whole_number else []
            found = [Effect(effect_of_read(*place, True).sizes, [], []) for place in whole]
            return found + [effect_of_a_call(*at, self.is_whole_number) for at in self.callers]
        return [effect_of_read(*place, self.is_whole_number) for place in places]


class _Thread(threading.local):
    outcomes: list[Hashable] | None = None


_thread = _Thread()
_reads: dict[tuple[str, bool], _Reads] = {}
"""By line, and whether they are counts that were taken at their highest."""
_mirrored: dict[tuple[str, bool], _Reads] = {}
"""By line, and whether they are of gathered objects."""
_has_own_share = threading.Event()
_rounds: Counter[str] = Counter()


@contextmanager
def collected_in(outcomes: list[Hashable]) -> Iterator[None]:
    """Adds what each read on this thread gives, be it true or made up."""
    _thread.outcomes = outcomes
    try:
        yield
    finally:
        _thread.outcomes = None


def note_read(
    provenance: Provenance,
    outcome: Hashable = None,
    is_a_count: bool = False,
    is_whole_number: bool = False,
) -> None:
    """``is_a_count`` says that an operator sizes its own output by it."""
    if _thread.outcomes is not None:
        _thread.outcomes.append(outcome)
    if provenance == Provenance.TRUE:
        return
    note_first_doubt()
    line, table = current_line(), _mirrored if provenance == Provenance.MIRRORED else _reads
    key = line, is_a_count and provenance == Provenance.GUESSED
    reads = table.get(key) or table.setdefault(key, _Reads(*_reader(key[1]), provenance))
    reads.provenance = max(provenance, reads.provenance)
    reads.is_a_count |= is_a_count
    reads.is_whole_number |= is_whole_number and not (reads.is_helpers and type(outcome) is bool)
    if table is _mirrored:
        reads.add_to_checksum(outcome)
        return
    note_made_up_results()
    _ended_before_the_first_read()
    read_at.update(reads.places)
    if reads.is_helpers and not reads.callers and type(outcome) is not bool:
        reads.callers = _users_places()[:1]
    reads.count += 1
    if reads.places and reads.count % _CHECK_EVERY == 0:
        _check_progress(line, reads)


def _users_places() -> list[Place]:
    """Those on the stack, the innermost first."""
    frames = traceback.walk_stack(sys._getframe())
    return [(f.f_code.co_filename, line) for f, line in frames if is_users(f.f_code.co_filename)]


def note_gathered_object(checksum: int) -> None:
    """The user's line gets a copy of this rank's object for each of the others'."""
    note_first_doubt()
    places = _users_places()
    new = _Reads(places[:1], True, False, Provenance.MIRRORED, is_of_objects=True)
    _mirrored.setdefault((str(places[:1]), True), new).add_to_checksum(checksum)


def note_own_share() -> None:
    """A collective gave this rank its own part, so equal reads no longer show equal data."""
    _has_own_share.set()


def note_made_up_weights() -> None:
    """A layer on the host has read them. Each of the user's frames may get its result."""
    note_made_up_results()
    note_first_doubt()
    places = _users_places()
    if as_text(places[:1]):
        note_change("change.host_weights", line=as_text(places[:1])[0])
    _reads.setdefault((current_line(), False), _Reads(places, True, False, Provenance.GUESSED))


def ends_rejection_sampling() -> bool:
    """``trunc_normal_`` draws until no number is out of bounds. Here that takes two rounds."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    for frame in itertools.takewhile(
        lambda f: f.f_code.co_filename.startswith((OWN_FILES, TORCH_FILES)), frames
    ):
        if frame.f_code.co_name == "_no_grad_trunc_normal_":
            _rounds[frame.f_code.co_name] += 1
            return _rounds[frame.f_code.co_name] % 2 == 0
    return False


@cuda_stubs.ReadHandler  # type: ignore[untyped-decorator]
def note_unanswered_read() -> None:
    note_read(Provenance.ZERO, is_a_count=True)


def _reader(is_highest: bool) -> tuple[list[Place], bool, bool]:
    """There is no place for a compiler or an optimizer, whose reads change no size.

    What becomes of the value is followed in the user's code, and in the file of a model.
    """
    place = None
    for frame, line in traceback.walk_stack(sys._getframe()):
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        if place is None and name != "get_scale" and any(p in file for p in _SIZELESS_READERS):
            break
        if place is None and not file.startswith((OWN_FILES, TORCH_FILES)):
            place = file, line
        if is_highest and is_users(file):  # The user gets what a library's function kept.
            return [(file, line)], True, False
        if is_highest:
            continue
        if place and (name in ("forward", "generate") or is_users(place[0])):
            return [place], is_users(place[0]) or (name == "forward" and file == place[0]), False
    else:
        if place and not is_highest:
            return [place], True, True
    return [], False, False


def _check_progress(line: str, reads: _Reads) -> None:
    progress = usage().peak_reserved + record.steps
    if progress > reads.last_rise[1]:
        reads.last_rise = reads.count - _CHECK_EVERY, progress
    most = _MOST_READS_TO_THE_END if run_config().steps == 0 else _MOST_READS
    # By default any other loop of the user's is stopped with a verdict.
    is_bounded = not reads.is_helpers and not is_in_a_while_loop(*reads.places[0])
    if (run_config().steps is not None or not is_bounded) and (
        reads.count - reads.last_rise[0] >= most
    ):
        abort_run(
            f"{line} read an invented value {most:,} times while memory stood still. Nothing is "
            "computed here, so a loop that waits for a result can't end. Give it a limit, or if "
            "it has one, add --steps 0"
        )


calling_threads: set[str] = set()
"""The names of those that have called a model."""


def record_invented_reads() -> list[Untaken]:
    """Notes what they, the clock, chance or a refusal may have decided. Gives untaken branches."""
    lines: dict[str, list[str]] = {"chosen": [], "guessed": [], "highest": [], "zero": []}
    effects = []
    for (line, is_highest), reads in list(_reads.items()):
        own = reads.effects(is_highest)
        is_chosen = reads.provenance == Provenance.CHOSEN and not reads.is_helpers
        is_notable = reads.is_a_count or is_chosen
        if reads.places and (is_notable or any(each.places for each in own)):
            lines["highest" if is_highest else reads.provenance.name.lower()].append(line)
        effects += own
    if _reads:
        effects.append(effect_of_a_plateau())
    has_started = ended_processes() - _ended_before_the_first_read()
    if has_started and any(each.places for each in _reads.values()):
        effects.append(effect_of_starting())
    effects.append(effect_of_files(_exchange_paths(effects)))
    others = {"clock": effect_of_the_clock(len(calling_threads) > 1), "chance": effect_of_chance()}
    if has_refusals():
        others["refusal"] = effect_of_refusals(had_refusals_before_results())
    effects += others.values()
    places = {cause: as_text(each.places) for cause, each in others.items()}
    record.other_causes = {cause: tuple(found) for cause, found in places.items() if found}
    branches = [branch for effect in effects for branch in effect.branches]
    tests = ((each.source.file, each.test.lineno) for each in branches)
    record.invented = {kind: tuple(found) for kind, found in lines.items()}
    record.invented_choices = tuple(as_text([*tests, *(p for e in effects for p in e.sizes)]))
    exits = as_text(place for effect in effects for place in effect.exits)
    record.invented_exits = tuple(dict.fromkeys((*record.invented_exits, *exits)))
    return [each for each in branches if is_users(each.source.file)]


def _exchange_paths(effects: list[Effect]) -> set[str]:
    """Lists the files with this process's made-up values. Gives those of the job's others."""
    folder, own = Path(run_config().messages), f"{run_config().rank}.{os.getpid()}.made-up"
    (folder / own).write_text("\0".join({path for each in effects for path in each.paths}), "utf-8")
    others = (each.read_text("utf-8") for each in folder.glob("*.made-up") if each.name != own)
    return {path for text in others for path in text.split("\0") if path}


_ended_before_the_first_read = cache(ended_processes)


def report_mirrored_reads() -> None:
    """Only the launcher can tell whether the other ranks read the same."""
    found, salt = [], run_config().rank * _has_own_share.is_set()
    for (line, _), reads in list(_mirrored.items()):
        decided = as_text(place for effect in reads.effects() for place in effect.places)
        found.append(MirroredRead(line, reads.checksum + salt, tuple(decided)))
    write_journal(Journal(mirrored=found))
