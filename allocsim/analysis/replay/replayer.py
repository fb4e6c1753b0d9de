"""Deciding whether a replay reproduces or supposes, and putting its answer together."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from allocsim import _core
from allocsim._util.sizes import Size
from allocsim.analysis.oom import Oom
from allocsim.analysis.replay import assumptions
from allocsim.analysis.replay.capacity import (
    CapacityAtOom,
    find_capacity_at_oom,
    is_larger_card,
    machine_for,
    with_capacity_at_oom,
)
from allocsim.analysis.replay.from_totals import ReplayFromTotals
from allocsim.analysis.replay.replay_result import DeviceResult, Result
from allocsim.analysis.replay.what_if import Simulation, WhatIf
from allocsim.analysis.verdict import Facts, Leak, Verdict, judge
from allocsim.errors import InputError
from allocsim.models.allocators import Model, TorchModel, choose_model
from allocsim.models.allocators.torch.reproduction import (
    Reproduction,
    as_run,
    has_hidden_state,
    recorded_model,
)
from allocsim.models.gpus import GpuOrName, Machine
from allocsim.models.ledger import Ledger, Peak, Timeline
from allocsim.trace import DeviceTrace, OnFailure, Totals, Trace, new_rows, row_dtype
from allocsim.trace.growth import find_growth
from allocsim.trace.readers import TraceOrPath, as_trace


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
    for device_trace in trace.select(device):
        at_oom = find_capacity_at_oom(trace, device_trace, machine)
        replayer = _DeviceReplay(
            trace,
            device_trace,
            as_run(model, device_trace),
            machine_for(device_trace, machine),
            at_oom,
            notes,
        )
        answers.append((None if overridden else replayer.reproduce()) or replayer.simulate())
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
class _DeviceReplay:
    """One GPU's replay."""

    trace: Trace
    device_trace: DeviceTrace
    model: Model
    machine: Machine
    capacity_at_oom: CapacityAtOom | None
    notes: tuple[str, ...]

    def reproduce(self) -> DeviceResult | None:
        """Gives None where there is no recording to reproduce, or the card would change it."""
        if self.device_trace.totals is not None:
            return self._from_totals(self.device_trace.totals)
        recording = self.device_trace.recording
        if recording is None or not isinstance(self.model, TorchModel):
            return None
        done = Reproduction.run(self.device_trace, recording, self.model, self.machine)
        was_cramped = done.outcome.failures or done.outcome.counters["num_alloc_retries"]
        if self._would_differ(done.outcome.peaks.committed, bool(was_cramped)):
            return None
        capacity = self.capacity_at_oom
        at_failure = (
            replace(self.machine, capacity=capacity.size)
            if capacity and not capacity.unused
            else None
        )
        found = (
            *assumptions.about_recording(self.device_trace, done),
            *assumptions.about_unchecked_steps(done.comparison),
            *assumptions.about_differences(done.comparison),
            *assumptions.about_hidden_pools(self.trace, self.device_trace, done.comparison),
            *assumptions.about_capacity_at_oom(capacity),
        )
        return self._answer(
            Simulation(done.outcome, self.device_trace, self.device_trace.requests),
            lambda until: Simulation(
                done.in_detail(until), self.device_trace, self.device_trace.requests
            ),
            self.model.limit(at_failure) if at_failure else None,
            found,
            what_if=False,
        )

    def _would_differ(self, committed: int, was_cramped: bool) -> bool:
        """Whether the recording overruns the card, or was held back by a smaller one."""
        card, machine, capacity = self.device_trace.card, self.machine, self.capacity_at_oom
        overruns = machine.capacity is not None and committed > machine.capacity
        if card and machine.is_recorded:
            # The recording shows that it had room, unless a virtual GPU's limit was lifted.
            return overruns and self.device_trace.virtual_run is not None and card.capacity is None
        had = capacity.size + capacity.unused if capacity else committed
        return overruns or (was_cramped and is_larger_card(self.device_trace, machine, had))

    def _from_totals(self, totals: Totals) -> DeviceResult | None:
        from_totals = ReplayFromTotals.on(self.machine, self.device_trace, totals)
        if self._would_differ(
            from_totals.peak.committed, bool(len(self.device_trace.ooms) or totals.retries)
        ):
            return None
        return DeviceResult(
            device=self.device_trace.device,
            what_if=False,
            model=self.model,
            machine=self.machine,
            peak=from_totals.peak,
            ledger=from_totals.ledger,
            retries=totals.retries,
            verdict=self._judge(
                False,
                from_totals.peak.committed,
                from_totals.ooms,
                not self.device_trace.ends_at_oom,
            ),
            assumptions=(
                *assumptions.about_recording(self.device_trace, None),
                *assumptions.about_totals(totals, self.machine),
                *assumptions.about_card(self.device_trace, self.machine),
            ),
            memory_stats=from_totals.memory_stats,
            trace=self.device_trace,
            make_timeline=from_totals.timeline,
            make_layout=lambda _: new_rows("block_info"),
        )

    def simulate(self) -> DeviceResult:
        device_trace, recording = self.device_trace, self.device_trace.recording
        found: list[str] = []
        replayer = replace(
            self, machine=with_capacity_at_oom(device_trace, self.machine, self.capacity_at_oom)
        )
        if replayer.machine.is_measured:
            found += assumptions.about_capacity_at_oom(self.capacity_at_oom, is_capacity=True)
        elif self.machine.capacity is None:
            found += assumptions.about_no_limit(self.trace, device_trace)
        else:
            found += assumptions.about_unnamed_card(
                device_trace, self.machine, self.capacity_at_oom
            )

        known, same_rules = None, False
        if recording is not None and has_hidden_state(self.trace, device_trace):
            own_model = as_run(self._own_model(), device_trace)
            known = Reproduction.run(device_trace, recording, own_model, self.machine)
            same_rules = own_model == self.model
            found += assumptions.about_poor_match(known.comparison)
            found += assumptions.about_hidden_pools(self.trace, device_trace, known.comparison)
        what_if = WhatIf(device_trace, self.model, replayer.machine, known, same_rules)
        run = what_if.run()

        found += assumptions.about_recording(device_trace, known)
        found += assumptions.about_requests(device_trace, start_was_rebuilt=run.prelude > 0)
        found += self.model.assumptions(replayer.machine, device_trace)
        found += assumptions.about_context(what_if, run)
        if run.outcome.address_ties:
            other = replace(what_if, machine=replayer.machine.with_addresses_reversed()).run()
            found.append(assumptions.about_ties(self.model.ties, run, other))
        limit = self.model.limit(replayer.machine)
        answer = replayer._answer(run, partial(what_if.run, True), limit, found, what_if=True)
        return replace(answer, simulated=what_if)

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
        run: Simulation,
        rerun: Callable[[int | None], Simulation],
        capacity: int | None,
        found: Iterable[str],
        *,
        what_if: bool,
    ) -> DeviceResult:
        outcome, peaks = run.outcome, run.outcome.peaks
        counters, failures = outcome.counters, run.ooms
        # A what-if that stops needs the whole trace's peak. Otherwise only that moment is known.
        stops = what_if and bool(run.failures(OnFailure.STOP))
        ooms = [_oom(each, run, capacity, stops and each is failures[-1]) for each in failures]
        is_caught = not stops if what_if else not self.device_trace.ends_at_oom
        fallbacks = len(outcome.failures) - len(failures)
        return DeviceResult(
            device=self.device_trace.device,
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
                *found,
                *assumptions.about_card(self.device_trace, self.machine),
            ),
            memory_stats=counters,
            trace=self.device_trace,
            make_timeline=lambda: _timeline(
                rerun(None), has_start=self.device_trace.start.reserved > 0
            ),
            make_layout=lambda until: (
                rerun(until).outcome.take_layout().view(row_dtype("block_info"))
            ),
        )

    def _judge(
        self,
        what_if: bool,
        committed: int,
        ooms: Sequence[Oom],
        is_last_caught: bool,
        fallbacks: int = 0,
    ) -> Verdict:
        device_trace, stacks, limit = (
            self.device_trace,
            self.trace.stacks,
            self.model.limit(self.machine),
        )
        capacity = limit or (ooms[-1].limit if ooms else None)
        leak = None
        if capacity and (ooms or not device_trace.is_complete):
            growth = find_growth(device_trace, stacks)
            cost = growth.cost_per_step(self.model, self.machine)
            leak = Leak.of(growth, cost, device_trace, stacks, capacity)
        return judge(
            Facts(
                device_trace=device_trace,
                machine=self.machine,
                what_if=what_if,
                committed=committed,
                limit=limit,
                has_memory_fraction=isinstance(self.model, TorchModel)
                and self.model.conf.memory_fraction < 1,
                capacity_at_oom=self.capacity_at_oom,
                ooms=ooms,
                is_last_caught=is_last_caught,
                fallbacks=fallbacks,
                leak=leak,
            )
        )


def _oom(failure: _core.Failure, run: Simulation, capacity: int | None, needs_whole: bool) -> Oom:
    event, size = run.request_at(failure.request)
    needed = run.device_trace.peak_requested if needs_whole else failure.usage.requested + size
    return Oom(event, size, Ledger.from_usage(failure.usage), capacity, needed)


def _timeline(run: Simulation, has_start: bool) -> Timeline:
    # The core's first sample is the state before any request, the prelude's included.
    samples = run.outcome.take_timeline().view(row_dtype("sample"))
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
