"""The search on one GPU of one trace."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from allocsim import _core
from allocsim._util.sizes import format_size
from allocsim.analysis.replay.capacity import (
    find_capacity_at_oom,
    machine_for,
    with_capacity_at_oom,
)
from allocsim.analysis.replay.what_if import WhatIf
from allocsim.analysis.tune.capacity_search import CapacitySearch
from allocsim.analysis.tune.program_changes import ProgramChange, changes_for
from allocsim.analysis.tune.ranking import NEAR, Score, ranked, score
from allocsim.analysis.tune.tuning import Candidate, DeviceTuning
from allocsim.errors import InputError
from allocsim.models.allocators import TorchModel
from allocsim.models.allocators.torch.release import parse_release
from allocsim.models.allocators.torch.reproduction import (
    Reproduction,
    as_run,
    has_hidden_state,
    recorded_model,
)
from allocsim.models.allocators.torch.search_space import EXPANDABLE, TorchSearchSpace
from allocsim.models.gpus import Machine
from allocsim.trace import DeviceTrace, Trace

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]

_LEADERS = 4
_MOST_REFINING_ROUNDS = 3
_WINDOWS_PATH = re.compile(rb"[A-Za-z]:\\|[^/]*\\[^/]*\.py$")


@dataclass(frozen=True)
class TuneOptions:
    """What is asked of every trace."""

    machine: Machine
    conf: str | None
    torch: str | None
    without: frozenset[str]
    device: int | None

    @property
    def capacity(self) -> int | None:
        """If it was given, and is not just the card's room."""
        return None if self.machine.capacity_range else self.machine.capacity

    @property
    def counts_retries(self) -> bool:
        return self.machine.capacity is not None


def ran_on_windows(trace: Trace) -> bool:
    return any(map(_WINDOWS_PATH.match, trace.stacks.strings))


class SettingsSearch:
    def __init__(
        self,
        trace: Trace,
        device_trace: DeviceTrace,
        options: TuneOptions,
        map_: Map,
        tick: Callable[[], None],
    ) -> None:
        self._trace, self._device_trace, self._options = trace, device_trace, options
        self.map, self._tick = map_, tick
        self._present = recorded_model(trace, options.conf, options.torch)
        if device_trace.peak_requested > _core.LARGEST_BLOCK:
            asked = format_size(device_trace.peak_requested)
            raise InputError(
                f"GPU {device_trace.device} is asked for {asked}, which no setting can give"
            )

        self._at_oom = find_capacity_at_oom(trace, device_trace, options.machine)
        has_target = options.counts_retries or self._at_oom
        self.target = self.machine_on(options.machine) if has_target else None

        self._known, self._own_model = None, None
        if device_trace.recording is not None and has_hidden_state(trace, device_trace):
            self._own_model = as_run(recorded_model(trace, options.conf), device_trace)
            self._known = Reproduction.run(
                device_trace, device_trace.recording, self._own_model, options.machine
            )

    def machine_on(self, asked: Machine) -> Machine:
        """With the room that a what-if of ``replay`` would have there."""
        return with_capacity_at_oom(
            self._device_trace, machine_for(self._device_trace, asked), self._at_oom
        )

    def capacity_search(
        self, conf: str, changed: DeviceTrace | None = None, afresh: bool = False
    ) -> CapacitySearch:
        model = as_run(TorchModel.configure(conf, str(self._present.release)), self._device_trace)
        what_if = WhatIf(
            self._device_trace, model, self._options.machine, self._known, model == self._own_model
        )
        if changed:
            keeps_start = changed.start is self._device_trace.start
            what_if = what_if.for_changed(changed, keeps_start)
        if afresh:
            what_if = replace(what_if, same_rules=False)
        return CapacitySearch(what_if, model.conf.memory_fraction, self._tick)

    def _measure(self, confs: Iterable[str]) -> list[Candidate]:
        found = self.map(
            lambda conf: self.capacity_search(conf).measure(conf, None, self.target), list(confs)
        )
        return list(filter(None, found))

    def _score(self, candidate: Candidate) -> Score:
        return score(candidate, self._present.text, self._options.counts_retries)

    def run(self, name: str | None) -> DeviceTuning:
        space, device_trace, now = self._space(), self._device_trace, self._present.text
        sets_fraction = device_trace.card is not None and device_trace.card.memory_fraction < 1
        found = self._measure([now, *space.singles(device_trace.sizes, sets_fraction)])
        if not found or found[0].conf != now:
            raise InputError(
                f"the present settings let GPU {device_trace.device} pass at no capacity"
            )
        found += self._measure(space.combined(each.conf for each in ranked(found, self._score)))
        control = self._control()
        present, *others = self._refined(found, control)
        settings = ranked([present] * space.allows_present + others, self._score)

        # A change goes with the present settings, unless it takes both to fit.
        bases = [now] if settings[0].trial.passed else list(dict.fromkeys([now, settings[0].conf]))
        program = WhatIf(device_trace, self._present, Machine(), self._known, False).program()
        changes = list(changes_for(replace(device_trace, requests=program), self._trace.stacks))
        tried = self.map(lambda pair: self._try(*pair), [(b, c) for b in bases for c in changes])
        return DeviceTuning(
            trace=name,
            device=device_trace.device,
            torch=str(self._present.release),
            floor=device_trace.peak_requested,
            capacity=self.target.capacity if self.target else None,
            limit=as_run(self._present, device_trace).limit(self.target) if self.target else None,
            has_recorded_oom=len(device_trace.ooms) > 0,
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
        added = [_judged(each, control, self._score) for each in added]
        settings = ranked([*tuning.candidates, *added], self._score)
        return replace(tuning, ranking=self._merged(settings, list(tuning.changes)))

    def _is_valid(self, conf: str) -> bool:
        try:
            return bool(TorchModel.configure(conf, str(self._present.release)))
        except InputError:
            return False

    def _merged(self, settings: list[Candidate], changes: list[Candidate]) -> tuple[Candidate, ...]:
        """Changes take their places among the settings, whose own order stays."""
        order, in_turn = ranked([*settings, *changes], self._score), iter(settings)
        return tuple(each if each.change else next(in_turn) for each in order)

    def _space(self) -> TorchSearchSpace:
        options, release = self._options, self._present.release
        oldest = parse_release(self._trace.oldest_torch or str(release))
        without = options.without | ({EXPANDABLE} if ran_on_windows(self._trace) else set())
        return TorchSearchSpace(
            self._present.text, release, release if options.torch else oldest, without
        )

    def _control(self) -> Candidate | None:
        """Other settings can't keep the recorded starting layout, and gain by losing its
        fragmentation. So they have to beat the present ones under the same advantage."""
        if self._known is None or self._device_trace.start.reserved == 0:
            return None
        now = self._present.text
        rough = (capacity_search := self.capacity_search(now, afresh=True)).measure(
            now, None, self.target
        )
        return rough and capacity_search.refine(rough, self.target)

    def _refined(self, found: list[Candidate], control: Candidate | None) -> list[Candidate]:
        """The present settings, which come first, and whichever lead are measured more closely."""

        def refine(rough: Candidate) -> Candidate:
            return self.capacity_search(rough.conf).refine(rough, self.target)

        def judged() -> list[Candidate]:
            return [found[0], *(_judged(each, control, self._score) for each in found[1:])]

        for _ in range(_MOST_REFINING_ROUNDS):
            leaders = {each.conf for each in (found[0], *ranked(judged(), self._score)[:_LEADERS])}
            rough = [each for each in found if each.conf in leaders and each.is_steady is None]
            closer = {each.conf: each for each in self.map(refine, rough)}
            found = [closer.get(each.conf, each) for each in found]
        return judged()

    def _try(self, conf: str, change: ProgramChange) -> Candidate | None:
        return self.capacity_search(conf, change.apply()).measure(conf, change.words, self.target)


def _judged(
    candidate: Candidate, control: Candidate | None, score_of: Callable[[Candidate], Score]
) -> Candidate:
    if control is None:
        return candidate
    ours, theirs = score_of(candidate), score_of(control)
    is_better = (ours.tier, ours.needs * NEAR) < (theirs.tier, theirs.needs)
    return replace(candidate, is_unproven=not is_better)


def _about_control(control: Candidate | None, present: Candidate) -> Iterator[str]:
    if control and control.needs * NEAR < present.needs:
        yield (
            "With its starting blocks laid out afresh, the job would need "
            f"{format_size(control.needs)} under the present settings too, so only settings that "
            "beat that count. A recording from the start would settle it."
        )
