"""The finding for one GPU of a trace: at its OOM, or else at its peak."""

from collections.abc import Iterator

from allocsim.errors import InputError
from allocsim.explaining.inspection import NO_STACK, Inspection, inspect
from allocsim.explaining.message import Message
from allocsim.explaining.of_process import Holding
from allocsim.explaining.result import Account, Cause, Finding, Line
from allocsim.gpus import Gpu
from allocsim.ledger import MEANINGS, Ledger
from allocsim.replaying import DeviceResult, Oom, Result
from allocsim.replaying.recorded import room_at_failure
from allocsim.sizes import GiB, format_size
from allocsim.steps import NOTABLE_GROWTH
from allocsim.text import count_of
from allocsim.tuning import tune

_NOTABLE_SHARE = 0.1
_NOTABLE_SIZE = GiB // 4
_FRAMEWORKS = {"torch": "pytorch", "cupy": "cupy", "none": "rmm"}


def holding_of(device: DeviceResult) -> Holding:
    ledger = device.telling_ledger
    lines = tuple(
        Line(sign, name, getattr(ledger, name), meaning) for sign, name, meaning in MEANINGS
    )
    return Holding(device.device, ledger.allocated, ledger.reserved, lines)


def of_device(result: Result, device: DeviceResult, gpu: Gpu | None, may_tune: bool) -> Finding:
    oom, holding = device.oom, holding_of(device)
    inspection = inspect(result.trace, device)
    subject = result.subject(device)
    cause: Cause | None = None
    if oom:
        cause, why, arithmetic = _why(result, device, oom)
        verb = "would fail" if device.what_if else "failed"
        live = _rounded(oom.ledger.allocated)
        verdict = f"{subject} {verb} a {_rounded(oom.requested)} request with {live} live. {why}"
    else:
        verdict, arithmetic = " ".join(_at_the_peak(subject, device)), ()
    if growth := sum(each.per_step for each in inspection.growth):
        verdict += f" It grows by {format_size(growth)} a step{_place(', most at', inspection)}."

    ledger = device.telling_ledger
    wants_setting = cause == "fragmentation" or (
        cause is None and _is_notable(_idle(ledger), ledger)
    )
    steps = [*_next_steps(cause, inspection)]
    if wants_setting and may_tune:
        steps += _setting_that_helps(result, device, gpu)
    card, known = device.trace.card, device.machine.gpu
    figures = Message(
        _FRAMEWORKS.get(result.trace.allocator),
        device=device.device,
        requested=oom.requested if oom else None,
        total=card.total if card else known.total if known else None,
        free=_free_at_failure(device),
        allocated=ledger.allocated,
        reserved=ledger.reserved,
        process=device.measured_nvidia_smi,
    )
    account = Account("At the OOM" if oom else "At the peak", holding.lines)
    return Finding(
        figures,
        cause,
        verdict,
        arithmetic,
        tuple(steps),
        (account,),
        device.assumptions,
        inspection,
    )


def _place(lead: str, inspection: Inspection) -> str:
    site = inspection.growth[0].site
    return "" if site == NO_STACK else f"{lead} {site}"


def _rounded(size: int) -> str:
    return f"{size / GiB:,.1f} GiB" if size >= GiB else format_size(size)


def _idle(ledger: Ledger) -> int:
    return ledger.reserved - ledger.allocated


def _is_notable(size: int, ledger: Ledger) -> bool:
    return size > max(_NOTABLE_SHARE * ledger.reserved, _NOTABLE_SIZE)


def _free_at_failure(device: DeviceResult) -> int | None:
    part = device.trace
    if device.oom is None or device.what_if:
        return None
    if part.recording is not None:
        return int(part.recording.failures[0]["device_free"])
    return part.totals.free_at_failure if part.totals else None


def _why(result: Result, device: DeviceResult, oom: Oom) -> tuple[Cause, str, tuple[str, ...]]:
    live, machine = oom.ledger.requested, device.machine
    rooms = machine.gpu.rooms if machine.gpu else None
    recorded = None if device.what_if else room_at_failure(result.trace, device.trace, machine)
    room = oom.room or device.model.limit(machine)
    if recorded and recorded.unused:
        free = format_size(recorded.unused)
        return (
            "memory_fraction",
            f"The card had {free} free, so a memory fraction most likely refused it.",
            (),
        )
    if room is None:
        return "unknown", "The trace doesn't say how much room there was; --gpu would.", ()

    needed = live + oom.requested
    sums: tuple[str, ...] = (
        f"{format_size(live)} live + {format_size(oom.requested)} requested = "
        f"{format_size(needed)}, against room for {format_size(room)}.",
    )
    if oom.requested > max(rooms.high if rooms else 0, 2 * room):
        return "absurd_request", "That is far more than all the room that there was.", sums
    if (
        needed > room
        and device.has_memory_fraction
        and needed <= (recorded.size if recorded else machine.capacity or 0)
    ):
        return (
            "memory_fraction",
            "This is not fragmentation: a memory fraction sets the limit.",
            sums,
        )
    if needed > room and rooms and needed <= rooms.low and rooms.low - room > GiB:
        card, lost = device.trace.card, format_size(rooms.expected - room)
        if card and card.context and card.context > (rooms.expected - room) / 2:
            return (
                "non_torch_memory",
                f"This process holds {format_size(card.context)} outside its allocator.",
                sums,
            )
        return "other_process", f"That fits an empty card, and {lost} of this one was taken.", sums
    if needed > room:
        peak = f"At their highest the tensors come to {format_size(oom.needed)}."
        sums += (peak,) * (oom.needed > needed)
        return (
            "too_big",
            "This is not fragmentation: the tensors don't fit, whatever the allocator does.",
            sums,
        )
    if oom.is_too_big:
        whole = f"Later on the tensors alone come to {format_size(oom.needed)}"
        return "too_big", f"{whole}, so no allocator setting can help.", sums
    if oom.room is None:
        return "unknown", "That fits an empty card, and the trace doesn't say what was free.", sums
    waste = oom.ledger.committed - live
    if waste < 0.02 * room:
        return "too_big", "The card is full: only the last rounding doesn't fit.", sums
    return (
        "fragmentation",
        f"This is fragmentation: {format_size(waste)} more was held, and could not serve it.",
        sums,
    )


def _at_the_peak(subject: str, device: DeviceResult) -> Iterator[str]:
    ledger = device.ledger
    verb = "peaks at" if len(device.trace.requests) else "had"
    yield (
        f"{subject} {verb} {format_size(ledger.reserved)} reserved, with "
        f"{format_size(ledger.allocated)} live."
    )
    if _is_notable(ledger.stranded, ledger):
        yield f"{format_size(ledger.stranded)} is stranded by fragmentation."
    if _is_notable(ledger.releasable, ledger):
        yield f"{format_size(ledger.releasable)} is cache that could go back at any time."


def _next_steps(cause: Cause | None, inspection: Inspection) -> Iterator[str]:
    if inspection.growth and sum(each.per_step for each in inspection.growth) >= NOTABLE_GROWTH:
        left = inspection.steps_left
        when = (
            ""
            if left is None
            else f" At this rate it runs out within {count_of(left + 1, 'more step')}."
        )
        yield (
            f"Find what keeps the tensors{_place(' from', inspection)}: a list, or a loss that "
            f"is summed without detach().{when}"
        )
    elif cause == "too_big":
        yield "Shrink the largest holders: a smaller batch or length, checkpointing, or sharding."
    if cause == "memory_fraction":
        yield "Raise or remove the memory fraction."
    if cause == "other_process":
        yield "Run 'allocsim explain' on that machine, to see who else holds the card."
    if cause == "absurd_request":
        yield "Look at the shapes on the failing line."


def _setting_that_helps(result: Result, device: DeviceResult, gpu: Gpu | None) -> Iterator[str]:
    try:
        tuning = tune(result.trace, device=device.device, gpu=gpu if device.what_if else None)
    except InputError:
        return  # The trace is another allocator's, or has no events.
    best, present = tuning.worst.candidates[0], tuning.worst.present
    if tuning.shell_line is None:
        yield "Replays found no allocator setting that helps; 'allocsim tune' has the details."
        return
    effect = f"cuts what it needs from {format_size(present.needs)} to {format_size(best.needs)}"
    if device.oom:
        effect = "gets past that request" if tuning.worst.has_recorded_oom else "makes it fit"
    yield f"A replay shows that this setting {effect}: {tuning.shell_line}"
