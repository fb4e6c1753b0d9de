"""The work on one trace, which may run on another thread, process or machine."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from allocsim._util.notes import Note, assumption
from allocsim.analysis.leak import Leak, cost_per_step
from allocsim.analysis.replay import Result, replay
from allocsim.analysis.replay.summary import conditions_of, limits_of
from allocsim.analysis.tune.cards import about_older_cards, verdict_on
from allocsim.analysis.tune.settings_search import SettingsSearch, TuneOptions
from allocsim.analysis.tune.tuning import Candidate, DeviceTuning
from allocsim.analysis.verdict import failure_of
from allocsim.errors import InputError, within
from allocsim.models.gpus import Machine, known_gpus
from allocsim.trace import DeviceTrace, Trace
from allocsim.trace.growth import find_growth
from allocsim.trace.readers import load


class NotSharedError(Exception):
    """The machine that got the task doesn't have the file."""


class TraceFile(NamedTuple):
    path: str
    stamp: tuple[int, int] | None
    """Its size and time of change, by which another machine knows that it has the same file."""

    @classmethod
    def at(cls, path: str) -> "TraceFile":
        try:
            status = Path(path).stat()
        except OSError:
            return cls(path, None)
        return cls(os.path.abspath(path), (status.st_size, int(status.st_mtime)))  # noqa: PTH100


class Conclusion(NamedTuple):
    """One GPU's answer, once the settings for the whole job are chosen."""

    tuning: DeviceTuning
    cards_now: list[str]
    cards_at_best: list[str]
    confs_on_cards: list[str]
    cautions: tuple[Note, ...]


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class Task:
    """The search on one trace. It loads the file for each phase, to save memory."""

    name: str | None
    source: Trace | TraceFile
    options: TuneOptions
    threads: int
    tick: Callable[[], None] = _nothing
    """Called often. It raises to end the task."""

    def search(self) -> list[DeviceTuning]:
        with self._searches() as (_, searches):
            return [search.run(self.name) for search in searches]

    def extend(self, tunings: Sequence[DeviceTuning], confs: Collection[str]) -> list[DeviceTuning]:
        with self._searches() as (_, searches):
            return [s.extended(tuning, confs) for s, tuning in zip(searches, tunings, strict=True)]

    def conclude(self, tunings: Sequence[DeviceTuning], conf: str) -> list[Conclusion]:
        """Try the known cards, and gather what makes the answer less than exact."""
        with self._searches() as (trace, searches):
            return [
                self._conclude(trace, *pair, conf) for pair in zip(searches, tunings, strict=True)
            ]

    def _conclude(
        self, trace: Trace, search: SettingsSearch, tuning: DeviceTuning, conf: str
    ) -> Conclusion:
        (device_trace,), stacks = trace.select(tuning.device), trace.stacks
        growth = None if device_trace.has_every_step else find_growth(device_trace, stacks)

        def fits(cost: int, has_oom: bool, capacity: int) -> bool:
            leak = Leak.of(growth, cost, device_trace, stacks, capacity) if growth else None
            return failure_of(device_trace, capacity, has_oom, leak) is None

        options, present, best = self.options, tuning.present, tuning.under(conf)
        machines = [search.machine_on(Machine(gpu, gpu.capacity)) for gpu in known_gpus()]
        on_cards = [conf] * len(machines)
        if conf != present.conf:
            on_cards = [best.model.conf_on(machine, best.limit) or conf for machine in machines]
        searches = {each: search.capacity_search(each) for each in {present.conf, *on_cards}}

        def column(candidate: Candidate, confs: Sequence[str]) -> list[str]:
            cost = cost_per_step(growth, candidate.model, options.machine) if growth else 0

            def judge(pair: tuple[Machine, str]) -> str:
                its = searches[pair[1]]
                return verdict_on(pair[0], its, candidate.with_no_limit, partial(fits, cost))

            return list(search.map(judge, zip(machines, confs, strict=True)))

        now = column(present, [present.conf] * len(machines))
        at_best = now if conf == present.conf else column(best, on_cards)
        task = replace(self, source=trace)
        # The verdict is that of ``replay`` with the same options, and the chosen settings.
        asked = options.conf if conf == present.conf else conf
        judged = task._replay(tuning, asked, options.release, options.capacity).worst
        tuning = replace(tuning, conditions=conditions_of(judged), limits=(*limits_of(judged),))
        notes = [assumption("tune.settings_guessed")] * (
            trace.conf_is_guess and options.conf is None
        )
        if trace.oldest_release and not (trace.release or options.release):
            notes.append(assumption("tune.release_guessed"))
        notes += [*task.replay(tuning, conf).worst.notes, *tuning.notes]
        if options.machine.gpu is None:
            notes += about_older_cards(trace, device_trace, at_best)
        return Conclusion(
            replace(tuning, notes=tuple(notes), verdict=judged.verdict),
            now,
            at_best,
            on_cards,
            tuple(search.space.cautions(best.model)),
        )

    def replay(self, tuning: DeviceTuning, conf: str) -> Result:
        """Replays a candidate at the capacity that its figures are for."""
        best = tuning.under(conf)
        capacity = self.options.capacity if tuning.capacity or best.limit else best.needs
        return self._replay(tuning, conf, best.model.release, capacity)

    def _replay(
        self, tuning: DeviceTuning, conf: str | None, release: str | None, capacity: int | None
    ) -> Result:
        return replay(
            self._trace(),
            gpu=self.options.machine.gpu,
            capacity=capacity,
            conf=conf,
            torch=release,
            allocator=self.options.allocator,
            device=tuning.device,
        )

    @contextmanager
    def _searches(self) -> Iterator[tuple[Trace, Iterator[SettingsSearch]]]:
        trace = self._trace()
        threads = ThreadPoolExecutor(self.threads)
        try:
            with within(self.name or "the trace"):
                device_traces = self._device_traces(trace)
                yield (
                    trace,
                    (
                        SettingsSearch(trace, p, self.options, threads.map, self.tick)
                        for p in device_traces
                    ),
                )
        finally:
            threads.shutdown(cancel_futures=True)

    def _trace(self) -> Trace:
        if isinstance(self.source, Trace):
            return self.source
        if TraceFile.at(self.source.path) != self.source:
            raise NotSharedError
        return load(self.source.path, lambda *_: self.tick())

    def _device_traces(self, trace: Trace) -> list[DeviceTrace]:
        device_traces = trace.select(self.options.device)
        active = [device_trace for device_trace in device_traces if device_trace.has_allocations]
        if not active:
            raise InputError("it holds no allocations to replay; 'allocsim record' captures them")
        return active
