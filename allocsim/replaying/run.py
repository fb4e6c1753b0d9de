"""Deciding whether a replay reproduces or supposes, and putting its answer together."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from allocsim import _core
from allocsim.allocators import Model, TorchModel, choose_model
from allocsim.errors import InputError
from allocsim.gpus import GpuOrName, Machine
from allocsim.ledger import Ledger, Peak, Timeline
from allocsim.readers import TraceOrPath, as_trace
from allocsim.replaying import assumptions
from allocsim.replaying.growth import find_growth
from allocsim.replaying.logged import Logged
from allocsim.replaying.oom import Oom
from allocsim.replaying.recorded import (
    Reproduction,
    as_run,
    leaves_unknowns,
    recorded_model,
)
from allocsim.replaying.result import DeviceResult, Result
from allocsim.replaying.room import (
    RecordedRoom,
    is_larger_card,
    machine_for,
    room_at_failure,
    with_recorded_room,
)
from allocsim.replaying.verdict import Facts, Leak, Verdict, judge
from allocsim.replaying.what_if import Run, WhatIf
from allocsim.sizes import Size
from allocsim.trace import DeviceTrace, OnFailure, Totals, Trace, layout, new_rows


def replay(
    trace: TraceOrPath,
    *,
    gpu: GpuOrName | None = None,
    capacity: Size | None = None,
    conf: str | None = None,
    torch: str | None = None,
    allocator: str | None = None,
    device: int | None = None,
) -> Result:
    """Replay a trace, and account for every byte up to nvidia-smi.

    With no override this reproduces the recording, with its retries and OOMs, and ``gpu`` alone
    keeps that while the recording fits the card and was not held back by a smaller one.
    Anything else is a what-if: it is computed from the program's requests alone, and stops at the
    first OOM that the program doesn't catch.

    Args:
        trace: What ``load`` returned, or a path to load.
        gpu: A card's name, a profile or a profile's path.
        capacity: The room for allocations, with no context charged against it. Left out, it comes
            from ``gpu``, the recording's OOM or the card that the trace names, in that order.
            Without any of them there is no limit.
        conf: The text of ``PYTORCH_CUDA_ALLOC_CONF``. Left out, the recording's own settings;
            ``""`` means PyTorch's defaults.
        torch: The release whose rules apply. Left out, it is inferred from the recording.
        allocator: ``"torch"``, ``"cupy"``, ``"async"``, or ``"none"`` for plain ``cudaMalloc``
            calls. Left out, the one that served the trace, or else PyTorch's.
        device: One GPU's number. Left out, each GPU gets its own answer.
    """
    machine = Machine.choose(gpu, capacity)
    trace = as_trace(trace)
    name = (allocator or trace.allocator).lower()
    model = _choose(trace, name, conf, torch)
    overridden = name != trace.allocator or any(o is not None for o in (capacity, conf, torch))
    guesses_conf = isinstance(model, TorchModel) and conf is None
    notes = tuple(assumptions.about_settings(trace)) if guesses_conf else ()

    answers = []
    for part in trace.select(device):
        room = room_at_failure(trace, part, machine)
        job = _Job(trace, part, as_run(model, part), machine_for(part, machine), room, notes)
        answers.append((None if overridden else job.reproduce()) or job.suppose())
    answers.sort(key=lambda answer: (answer.oom is None, answer.verdict.fits))
    return Result(tuple(answers), model, trace)


def _choose(trace: Trace, name: str, conf: str | None, torch: str | None) -> Model:
    """What is left out comes from the trace, where the allocator is the trace's own."""
    if name != trace.allocator:
        return choose_model(name, conf, torch)
    if name == TorchModel.name and conf is None:
        return recorded_model(trace, conf, torch)
    return choose_model(name, trace.conf if conf is None else conf, torch or trace.torch)


@dataclass(frozen=True)
class _Job:
    """One GPU's replay."""

    trace: Trace
    part: DeviceTrace
    model: Model
    machine: Machine
    recorded_room: RecordedRoom | None
    notes: tuple[str, ...]

    def reproduce(self) -> DeviceResult | None:
        """Gives None where there is no recording to reproduce, or the card would change it."""
        if self.part.totals is not None:
            return self._from_totals(self.part.totals)
        recording = self.part.recording
        if recording is None or not isinstance(self.model, TorchModel):
            return None
        done = Reproduction.run(self.part, recording, self.model, self.machine)
        was_cramped = done.outcome.failures or done.outcome.counters["num_alloc_retries"]
        if self._would_differ(done.outcome.peaks.committed, bool(was_cramped)):
            return None
        room = self.recorded_room
        at_failure = replace(self.machine, capacity=room.size) if room and not room.unused else None
        doubts = (
            *assumptions.about_recording(self.part, done),
            *assumptions.about_unchecked_steps(done.comparison),
            *assumptions.about_differences(done.comparison),
            *assumptions.about_hidden_pools(self.trace, self.part, done.comparison),
            *assumptions.about_recorded_room(room),
        )
        return self._answer(
            Run(done.outcome, self.part, self.part.requests),
            lambda until: Run(done.in_detail(until), self.part, self.part.requests),
            self.model.limit(at_failure) if at_failure else None,
            doubts,
            what_if=False,
        )

    def _would_differ(self, committed: int, was_cramped: bool) -> bool:
        """Whether the recording overruns the card, or was held back by a smaller one."""
        card, machine, room = self.part.card, self.machine, self.recorded_room
        overruns = machine.capacity is not None and committed > machine.capacity
        if card and machine.is_recorded:
            # The recording shows that it had room, unless a virtual GPU's limit was lifted.
            return overruns and self.part.played is not None and card.room is None
        had = room.size + room.unused if room else committed
        return overruns or (was_cramped and is_larger_card(self.part, machine, had))

    def _from_totals(self, totals: Totals) -> DeviceResult | None:
        logged = Logged.on(self.machine, self.part, totals)
        if self._would_differ(logged.peak.committed, bool(len(self.part.ooms) or totals.retries)):
            return None
        return DeviceResult(
            device=self.part.device,
            what_if=False,
            model=self.model,
            machine=self.machine,
            peak=logged.peak,
            ledger=logged.ledger,
            retries=totals.retries,
            verdict=self._judge(
                False, logged.peak.committed, logged.ooms, not self.part.ends_at_oom
            ),
            assumptions=(
                *assumptions.about_recording(self.part, None),
                *assumptions.about_totals(totals, self.machine),
                *assumptions.about_card(self.part, self.machine),
            ),
            memory_stats=logged.memory_stats,
            trace=self.part,
            make_timeline=logged.timeline,
            make_layout=lambda _: new_rows("piece"),
        )

    def suppose(self) -> DeviceResult:
        part, recording = self.part, self.part.recording
        doubts: list[str] = []
        job = replace(self, machine=with_recorded_room(part, self.machine, self.recorded_room))
        if job.machine.is_measured:
            doubts += assumptions.about_recorded_room(self.recorded_room, is_capacity=True)
        elif self.machine.capacity is None:
            doubts += assumptions.about_no_limit(self.trace, part)
        else:
            doubts += assumptions.about_unnamed_card(part, self.machine, self.recorded_room)

        known, same_rules = None, False
        if recording is not None and leaves_unknowns(self.trace, part):
            own_model = as_run(self._own_model(), part)
            known = Reproduction.run(part, recording, own_model, self.machine)
            same_rules = own_model == self.model
            doubts += assumptions.about_poor_match(known.comparison)
            doubts += assumptions.about_hidden_pools(self.trace, part, known.comparison)
        what_if = WhatIf(part, self.model, job.machine, known, same_rules)
        run = what_if.run()

        doubts += assumptions.about_recording(part, known)
        doubts += assumptions.about_requests(part, start_was_rebuilt=run.prelude > 0)
        doubts += self.model.doubts(job.machine, part)
        doubts += assumptions.about_context(what_if, run)
        if run.outcome.address_ties:
            other = replace(what_if, machine=job.machine.with_addresses_reversed()).run()
            doubts.append(assumptions.about_ties(self.model.ties, run, other))
        limit = self.model.limit(job.machine)
        answer = job._answer(run, partial(what_if.run, True), limit, doubts, what_if=True)
        return replace(answer, supposed=what_if)

    def _own_model(self) -> TorchModel:
        """Settings that can't be read, such as a newer release's, needn't stop a what-if."""
        try:
            return recorded_model(self.trace)
        except InputError:
            return (
                self.model if isinstance(self.model, TorchModel) else recorded_model(self.trace, "")
            )

    def _answer(
        self,
        run: Run,
        rerun: Callable[[int | None], Run],
        room: int | None,
        doubts: Iterable[str],
        *,
        what_if: bool,
    ) -> DeviceResult:
        outcome, peaks = run.outcome, run.outcome.peaks
        counters, failures = outcome.counters, run.ooms
        # A what-if that stops needs the whole trace's peak. Otherwise only that moment is known.
        stops = what_if and bool(run.failures(OnFailure.STOP))
        ooms = [_oom(each, run, room, stops and each is failures[-1]) for each in failures]
        is_caught = not stops if what_if else not self.part.ends_at_oom
        fallbacks = len(outcome.failures) - len(failures)
        return DeviceResult(
            device=self.part.device,
            what_if=what_if,
            model=self.model,
            machine=self.machine,
            peak=Peak.from_peaks(peaks),
            ledger=Ledger.from_usage(peaks.usage),
            retries=counters["num_alloc_retries"],
            verdict=self._judge(what_if, peaks.committed, ooms, is_caught, fallbacks),
            assumptions=(
                *self.notes,
                *assumptions.about_workspaces(run, what_if),
                *doubts,
                *assumptions.about_card(self.part, self.machine),
            ),
            memory_stats=counters,
            trace=self.part,
            make_timeline=lambda: _timeline(rerun(None), has_start=self.part.start.reserved > 0),
            make_layout=lambda until: rerun(until).outcome.take_layout().view(layout("piece")),
        )

    def _judge(
        self,
        what_if: bool,
        committed: int,
        ooms: Sequence[Oom],
        is_last_caught: bool,
        fallbacks: int = 0,
    ) -> Verdict:
        part, stacks, limit = self.part, self.trace.stacks, self.model.limit(self.machine)
        room = limit or (ooms[-1].room if ooms else None)
        leak = None
        if room and (ooms or not part.is_complete):
            growth = find_growth(part, stacks)
            cost = growth.cost_per_step(self.model, self.machine)
            leak = Leak.of(growth, cost, part, stacks, room)
        return judge(
            Facts(
                part=part,
                machine=self.machine,
                what_if=what_if,
                committed=committed,
                limit=limit,
                has_memory_fraction=isinstance(self.model, TorchModel)
                and self.model.conf.memory_fraction < 1,
                recorded_room=self.recorded_room,
                ooms=ooms,
                is_last_caught=is_last_caught,
                fallbacks=fallbacks,
                leak=leak,
            )
        )


def _oom(failure: _core.Failure, run: Run, room: int | None, needs_whole: bool) -> Oom:
    event, size = run.request_at(failure.request)
    needed = run.part.peak_requested if needs_whole else failure.usage.requested + size
    return Oom(event, size, Ledger.from_usage(failure.usage), room, needed)


def _timeline(run: Run, has_start: bool) -> Timeline:
    # The core's first sample is the state before any request, the prelude's included.
    samples = run.outcome.take_timeline().view(layout("sample"))
    samples = samples[min(run.prelude, len(samples) - 1) :]
    requests = np.concatenate(
        [new_rows("request", 1), run.requests[run.prelude :][: len(samples) - 1]]
    )
    events = requests["event"].astype(np.int64)
    events[0] = -1
    first = 0 if has_start else 1
    rows = samples[first:].view(np.recarray)
    return Timeline.from_usage(
        rows, event=events[first:], address=rows["address"], requests=requests[first:]
    )
