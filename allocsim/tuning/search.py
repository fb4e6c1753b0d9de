"""The search on one GPU of one trace."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from allocsim import _core
from allocsim.allocators import TorchModel
from allocsim.allocators.torch_release import parse_release
from allocsim.errors import InputError
from allocsim.gpus import Machine
from allocsim.replaying.recorded import (
    Reproduction,
    as_run,
    leaves_unknowns,
    recorded_model,
)
from allocsim.replaying.room import machine_for, room_at_failure, with_recorded_room
from allocsim.replaying.what_if import WhatIf
from allocsim.sizes import format_size
from allocsim.trace import DeviceTrace, Trace
from allocsim.tuning.bench import Bench
from allocsim.tuning.changes import Change, changes_for
from allocsim.tuning.ranking import NEAR, Merit, merit, ranked
from allocsim.tuning.result import Candidate, DeviceTuning
from allocsim.tuning.settings import EXPANDABLE, Space

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]

_LEADERS = 4
_MOST_REFINING_ROUNDS = 3
_WINDOWS_PATH = re.compile(rb"[A-Za-z]:\\|[^/]*\\[^/]*\.py$")


@dataclass(frozen=True)
class Question:
    """What is asked of every trace."""

    machine: Machine
    conf: str | None
    torch: str | None
    without: frozenset[str]
    device: int | None

    @property
    def capacity(self) -> int | None:
        """If it was given, and is not just the card's room."""
        return None if self.machine.rooms else self.machine.capacity

    @property
    def counts_retries(self) -> bool:
        return self.machine.capacity is not None


def ran_on_windows(trace: Trace) -> bool:
    return any(map(_WINDOWS_PATH.match, trace.stacks.strings))


class Search:
    def __init__(
        self,
        trace: Trace,
        part: DeviceTrace,
        question: Question,
        map_: Map,
        tick: Callable[[], None],
    ) -> None:
        self._trace, self._part, self._question = trace, part, question
        self.map, self._tick = map_, tick
        self._present = recorded_model(trace, question.conf, question.torch)
        if part.peak_requested > _core.LARGEST_BLOCK:
            asked = format_size(part.peak_requested)
            raise InputError(f"GPU {part.device} is asked for {asked}, which no setting can give")

        self._room = room_at_failure(trace, part, question.machine)
        has_target = question.counts_retries or self._room
        self.target = self.machine_on(question.machine) if has_target else None

        self._known, self._own_model = None, None
        if part.recording is not None and leaves_unknowns(trace, part):
            self._own_model = as_run(recorded_model(trace, question.conf), part)
            self._known = Reproduction.run(part, part.recording, self._own_model, question.machine)

    def machine_on(self, asked: Machine) -> Machine:
        """With the room that a what-if of ``replay`` would have there."""
        return with_recorded_room(self._part, machine_for(self._part, asked), self._room)

    def bench(self, conf: str, changed: DeviceTrace | None = None, afresh: bool = False) -> Bench:
        model = as_run(TorchModel.configure(conf, str(self._present.release)), self._part)
        what_if = WhatIf(
            self._part, model, self._question.machine, self._known, model == self._own_model
        )
        if changed:
            keeps_start = changed.start is self._part.start
            what_if = what_if.for_changed(changed, keeps_start)
        if afresh:
            what_if = replace(what_if, same_rules=False)
        return Bench(what_if, model.conf.memory_fraction, self._tick)

    def _measure(self, confs: Iterable[str]) -> list[Candidate]:
        found = self.map(
            lambda conf: self.bench(conf).measure(conf, None, self.target), list(confs)
        )
        return list(filter(None, found))

    def _merit(self, candidate: Candidate) -> Merit:
        return merit(candidate, self._present.text, self._question.counts_retries)

    def run(self, name: str | None) -> DeviceTuning:
        space, part, now = self._space(), self._part, self._present.text
        sets_fraction = part.card is not None and part.card.memory_fraction < 1
        found = self._measure([now, *space.singles(part.sizes, sets_fraction)])
        if not found or found[0].conf != now:
            raise InputError(f"the present settings let GPU {part.device} pass at no capacity")
        found += self._measure(space.combined(each.conf for each in ranked(found, self._merit)))
        control = self._control()
        present, *others = self._refined(found, control)
        settings = ranked([present] * space.allows_present + others, self._merit)

        # A change goes with the present settings, unless it takes both to fit.
        bases = [now] if settings[0].trial.passed else list(dict.fromkeys([now, settings[0].conf]))
        program = WhatIf(part, self._present, Machine(), self._known, False).program()
        changes = list(changes_for(replace(part, requests=program), self._trace.stacks))
        tried = self.map(lambda pair: self._try(*pair), [(b, c) for b in bases for c in changes])
        return DeviceTuning(
            trace=name,
            device=part.device,
            torch=str(self._present.release),
            floor=part.peak_requested,
            capacity=self.target.capacity if self.target else None,
            limit=as_run(self._present, part).limit(self.target) if self.target else None,
            has_recorded_oom=len(part.ooms) > 0,
            present=present,
            ranking=self._merged(settings, list(filter(None, tried))),
            assumptions=tuple(_about_control(control, present)),
        )

    def extended(self, tuning: DeviceTuning, confs: Collection[str]) -> DeviceTuning:
        """With more settings, which other GPUs or ranks found good."""
        known = {each.conf for each in (*tuning.candidates, tuning.present)}
        wanted = [conf for conf in confs if conf not in known and self._is_valid(conf)]
        added = self._measure(wanted)
        control = self._control() if added else None
        added = [_judged(each, control, self._merit) for each in added]
        settings = ranked([*tuning.candidates, *added], self._merit)
        return replace(tuning, ranking=self._merged(settings, list(tuning.changes)))

    def _is_valid(self, conf: str) -> bool:
        try:
            return bool(TorchModel.configure(conf, str(self._present.release)))
        except InputError:
            return False

    def _merged(self, settings: list[Candidate], changes: list[Candidate]) -> tuple[Candidate, ...]:
        """Changes take their places among the settings, whose own order stays."""
        order, in_turn = ranked([*settings, *changes], self._merit), iter(settings)
        return tuple(each if each.change else next(in_turn) for each in order)

    def _space(self) -> Space:
        question, release = self._question, self._present.release
        oldest = parse_release(self._trace.oldest_torch or str(release))
        without = question.without | ({EXPANDABLE} if ran_on_windows(self._trace) else set())
        return Space(self._present.text, release, release if question.torch else oldest, without)

    def _control(self) -> Candidate | None:
        """Other settings can't keep the recorded starting layout, and gain by losing its
        fragmentation. So they have to beat the present ones under the same advantage."""
        if self._known is None or self._part.start.reserved == 0:
            return None
        now = self._present.text
        rough = (bench := self.bench(now, afresh=True)).measure(now, None, self.target)
        return rough and bench.refine(rough, self.target)

    def _refined(self, found: list[Candidate], control: Candidate | None) -> list[Candidate]:
        """The present settings, which come first, and whichever lead are measured more closely."""

        def refine(rough: Candidate) -> Candidate:
            return self.bench(rough.conf).refine(rough, self.target)

        def judged() -> list[Candidate]:
            return [found[0], *(_judged(each, control, self._merit) for each in found[1:])]

        for _ in range(_MOST_REFINING_ROUNDS):
            leaders = {each.conf for each in (found[0], *ranked(judged(), self._merit)[:_LEADERS])}
            rough = [each for each in found if each.conf in leaders and each.is_steady is None]
            closer = {each.conf: each for each in self.map(refine, rough)}
            found = [closer.get(each.conf, each) for each in found]
        return judged()

    def _try(self, conf: str, change: Change) -> Candidate | None:
        return self.bench(conf, change.apply()).measure(conf, change.words, self.target)


def _judged(
    candidate: Candidate, control: Candidate | None, merit_of: Callable[[Candidate], Merit]
) -> Candidate:
    if control is None:
        return candidate
    ours, theirs = merit_of(candidate), merit_of(control)
    is_better = (ours.league, ours.needs * NEAR) < (theirs.league, theirs.needs)
    return replace(candidate, is_unproven=not is_better)


def _about_control(control: Candidate | None, present: Candidate) -> Iterator[str]:
    if control and control.needs * NEAR < present.needs:
        yield (
            "With its starting blocks laid out afresh, the job would need "
            f"{format_size(control.needs)} under the present settings too, so only settings that "
            "beat that count. A recording from the start would settle it."
        )
