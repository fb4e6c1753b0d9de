"""The finding for one GPU of a trace: at its OOM, or else at its peak."""

from collections.abc import Iterator

from allocsim._util.sizes import GiB, format_size
from allocsim._util.text import count_of
from allocsim.analysis.explain.explanation import Account, AccountLine, Cause, Finding
from allocsim.analysis.explain.parsers.figures import MemoryFigures
from allocsim.analysis.explain.process_finding import AllocatorTotals
from allocsim.analysis.replay import DeviceResult, Oom, Result
from allocsim.analysis.replay.capacity import recorded_failure
from allocsim.analysis.replay.inspection import NO_STACK, Inspection, inspect
from allocsim.analysis.replay.summary import about_caught, grows, headline
from allocsim.analysis.tune import tune
from allocsim.errors import InputError
from allocsim.models.gpus import Gpu
from allocsim.models.ledger import Ledger, meanings
from allocsim.trace.growth import NOTABLE_GROWTH

_NOTABLE_SHARE = 0.1
_NOTABLE_SIZE = GiB // 4
_FRAMEWORKS = {"torch": "pytorch", "cupy": "cupy", "none": "rmm"}


def totals_of(device: DeviceResult) -> AllocatorTotals:
    ledger = device.oom_or_peak_ledger
    lines = tuple(
        AccountLine(sign, name, getattr(ledger, name), meaning)
        for sign, name, meaning in meanings(ledger)
    )
    return AllocatorTotals(device.device, ledger.allocated, ledger.reserved, lines)


def of_device(result: Result, device: DeviceResult, gpu: Gpu | None, may_tune: bool) -> Finding:
    oom, totals = device.oom, totals_of(device)
    inspection = inspect(result.trace, device)
    subject = result.subject(device)
    cause = device.verdict.cause
    arithmetic: tuple[str, ...] = ()
    if oom:
        verb = "would fail" if device.what_if else "failed"
        live = _rounded(oom.ledger.requested)
        failed = f"{subject} {verb} a {_rounded(oom.requested)} request with {live} live."
        verdict = " ".join((failed, _why(device, oom), *about_caught(device.verdict)))
        arithmetic = tuple(_sums(device, oom))
    elif cause or (device.capacity and len(device.trace.requests)):
        verdict = " ".join((headline(result, device), *_at_the_peak("It", device)))
    else:
        verdict = " ".join(_at_the_peak(subject, device))
    if (growth := sum(each.per_step for each in inspection.growth)) and cause != "leak":
        verdict += f" It grows by {format_size(growth)} a step{_place(', most at', inspection)}."

    ledger = device.oom_or_peak_ledger
    wants_setting = cause == "fragmentation" or (
        cause is None and _is_notable(_idle(ledger), ledger)
    )
    steps = [*_next_steps(cause, inspection)]
    if wants_setting and may_tune:
        steps += _setting_that_helps(result, device, gpu)
    card, known = device.trace.card, device.machine.gpu
    figures = MemoryFigures(
        _FRAMEWORKS.get(result.trace.allocator),
        device=device.device,
        requested=oom.requested if oom else None,
        total=card.total if card else known.total if known else None,
        free=_free_at_failure(device),
        allocated=ledger.allocated,
        reserved=ledger.reserved,
        process=device.measured_nvidia_smi,
    )
    account = Account("At the OOM" if oom else "At the peak", totals.lines)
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
    device_trace = device.trace
    if device.oom is None or device.what_if:
        return None
    if failure := recorded_failure(device_trace):
        return failure[2]
    return device_trace.totals.free_at_failure if device_trace.totals else None


def _sums(device: DeviceResult, oom: Oom) -> Iterator[str]:
    live, limit = oom.ledger.requested, oom.limit or device.verdict.limit
    if limit is None or (device.verdict.cause == "memory_fraction" and oom.limit is None):
        return
    yield (
        f"{format_size(live)} live + {format_size(oom.requested)} requested = "
        f"{format_size(live + oom.requested)}, against room for {format_size(limit)}."
    )
    if oom.needed > live + oom.requested > limit:
        yield f"At their highest the tensors come to {format_size(oom.needed)}."


def _why(device: DeviceResult, oom: Oom) -> str:
    """The verdict's cause, in words."""
    limit, card, gpu = oom.limit or device.verdict.limit, device.trace.card, device.machine.gpu
    match device.verdict.cause:
        case "memory_fraction" if oom.limit is None:
            free = format_size(_free_at_failure(device) or 0)
            return f"The card had {free} free, so a memory fraction most likely refused it."
        case "memory_fraction":
            return "This is not fragmentation: a memory fraction sets the limit."
        case "absurd_request":
            return "That is far more than all the room that there was."
        case "non_torch_memory" if card and card.context:
            return f"This process holds {format_size(card.context)} outside its allocator."
        case "other_process" if gpu and gpu.capacity and limit:
            taken = format_size(gpu.capacity - limit)
            return f"That fits an empty card, and {taken} of this one was taken."
        case "too_big" if limit and oom.ledger.requested + oom.requested > limit:
            return "This is not fragmentation: the tensors don't fit, whatever the allocator does."
        case "too_big" if oom.is_too_big:
            whole = format_size(oom.needed)
            return f"Later on the tensors alone come to {whole}, so no allocator setting can help."
        case "too_big":
            return "The card is full, and too little of it is idle for a setting to help."
        case "leak" if device.verdict.leak:
            return f"It {grows(device.verdict.leak)}."
        case "fragmentation":
            waste = format_size(oom.ledger.committed - oom.ledger.requested)
            return f"This is fragmentation: {waste} more was held, and could not serve it."
    if limit is None:
        return "The trace doesn't say how much room there was; --gpu would."
    return "That fits an empty card, and the trace doesn't say what was free."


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
    if cause == "leak" or sum(each.per_step for each in inspection.growth) >= NOTABLE_GROWTH:
        left = None if cause == "leak" else inspection.steps_left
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
    if cause == "non_torch_memory":
        yield "Look for what allocates outside PyTorch: NCCL, CUDA graphs or another framework."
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
