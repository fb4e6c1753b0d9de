"""``run --fix``: each set of changes is written into a copy of the script, which then runs."""

import os
from collections.abc import Iterator
from dataclasses import replace
from threading import Event

from allocsim._util.notes import phrase
from allocsim.analysis.replay.assumptions import AMPERE
from allocsim.launch.fix.batch_size import BatchSize
from allocsim.launch.fix.edits import EDITS, Needless
from allocsim.launch.fix.found import Fix, Made, Tried
from allocsim.launch.fix.source import Edit, Insert, Replace
from allocsim.launch.fix.survey import Survey
from allocsim.launch.search.changes import (
    ALTER_NUMBERS,
    KINDS,
    Alternative,
    Change,
    Changes,
    best,
    find_changes,
    promising,
)
from allocsim.launch.search.trials import Outcome, Trials
from allocsim.launch.virtual.run_result import Run
from allocsim.launch.virtual.searches import Quiet, Search

_SURVEY: Changes = (Change("survey"),)
_SURVEY_SECONDS, _LONGEST_SURVEY = 20, 120


def find_fix(search: Search) -> Run:
    fixer: _Fixer | None = None

    def attempt(changes: Changes, cancel: Event) -> Outcome[Quiet]:
        if changes == _SURVEY:
            limits = {"time_limit": _SURVEY_SECONDS, "deadline": _LONGEST_SURVEY}
            alone = replace(search, is_alone=True)
            return alone.attempt(cancel, False, limitless=True, surveys=True, **limits)
        return fixer.attempt(changes, cancel) if fixer else search.attempt(cancel, True)

    def announce(changes: Changes) -> None:
        words = "the job as it is" if fixer is None else fixer.words(changes)
        search.progress("looking at how it trains" if changes == _SURVEY else f"trying {words}")

    trials = Trials(attempt, search.in_parallel)
    trials.on_wait = announce
    with trials:
        first = trials.get((), [_SURVEY])
        as_is = first.answer.run
        if isinstance(as_is, Run) and as_is.fits is False and _is_a_script(as_is):
            fixer = _Fixer(search, as_is, trials.get(_SURVEY).answer)
            find_changes(trials, fixer.capacity, fixer.can_make, fixer.batch)
    if fixer is None:
        return search.answer(trials.done[()], trials.interruption)
    done = {changes: each for changes, each in trials.done.items() if changes != _SURVEY}
    answer = search.answer(done[()], trials.interruption, fix=fixer.fix(done))
    if (chosen := best(done)) and isinstance(fixed := done[chosen].answer.run, Run):
        status = answer.status if trials.interruption else fixed.status
        return replace(answer, status=status, files=fixed.files)
    return answer


def _is_a_script(done: Run) -> bool:
    return not (done.serving or (done.result and done.result.trace.stacks.is_native))


class _Fixer:
    def __init__(self, search: Search, as_is: Run, surveyed: Quiet) -> None:
        assert as_is.result is not None
        options, self._search, self._surveyed = search.options, search, surveyed
        self._survey = Survey(
            # One that failed halfway would take training for an evaluation.
            surveyed.run.sightings
            if isinstance(surveyed.run, Run) and surveyed.run.fits is not None
            else (),
            options.notebook.cells if options.notebook else {},
            has_bfloat16=(options.gpu.compute_capability or 0) >= AMPERE,
        )
        self._size = BatchSize(self._survey, options.command)
        self.capacity = as_is.result.worst.verdict.limit or as_is.result.worst.capacity or 0
        settings = as_is.result.trace.conf, as_is.result.model.setting_against_fragmentation
        self._conf = ",".join(filter(None, settings))

    def batch(self, kind: str) -> int:
        return self._size.size if kind == "smaller" else self._survey.batch

    def _command(self, changes: Changes) -> list[str]:
        return self._size.command(dict(changes).get("smaller", 1))

    def _edits(self, *changes: Change) -> list[Edit]:
        smaller = (self._size.edits(each.parts) for each in changes if each.kind == "smaller")
        made = (EDITS[each.kind](self._survey, each) for each in changes if each.kind in EDITS)
        return [edit for edits in (*made, *smaller) for edit in edits]

    def _has_use(self, kind: str) -> bool:
        try:
            self._edits(Change(kind))
        except Needless:
            return False
        return True

    def can_make(self, kind: str) -> bool:
        if kind == "smaller":
            return self._size.size > 1
        return kind == "setting" or (self._has_use(kind) and bool(self._edits(Change(kind))))

    def attempt(self, changes: Changes, cancel: Event) -> Outcome[Quiet]:
        edits = self._edits(*changes)
        texts = {source.file: source.edited(edits) for source in {each.source for each in edits}}
        conf = self._conf if Change("setting") in changes else self._search.options.conf
        outcome = self._search.attempt(
            cancel, True, edited=texts, conf=conf, command=self._command(changes)
        )
        is_idle = outcome.fits and outcome.answer.does_less_than(self._surveyed)
        return replace(outcome, fits=None) if is_idle else outcome

    def words(self, changes: Changes) -> str:
        return " + ".join(str(self._made(each).label) for each in changes)

    def _made(self, change: Change, is_advice: bool = False) -> Made:
        figures = {
            "setting": self._conf,
            "parts": None if is_advice else change.parts,
            "before": None if is_advice else self._size.size,
            "after": self._size.size // change.parts,
            "has_batch_norm": self._survey.any_model("has_batch_norm"),
            "changes_itself": bool(self._survey.of_kind("changes_itself")),
            "is_8bit": any(e.facts["has_bitsandbytes"] for e in self._survey.of_kind("optimizer")),
        }
        counts_twice = change.kind == "checkpointing" and figures["changes_itself"]
        return Made(
            change.kind,
            phrase(f"fix.{change.kind}", **figures),
            phrase(f"fix.{change.kind}_cost", **figures),
            change.kind in ALTER_NUMBERS or bool(counts_twice),
            () if is_advice else tuple(dict.fromkeys(self._places(change))),
        )

    def _places(self, change: Change) -> Iterator[str]:
        for edit in self._edits(change):
            if not (isinstance(edit, Insert) and edit.is_definition):
                yield edit.source.place_of(edit.start[0] if isinstance(edit, Replace) else edit[1])

    def _tried(self, changes: Changes, outcome: Outcome[Quiet]) -> Tried:
        edits = self._edits(*changes)
        sources = dict.fromkeys(each.source for each in edits)
        return Tried(
            Alternative.of(self.words(changes), outcome),
            tuple(map(self._made, changes)),
            tuple(
                line for each in sources for line in each.patch(edits, os.path.relpath(each.file))
            ),
            self._conf if Change("setting") in changes else None,
            None
            if (new := self._command(changes)) == [*self._search.options.command]
            else tuple(new),
        )

    def fix(self, done: dict[Changes, Outcome[Quiet]]) -> Fix:
        chosen = best(done)
        ran = [changes for changes in done if changes and done[changes].fits is not None]
        ran.sort(key=lambda changes: changes != chosen)
        # What is more intrusive than the changes that fit is of no interest.
        last = list(KINDS).index(chosen[-1].kind) if chosen else len(KINDS)
        made = {"setting", *(each.kind for changes in ran for each in changes)}
        broken = {each.kind for changes in done for each in changes} - made
        advice = [
            kind
            for kind in promising(done[()], self.capacity)
            if kind in list(KINDS)[:last]
            and self._has_use(kind)
            and (kind != "batch" or self._survey.batch > 1)
            if kind != "smaller"
            if kind in broken or not self.can_make(kind)
        ]
        fixed = done[chosen].answer.run if chosen else None
        return Fix(
            tuple(self._tried(each, done[each]) for each in ran),
            fixed.result if isinstance(fixed, Run) else None,
            fixed.summary if isinstance(fixed, Run) else (),
            tuple(self._made(Change(kind), is_advice=True) for kind in advice),
        )
