"""Deciding whether a replay reproduces the recording or is a what-if, and making its answer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from allocsim._util.notes import Note, assumption
from allocsim._util.sizes import Size
from allocsim.analysis.leak import Leak, cost_per_step
from allocsim.analysis.oom import CapacityAtOom, Oom
from allocsim.analysis.replay import assumptions
from allocsim.analysis.replay.capacity import (
    find_capacity_at_oom,
    is_larger_card,
    is_own_virtual_card,
    machine_for,
    serving_model,
    with_capacity_at_oom,
)
from allocsim.analysis.replay.device_result import DeviceResult
from allocsim.analysis.replay.from_totals import ReplayFromTotals
from allocsim.analysis.replay.replay_result import Result
from allocsim.analysis.replay.simulation import Details, ReproductionDetails, Simulation
from allocsim.analysis.replay.virtual_caveats import with_relevant_caveats
from allocsim.analysis.replay.what_if import WhatIf
from allocsim.analysis.verdict import Facts, Verdict, judge
from allocsim.models.allocators import Model, model_for
from allocsim.models.gpus import GpuOrName, Machine
from allocsim.models.ledger import Ledger, Peak
from allocsim.trace import DeviceTrace, OnFailure, Totals, Trace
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
        capacity: The most that may be allocated, with no context charged against it. Left out, it
            comes from ``gpu``, the recording's OOM or the card that the trace names, in that
            order. Without any of them there is no limit.
        conf: The text of ``PYTORCH_CUDA_ALLOC_CONF``. Left out, the recording's own settings;
            ``""`` means PyTorch's defaults.
        torch: The release whose rules apply. Left out, it is inferred from the recording.
        allocator: A model's name, as ``--allocator`` takes it. Left out, the one that served the
            trace, or else PyTorch's.
        device: One GPU's number. Left out, each GPU gets its own answer.
    """
    machine = Machine.choose(gpu, capacity)
    trace = as_trace(trace)
    model = model_for(trace, allocator, conf, torch)
    is_own = model.name == trace.allocator
    is_overridden = not is_own or any(option is not None for option in (capacity, conf, torch))
    is_guess = is_own and conf is None and trace.conf_is_guess
    notes = (assumption("replay.settings_guessed"),) * is_guess

    answers = []
    for device_trace in trace.select(device):
        replayer = _DeviceReplayer(
            trace,
            device_trace,
            model.for_device(device_trace),
            machine_for(device_trace, machine, model),
            find_capacity_at_oom(trace, device_trace, machine),
            notes,
        )
        answer = (None if is_overridden else replayer.reproduce()) or replayer.simulate()
        answers.append(with_relevant_caveats(answer))
    answers.sort(key=lambda answer: (answer.oom is None, answer.verdict.fits))
    return Result(tuple(answers), model, trace)


@dataclass(frozen=True)
class _DeviceReplayer:
    """One GPU's replay."""

    trace: Trace
    device_trace: DeviceTrace
    model: Model
    machine: Machine
    at_oom: CapacityAtOom | None
    notes: tuple[Note, ...]

    def reproduce(self) -> DeviceResult | None:
        """Follows the recording. None if there is none, or if this card would have changed it."""
        device_trace, at_oom = self.device_trace, self.at_oom
        if device_trace.totals is not None:
            return self._from_totals(device_trace.totals)
        reproduction = self.model.reproduce(self.trace, device_trace, self.machine)
        if reproduction is None:
            return None
        outcome = reproduction.outcome
        was_cramped = bool(outcome.failures or outcome.counters["num_alloc_retries"])
        if self._would_differ(Peak.from_peaks(outcome.peaks), was_cramped):
            return None
        limit = None if self.model.empty_cache_call else self.model.limit(Machine())
        if at_oom and not at_oom.unused:
            limit = self.model.limit(replace(self.machine, capacity=at_oom.size))
        notes = (
            *assumptions.about_recording(device_trace, reproduction),
            *reproduction.assumptions(for_what_if=False),
            *assumptions.about_capacity_at_oom(at_oom),
        )
        simulation = Simulation(outcome, device_trace, device_trace.requests)
        return self._answer(
            simulation, ReproductionDetails(reproduction, device_trace), limit, notes
        )

    def _would_differ(self, peak: Peak, was_cramped: bool) -> bool:
        """Whether the recording overruns the card, or was held back by a smaller one."""
        card, machine, at_oom = self.device_trace.card, self.machine, self.at_oom
        committed = peak.committed
        overruns = machine.capacity is not None and committed > machine.capacity
        if is_own_virtual_card(self.device_trace, machine):
            return False  # Its context may have grown only after the peak.
        if card and machine.is_recorded:
            # The recording shows that it fitted, unless a virtual GPU's limit was lifted.
            return overruns and self.device_trace.virtual_run is not None and card.capacity is None
        overruns |= peak.reserved > (self.model.limit(machine) or committed)  # A memory fraction's.
        had = at_oom.size + at_oom.unused if at_oom else committed
        return overruns or (was_cramped and is_larger_card(self.device_trace, machine, had))

    def _from_totals(self, totals: Totals) -> DeviceResult | None:
        device_trace = self.device_trace
        log = ReplayFromTotals.on(self.machine, device_trace, totals)
        if self._would_differ(log.peak, bool(len(device_trace.ooms) or totals.retries)):
            return None
        # A pool that took its whole share of one card takes another size on the next.
        if log.peak.reserved == self.model.limit(Machine()) != self.model.limit(self.machine):
            return None
        # A log gives no free figure for a request that the allocator's own limit refused.
        own_limit = self.model.limit(replace(self.machine, capacity=None))
        ooms = [replace(oom, limit=oom.limit or own_limit) for oom in log.ooms]
        verdict = self._judge(False, log.peak.committed, ooms, not device_trace.ends_at_oom)
        return DeviceResult(
            device=device_trace.device,
            what_if=False,
            model=self.model,
            machine=self.machine,
            peak=log.peak,
            ledger=log.ledger_at_most("reserved", "allocated", "committed"),
            ledger_at_peak_allocated=log.ledger_at_most("allocated", "reserved"),
            retries=totals.retries,
            verdict=verdict,
            notes=(
                *assumptions.about_recording(device_trace, None),
                *assumptions.about_totals(totals, self.machine),
                *assumptions.about_card(self.trace, device_trace, self.machine, verdict.fits),
            ),
            memory_stats=log.memory_stats,
            trace=device_trace,
            details=log,
        )

    def simulate(self) -> DeviceResult:
        """Makes the program's requests anew, whatever the recorded allocator did with them."""
        trace, device_trace = self.trace, self.device_trace
        machine = with_capacity_at_oom(device_trace, self.machine, self.at_oom)
        notes: list[Note] = []
        if machine.is_measured:
            notes += assumptions.about_capacity_at_oom(self.at_oom, is_capacity=True)
        elif machine.capacity is None:
            notes += assumptions.about_no_limit(trace, device_trace)
        else:
            notes += assumptions.about_unnamed_card(device_trace, machine, self.at_oom)

        reproduction = None
        if trace.has_hidden_state(device_trace):
            own_model = serving_model(trace, instead=self.model).for_device(device_trace)
            reproduction = own_model.reproduce(trace, device_trace, self.machine)
            notes += reproduction.assumptions(for_what_if=True) if reproduction else ()
        what_if = WhatIf(device_trace, self.model, machine, reproduction)
        simulation = what_if.run()

        notes += assumptions.about_recording(device_trace, reproduction)
        notes += assumptions.about_requests(device_trace, start_was_rebuilt=simulation.prelude > 0)
        notes += self.model.assumptions(machine, device_trace)
        notes += assumptions.about_context(what_if, simulation)
        notes += assumptions.about_ties(what_if, simulation)
        on_machine = replace(self, machine=machine)
        return on_machine._answer(simulation, what_if, self.model.limit(machine), notes)

    def _answer(
        self, simulation: Simulation, details: Details, limit: int | None, notes: Iterable[Note]
    ) -> DeviceResult:
        device_trace, what_if = self.device_trace, isinstance(details, WhatIf)
        outcome, peaks, counters = (
            simulation.outcome,
            simulation.outcome.peaks,
            simulation.outcome.counters,
        )
        ooms = []
        for failure in simulation.ooms:
            event, size = simulation.request_at(failure.request)
            ledger = Ledger.from_usage(failure.usage)
            ooms.append(Oom(event, size, ledger, limit, needed=ledger.requested + size))
        # A what-if that stops is judged by the whole trace, which goes on past that request.
        if stops := what_if and bool(simulation.failures(OnFailure.STOP)):
            ooms[-1] = replace(ooms[-1], needed=device_trace.peak_requested)
        is_caught = not (stops if what_if else device_trace.ends_at_oom)
        fallbacks = len(outcome.failures) - len(ooms)
        verdict = self._judge(what_if, peaks.committed, ooms, is_caught, fallbacks)
        answer = DeviceResult(
            device=device_trace.device,
            what_if=what_if,
            model=self.model,
            machine=self.machine,
            peak=Peak.from_peaks(peaks),
            ledger=Ledger.from_usage(peaks.at_reserved),
            ledger_at_peak_allocated=Ledger.from_usage(peaks.at_allocated),
            retries=counters["num_alloc_retries"],
            verdict=verdict,
            notes=(
                *self.notes,
                *assumptions.about_workspaces(simulation, what_if),
                *notes,
                *assumptions.about_card(self.trace, device_trace, self.machine, verdict.fits),
            ),
            memory_stats=counters,
            trace=device_trace,
            details=details,
        )
        # Without a pool, the driver's chunks may peak long after the blocks in them.
        if not self.model.is_pool and answer.ledger.committed < answer.peak.committed:
            return replace(answer, ledger=answer.timeline.ledger_at(answer.peak_index or 0))
        return answer

    def _judge(
        self,
        what_if: bool,
        committed: int,
        ooms: Sequence[Oom],
        is_last_caught: bool,
        fallbacks: int = 0,
    ) -> Verdict:
        device_trace, stacks = self.device_trace, self.trace.stacks
        limit, leak = self.model.limit(self.machine), None
        capacity = limit or (ooms[-1].limit if ooms else None)
        # vLLM takes no steps while it starts, but loading one layer after another can look so.
        is_starting = device_trace.virtual_run and device_trace.virtual_run.serving
        if capacity and not is_starting and (ooms or not device_trace.has_every_step):
            growth = find_growth(device_trace, stacks)
            cost = cost_per_step(growth, self.model, self.machine)
            leak = Leak.of(growth, cost, device_trace, stacks, capacity)
        facts = Facts(
            device_trace=device_trace,
            machine=self.machine,
            what_if=what_if,
            committed=committed,
            limit=limit,
            has_memory_fraction=self.model.has_own_limit,
            largest_request=self.model.largest_request(self.machine),
            capacity_at_oom=self.at_oom,
            ooms=ooms,
            is_last_caught=is_last_caught,
            fallbacks=fallbacks,
            leak=leak,
        )
        return judge(facts)
