"""Whether a job fits, why not, and how much of the job that covers. It is decided here alone."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from allocsim.gpus import Machine
from allocsim.playing import USUAL_LENGTH
from allocsim.replaying.growth import NOTABLE_GROWTH, Growth
from allocsim.replaying.oom import Oom
from allocsim.replaying.room import RecordedRoom
from allocsim.sizes import GiB
from allocsim.trace import DeviceTrace, Stacks

MATERIAL_SHARE = 0.02
"""Every full card has a little idle memory. Under this share of it, that is not the cause."""
_SHARE_OF_A_FATAL_LEAK = 0.1

Failure = Literal["oom", "rejected", "nccl", "spilled", "leak"]
Coverage = Literal["whole", "no_training", "first_steps", "to_oom", "recorded", "late", "moment"]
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
    "nccl": "non_torch_memory",
    "leak": "leak",
}


@dataclass(frozen=True)
class Leak:
    per_step: int
    site: str | None
    """The line that adds most."""
    steps: int
    """How many the trace has."""
    steps_left: int
    """At most so many more, before the room is full."""
    planned_steps: int | None
    """The job's length, where it is known."""

    @classmethod
    def of(
        cls, growth: Growth, cost: int, part: DeviceTrace, stacks: Stacks, room: int
    ) -> "Leak | None":
        """``cost`` is the room that each step takes."""
        if not growth.per_step:
            return None
        frame = stacks.users_frame(next(iter(growth.by_stack)))
        planned = part.played.planned_steps if part.played else None
        planned = growth.steps if part.is_complete else planned
        left = growth.steps_left(part, room, cost)
        leak = cls(growth.per_step, frame and frame.place, growth.steps, left, planned)
        return leak if leak.fills_card or leak.per_step >= NOTABLE_GROWTH else None

    @property
    def fills_card(self) -> bool:
        return self.steps + self.steps_left < (self.planned_steps or USUAL_LENGTH)


@dataclass(frozen=True)
class Verdict:
    failure: Failure | None
    cause: Cause | None
    coverage: Coverage
    card: str | None
    """Its name, where the room is a card's and not a capacity that was given."""
    room: int | None
    """The most that the allocator may reserve."""
    oom: Oom | None
    """The last one, which is the one that ended the program if any did."""
    caught: tuple[Oom, ...]
    """Those that the program caught and went on from. They still count as not fitting."""
    leak: Leak | None
    fallbacks: int
    """Workspaces that didn't fit, so that PyTorch picked another plan."""

    @property
    def fits(self) -> bool:
        return self.failure is None

    def to_dict(self) -> dict[str, Any]:
        return {
            "fits": self.fits,
            "failure": self.failure,
            "cause": self.cause,
            "coverage": self.coverage,
            "caught": [{"event": oom.event, "requested": oom.requested} for oom in self.caught],
            "leak": self.leak and asdict(self.leak),
            "fallbacks": self.fallbacks,
        }


def failure_of(
    part: DeviceTrace, has_oom: bool, leak: Leak | None, has_spilled: bool = False
) -> Failure | None:
    """The rule itself. None means that the job fits."""
    if has_oom:
        return "oom"
    # No event gives the size that was refused, so no replay can show that it would fit.
    if part.rejections:
        return "rejected"
    if part.played and part.played.nccl_ran_out:
        return "nccl"
    if has_spilled:
        return "spilled"
    return "leak" if leak and leak.fills_card else None


@dataclass(frozen=True)
class Facts:
    """What a replay of one GPU found."""

    part: DeviceTrace
    machine: Machine
    what_if: bool
    committed: int
    """At the peak."""
    limit: int | None
    """The capacity, or what a memory fraction leaves of it."""
    has_memory_fraction: bool
    recorded_room: RecordedRoom | None
    ooms: Sequence[Oom]
    is_last_caught: bool
    fallbacks: int
    leak: Leak | None


def judge(facts: Facts) -> Verdict:
    part, machine, ooms = facts.part, facts.machine, facts.ooms
    # Under WSL2 the driver goes on into the host's memory, where Linux gives an OOM.
    total = part.card.total if part.card and machine.is_recorded else None
    has_spilled = total is not None and facts.committed > total and not facts.what_if
    failure = failure_of(part, bool(ooms), facts.leak, has_spilled)

    cause = _CAUSES.get(failure)
    if failure == "oom":
        cause = _cause_of(ooms[-1], facts)
    elif failure == "spilled":
        cause = "too_big" if part.peak_requested > (facts.limit or 0) else "fragmentation"
    is_card = machine.is_recorded or machine.rooms is not None or machine.is_measured
    return Verdict(
        failure=failure,
        cause=cause,
        coverage=_coverage(part),
        card=machine.gpu.name if machine.gpu and is_card else None,
        room=facts.limit,
        oom=ooms[-1] if ooms else None,
        caught=tuple(ooms if facts.is_last_caught else ooms[:-1]),
        leak=facts.leak,
        fallbacks=facts.fallbacks,
    )


def _coverage(part: DeviceTrace) -> Coverage:
    if len(part.ooms):
        return "to_oom"
    if len(part.requests) == 0:
        return "moment"
    if part.played and part.played.was_stopped:
        return "first_steps"
    if part.start.reserved:
        return "late"
    if not part.is_complete:
        return "recorded"
    return "no_training" if part.played and part.played.steps == 0 else "whole"


def _cause_of(oom: Oom, facts: Facts) -> Cause:
    machine, card = facts.machine, facts.part.card
    recorded = None if facts.what_if else facts.recorded_room
    rooms = machine.gpu.rooms if machine.gpu else None
    room, needed = oom.room or facts.limit, oom.ledger.requested + oom.requested
    if recorded and recorded.unused:
        return "memory_fraction"
    if room is None:
        return "unknown"
    if oom.requested > max(rooms.high if rooms else 0, 2 * room):
        return "absurd_request"
    if facts.leak and facts.leak.per_step * facts.leak.steps > _SHARE_OF_A_FATAL_LEAK * room:
        return "leak"
    if needed > room:
        if facts.has_memory_fraction and needed <= (
            recorded.size if recorded else machine.capacity or 0
        ):
            return "memory_fraction"
        if rooms and recorded and needed <= rooms.low and rooms.low - room > GiB:
            is_own = card and card.context and card.context > (rooms.expected - room) / 2
            return "non_torch_memory" if is_own else "other_process"
    if needed > room or oom.is_too_big:
        return "too_big"
    if oom.room is None:
        return "unknown"
    is_material = oom.ledger.committed - oom.ledger.requested >= MATERIAL_SHARE * room
    return "fragmentation" if is_material else "too_big"
