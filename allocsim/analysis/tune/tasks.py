"""The work on one trace, which may run on another thread, process or machine."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from allocsim.analysis.replay import Result, replay
from allocsim.analysis.tune.cards import about_older_cards, verdict_on
from allocsim.analysis.tune.settings_search import SettingsSearch, TuneOptions, ran_on_windows
from allocsim.analysis.tune.tuning import DeviceTuning
from allocsim.analysis.verdict import Leak, failure_of
from allocsim.errors import InputError
from allocsim.models.gpus import Machine, known_gpus
from allocsim.trace import DeviceTrace, Op, Trace
from allocsim.trace.growth import find_growth
from allocsim.trace.readers import load
from allocsim.trace.readers.fields import within


class NotSharedError(Exception):
    """The machine that got the task doesn't have the file."""


class TraceFile(NamedTuple):
    path: str
    stamp: tuple[int, int] | None

    @classmethod
    def at(cls, path: str) -> "TraceFile":
        try:
            status = Path(path).stat()
        except OSError:
            return cls(path, None)
        return cls(os.path.abspath(path), (status.st_size, int(status.st_mtime)))  # noqa: PTH100


class Conclusion(NamedTuple):
    tuning: DeviceTuning
    cards_now: list[str]
    cards_at_best: list[str]
    ran_on_windows: bool
    knows_release: bool


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class Task:
    """It holds a trace only while it runs, unless it was given one."""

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
        growth = None if device_trace.is_complete else find_growth(device_trace, stacks)

        def fits(cost: int, has_oom: bool, capacity: int) -> bool:
            leak = Leak.of(growth, cost, device_trace, stacks, capacity) if growth else None
            return failure_of(device_trace, has_oom, leak) is None

        machines = [search.machine_on(Machine(gpu, gpu.capacity)) for gpu in known_gpus()]
        columns = {}
        for each in {c.conf: c for c in (tuning.present, tuning.under(conf))}.values():
            capacity_search = search.capacity_search(each.conf)
            cost = (
                growth.cost_per_step(capacity_search.model, self.options.machine) if growth else 0
            )
            judge = partial(
                verdict_on,
                capacity_search=capacity_search,
                with_no_limit=each.with_no_limit,
                fits=partial(fits, cost),
            )
            columns[each.conf] = list(search.map(judge, machines))
        task = replace(self, source=trace)
        answer = task.replay(tuning, conf)
        asked = self.options.conf if conf == tuning.present.conf else conf
        verdict = task._replay(
            tuning, asked, self.options.torch, self.options.capacity
        ).worst.verdict
        guessed = [_GUESSED_SETTINGS] * (trace.conf_is_guess and self.options.conf is None)
        older = (
            [] if self.options.machine.gpu else about_older_cards(answer.worst.trace, columns[conf])
        )
        assumptions = (*guessed, *answer.worst.assumptions, *tuning.assumptions, *older)
        return Conclusion(
            replace(tuning, assumptions=assumptions, verdict=verdict),
            columns[tuning.present.conf],
            columns[conf],
            ran_on_windows(trace),
            knows_release=bool(trace.torch or self.options.torch),
        )

    def replay(self, tuning: DeviceTuning, conf: str) -> Result:
        """At the capacity that the candidate's figures are for."""
        capacity = self.options.capacity if tuning.capacity else tuning.under(conf).needs
        return self._replay(tuning, conf, tuning.torch, capacity)

    def _replay(
        self, tuning: DeviceTuning, conf: str | None, torch: str | None, capacity: int | None
    ) -> Result:
        gpu, device = self.options.machine.gpu, tuning.device
        return replay(
            self._trace(), gpu=gpu, capacity=capacity, conf=conf, torch=torch, device=device
        )

    @contextmanager
    def _searches(self) -> Iterator[tuple[Trace, Iterator[SettingsSearch]]]:
        trace = self._trace()
        threads = ThreadPoolExecutor(self.threads)
        try:
            with within(self.name or "the trace"):
                parts = self._parts(trace)
                yield (
                    trace,
                    (SettingsSearch(trace, p, self.options, threads.map, self.tick) for p in parts),
                )
        finally:
            threads.shutdown(cancel_futures=True)

    def _trace(self) -> Trace:
        if isinstance(self.source, Trace):
            return self.source
        if TraceFile.at(self.source.path) != self.source:
            raise NotSharedError
        return load(self.source.path, lambda *_: self.tick())

    def _parts(self, trace: Trace) -> list[DeviceTrace]:
        if trace.allocator != "torch":
            raise InputError(
                "it was not served by PyTorch's allocator, whose settings tune searches"
            )
        parts = trace.select(self.options.device)
        active = [
            device_trace
            for device_trace in parts
            if device_trace.count(Op.ALLOC) or device_trace.count(Op.ATTEMPT)
        ]
        if not active:
            raise InputError("it holds no allocations to replay; 'allocsim record' captures them")
        return active


_GUESSED_SETTINGS = (
    "The trace doesn't record its settings. If they weren't those shown, give --conf."
)
