"""Whether a job fits, why not, and how much of the job that covers. It is decided here alone."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from allocsim._util.sizes import GiB
from allocsim.analysis.leak import Leak
from allocsim.analysis.oom import CapacityAtOom, Oom
from allocsim.models.gpus import Machine
from allocsim.run_record import SERVING_MOST_OUTSIDE, Overhead, VirtualRunInfo
from allocsim.trace import DeviceTrace

MATERIAL_SHARE = 0.02
"""Every full card has a little idle memory. Under this share of it, that is not the cause."""
_SHARE_OF_A_FATAL_LEAK = 0.1

_OF_A_PART = ("reader.no_totals", "reader.cut_off", "driver.full")

CUT_SHORT = 3
"""The exit status for a job that fits as far as it ran."""

Failure = Literal["oom", "rejected", "library", "refused", "spilled", "leak"]
Coverage = Literal[
    "whole", "no_training", "partial", "first_steps", "to_oom", "recorded", "late", "moment"
]
Cause = Literal[
    "too_big",
    "fragmentation",
    "other_process",
    "non_torch_memory",
    "memory_fraction",
    "absurd_request",
    "leak",
    "unknown",
]
_CAUSES: dict[Failure | None, Cause] = {
    "rejected": "memory_fraction",
    "library": "non_torch_memory",
    "refused": "too_big",
    "leak": "leak",
}


@dataclass(frozen=True)
class Verdict:
    failure: Failure | None
    cause: Cause | None
    coverage: Coverage
    card: str | None
    """The card's name. None if the replay had no card, or ``--capacity`` replaced its size."""
    limit: int | None
    """The most that the allocator may reserve."""
    oom: Oom | None
    """The last one, which is the one that ended the program if any did."""
    caught: tuple[Oom, ...]
    """Those that the program caught and went on from. They still count as not fitting."""
    leak: Leak | None
    fallbacks: int
    """Workspaces that didn't fit, so that PyTorch picked another plan."""
    library: Overhead | None
    """What found no room outside the allocator."""
    is_tight: bool = False
    """It fits, but not if what lies outside the allocator is at the top of its range."""
    is_cut_short: bool = False
    """``run`` itself had to leave out something that could change the verdict."""
    steps: int | None = None
    planned_steps: int | None = None
    """The steps that ran on the virtual GPU, and those that the job has, where that is known."""
    ranks: tuple[int, ...] = ()
    unknown_ranks: tuple[int, ...] = ()
    """The ranks that ran, where the job has several, and those that may differ and didn't."""

    @property
    def fits(self) -> bool:
        return self.failure is None

    @property
    def status(self) -> int:
        """The exit status of a command that runs the job."""
        return CUT_SHORT * self.is_cut_short if self.fits else 1

    def over(self, device_trace: DeviceTrace) -> "Verdict":
        """With what the trace says of how much of the job it covers."""
        coverage, run = _coverage(device_trace), device_trace.virtual_run
        if run is None:
            return replace(self, coverage=coverage)
        has_all_steps = device_trace.has_every_step and not run.invented_exits
        return replace(
            self,
            coverage=coverage,
            is_cut_short=_is_cut_short(run),
            steps=run.steps,
            planned_steps=run.steps if has_all_steps else run.planned_steps,
            ranks=run.ranks,
            unknown_ranks=run.unknown_ranks,
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "fits": self.fits,
            "is_tight": self.is_tight,
            "failure": self.failure,
            "cause": self.cause,
            "coverage": self.coverage,
            "steps": self.steps,
            "planned_steps": self.planned_steps,
            "ranks": list(self.ranks),
            "caught": [{"event": oom.event, "requested": oom.requested} for oom in self.caught],
            "leak": self.leak and asdict(self.leak),
            "fallbacks": self.fallbacks,
        }


def failure_of(
    device_trace: DeviceTrace,
    capacity: int | None,
    has_oom: bool,
    leak: Leak | None,
    has_spilled: bool = False,
) -> Failure | None:
    """Why the job does not fit, or None if it does. This is the one rule for that."""
    if has_oom:
        return "oom"
    # No event gives the size that was refused, so no replay can show that it would fit.
    if device_trace.rejections:
        return "rejected"
    run, card = device_trace.virtual_run, device_trace.card
    # A library's request is no event either, but with more room than that whole card it passes.
    if run and run.ran_out and not (card and capacity and capacity > card.total):
        return "library"
    if run and run.serving and run.serving.is_refused:
        return "refused"
    if has_spilled:
        return "spilled"
    return "leak" if leak and leak.fills_card else None


@dataclass(frozen=True)
class Facts:
    """What a replay of one GPU found."""

    device_trace: DeviceTrace
    machine: Machine
    what_if: bool
    committed: int
    """At the peak."""
    limit: int | None
    """The capacity, or what a memory fraction leaves of it."""
    has_memory_fraction: bool
    largest_request: int | None
    capacity_at_oom: CapacityAtOom | None
    ooms: Sequence[Oom]
    is_last_caught: bool
    fallbacks: int
    leak: Leak | None


def judge(facts: Facts) -> Verdict:
    """The verdict for one GPU, with the cause of any failure and how much of the job it covers."""
    device_trace, machine, ooms = facts.device_trace, facts.machine, facts.ooms
    # Under WSL2 the driver goes on into the host's memory, where Linux gives an OOM.
    total = device_trace.card.total if device_trace.card and machine.is_recorded else None
    has_spilled = total is not None and facts.committed > total and not facts.what_if
    failure = failure_of(device_trace, machine.capacity, bool(ooms), facts.leak, has_spilled)

    cause = _CAUSES.get(failure)
    if failure == "oom":
        cause = _cause_of(ooms[-1], facts)
    elif failure == "spilled":
        cause = "too_big" if device_trace.peak_requested > (facts.limit or 0) else "fragmentation"
    is_card = machine.is_recorded or machine.capacity_range is not None or machine.is_measured
    verdict = Verdict(
        failure=failure,
        cause=cause,
        coverage="whole",
        card=machine.gpu.name if machine.gpu and is_card else None,
        limit=facts.limit,
        oom=ooms[-1] if ooms else None,
        caught=tuple(ooms if facts.is_last_caught else ooms[:-1]),
        leak=facts.leak,
        fallbacks=facts.fallbacks,
        library=device_trace.virtual_run.ran_out if device_trace.virtual_run else None,
        is_tight=failure is None and _is_tight(facts),
    )
    return verdict.over(device_trace)


def _is_tight(facts: Facts) -> bool:
    run, capacities = facts.device_trace.virtual_run, facts.machine.capacity_range
    if run and run.serving:  # Its cache takes whatever is left, and must hold one request.
        spare = (run.serving.kv_cache_bytes or 0) - (run.serving.request_bytes or 0)
        return spare < SERVING_MOST_OUTSIDE
    return capacities is not None and facts.committed > capacities.low


def _is_cut_short(run: VirtualRunInfo) -> bool:
    if run.stop_reason == "ready":  # An engine has taken all that it will, but a script may go on.
        return bool(run.unknown_ranks or run.not_reached)
    return run.stop_reason != "steps" and (run.was_stopped or run.has_gaps)


def _coverage(device_trace: DeviceTrace) -> Coverage:
    if device_trace.has_run_out:
        return "to_oom"
    if not device_trace.has_events:
        return "moment"
    run = device_trace.virtual_run
    if run and run.was_stopped:
        return "first_steps" if run.steps else "partial"
    if run and run.has_gaps and device_trace.is_complete:
        return "partial"
    is_a_part = any(note.code in _OF_A_PART for note in device_trace.assumptions)
    if (device_trace.start.reserved or is_a_part) and not run:
        return "late"
    if not device_trace.is_complete:
        return "recorded"
    return "no_training" if run and run.steps == 0 else "whole"


def _cause_of(oom: Oom, facts: Facts) -> Cause:
    """The first cause that the figures bear out, from the most particular to the most general."""
    machine, card = facts.machine, facts.device_trace.card
    recorded = None if facts.what_if else facts.capacity_at_oom
    capacity_range = machine.gpu.capacity_range if machine.gpu else None
    limit, needed = oom.limit or facts.limit, oom.ledger.requested + oom.requested
    is_refused = (facts.largest_request or oom.requested) < oom.requested and not oom.is_too_big
    if is_refused or (recorded and recorded.unused):
        return "memory_fraction"
    if limit is None:
        return "unknown"
    if oom.requested > max(capacity_range.high if capacity_range else 0, 2 * limit):
        return "absurd_request"
    leak = facts.leak
    if leak and leak.is_firm and leak.per_step * leak.steps > _SHARE_OF_A_FATAL_LEAK * limit:
        return "leak"
    if needed > limit:
        if facts.has_memory_fraction and needed <= (
            recorded.size if recorded else machine.capacity or 0
        ):
            return "memory_fraction"
        if (
            capacity_range
            and recorded
            and needed <= capacity_range.low
            and capacity_range.low - limit > GiB
        ):
            is_own = card and card.context and card.context > (capacity_range.expected - limit) / 2
            return "non_torch_memory" if is_own else "other_process"
    if needed > limit or oom.is_too_big:
        return "too_big"
    if oom.limit is None:
        return "unknown"
    is_material = oom.ledger.committed - oom.ledger.requested >= MATERIAL_SHARE * limit
    return "fragmentation" if is_material else "too_big"
