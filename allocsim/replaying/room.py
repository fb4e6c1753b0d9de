"""How much room a trace has on the card that was asked for, or on its own."""

from dataclasses import replace
from typing import NamedTuple

from allocsim.gpus import Machine
from allocsim.gpus.catalog import shipped_profile
from allocsim.replaying.logged import Logged
from allocsim.sizes import GiB, MiB
from allocsim.trace import DeviceTrace, Trace

USUAL_OUTSIDE = 3 * GiB // 2
"""The most that a context and its libraries ordinarily take, with eager loading."""

# A request may need a segment of 20 MiB, and the driver keeps a little of its free figure back.
_MOST_SEGMENT_ROUNDING = 64 * MiB
_KEYS_THAT_EXPLAIN_IT = ("per_process_memory_fraction", "large_segment_size_mb")
_USUAL_SHARE_OUTSIDE = 0.05  # Larger cards tend to run with NCCL and CUDA graphs too.
_SAME_TOTAL = 0.001


class RecordedRoom(NamedTuple):
    size: int
    """How much the allocator could have reserved."""
    unused: int
    """What the device had free, if that was enough and something else must have set the limit."""


def room_at_failure(trace: Trace, part: DeviceTrace, machine: Machine) -> RecordedRoom | None:
    """What the recording's last OOM, if it has one, tells of the card."""
    if part.totals and part.totals.free_at_failure is not None:
        room = Logged.on(machine, part, part.totals).room
        return None if room is None else RecordedRoom(max(room, 1), 0)
    if (failure := recorded_failure(part)) is None or part.recording is None:
        return None
    size, reserved, free = failure
    was_enough = free >= size + _MOST_SEGMENT_ROUNDING
    is_explained = any(key in trace.conf for key in _KEYS_THAT_EXPLAIN_IT)
    if was_enough and not is_explained and not (part.card and part.card.memory_fraction < 1):
        return RecordedRoom(part.recording.highest_reserved or max(size - 1, 1), free)
    return RecordedRoom(max(reserved + free, 1), 0)


def recorded_failure(part: DeviceTrace) -> tuple[int, int, int] | None:
    """Requested, reserved and free, at the last OOM or else at the last refused workspace."""
    if part.recording is None or len(failures := part.recording.failures) == 0:
        return None
    if len(part.ooms):
        failures = failures[failures["request"] == part.ooms[-1]]
    request, reserved, free = failures[-1].tolist()
    return int(part.requests["size"][request]), reserved, free


def machine_for(part: DeviceTrace, asked: Machine) -> Machine:
    """The card that was asked for, or else the trace's own, with the job's NCCL groups on it."""
    if (card := part.card) and asked == Machine():
        # It had room for all that it reserved. Under WSL2 that can be more than the card has.
        room = card.room and max(
            card.room, part.recording.highest_reserved if part.recording else 0
        )
        room = room if room and room <= card.total else None
        asked = Machine.as_recorded(card.name, card.total, card.context, room)
    return asked.with_communicators(part.played.communicators) if part.played else asked


def is_larger_card(part: DeviceTrace, machine: Machine, had: int) -> bool:
    """Whether the card that was asked for is another, with more room than the recording had."""
    gpu, card = machine.gpu, part.card
    if machine.is_recorded or gpu is None or gpu.total is None:
        return False
    if card is None:
        return gpu.total - had > max(USUAL_OUTSIDE, _USUAL_SHARE_OUTSIDE * gpu.total)
    own = shipped_profile(card.name, card.total)
    is_same = (
        gpu.name == (own or card).name or abs(gpu.total - card.total) < _SAME_TOTAL * gpu.total
    )
    return not is_same and (machine.capacity or 0) > had


def with_recorded_room(part: DeviceTrace, machine: Machine, room: RecordedRoom | None) -> Machine:
    """For a what-if. An OOM measures the room on its own card better than a profile can."""
    if room is None:
        return machine
    if machine.capacity is None or machine.is_recorded:
        return _measured(machine, min(room.size, part.card.total if part.card else room.size))
    was_given = machine.rooms is None
    if was_given or is_larger_card(part, machine, room.size + room.unused):
        return machine
    return _measured(machine, room.size) if room.size < machine.capacity else machine


def _measured(machine: Machine, capacity: int) -> Machine:
    return replace(machine, capacity=capacity, is_measured=True)
