"""A replay on one screen: the verdict, the ledger, and what to do."""

from collections.abc import Iterator

from allocsim._util.sizes import GiB, format_size, mebibytes
from allocsim._util.text import count_of
from allocsim.analysis.replay import DeviceResult, Oom, Result
from allocsim.analysis.replay.summary import grows, headline, why_not
from allocsim.models.allocators import TorchModel
from allocsim.reports.ledger_table import ledger_table
from allocsim.reports.terminal import bullets, paragraph
from allocsim.trace import Op

# Idle memory is worth a word when it is this share of what is reserved.
_NOTABLE_IDLE_SHARE = 0.1


def report(result: Result) -> Iterator[str]:
    device = result.worst
    yield from paragraph(headline(result, device))
    yield from paragraph(circumstances(result, device))
    yield ""
    columns = {"at peak": device.ledger} | ({"at OOM": device.oom.ledger} if device.oom else {})
    context = result.gpu.context if result.gpu else None
    yield from ledger_table(columns, context, torch=result.model.to_dict()["torch"] is not None)
    if measured := " ".join(measurements(device)):
        yield from ("", *paragraph(measured))
    if words := " ".join(advice(result, device)):
        yield from ("", *paragraph(words))
    others = [other for other in result.devices if other is not device]
    yield from bullets("Other GPUs (--device N shows one in full):", map(summary, others))
    yield from bullets("Not exact:", device.assumptions)


def circumstances(result: Result, device: DeviceResult) -> str:
    totals = None if device.what_if else device.trace.totals
    facts = [
        totals.source if totals else result.model.describe(),
        count_of(device.trace.count(Op.ALLOC), "allocation"),
    ]
    if device.retries:
        facts.append(count_of(device.retries, "retry"))
    origin = "On the virtual GPU" if device.trace.virtual_run else "As recorded"
    return f"{'What-if' if device.what_if else origin}: {', '.join(facts)}."


def measurements(device: DeviceResult) -> Iterator[str]:
    """What was read while the trace was recorded, to set beside the prediction."""
    card, measured = device.trace.card, device.measured_nvidia_smi
    if card and measured is not None:
        figure = "the whole card rose by" if card.is_whole_cards_change else "nvidia-smi peaked at"
        yield f"Measured in the recording, on the {card.name}: {figure} {mebibytes(measured)}."
        if card.context is not None:
            yield f"Of that, {mebibytes(card.context)} lay outside the allocator."
    if device.what_if and device.trace.totals:
        reserved = int(device.trace.totals.states["reserved"].max())
        yield f"As recorded, reserved memory peaked at {format_size(reserved)}."


def summary(device: DeviceResult) -> str:
    if device.oom:
        size = format_size(device.oom.requested)
        return (
            f"GPU {device.device}: out of memory at event {device.oom.event:,}, asking for {size}"
        )
    if not device.verdict.fits:
        return why_not(f"GPU {device.device}", device.verdict, device.what_if)
    allocated, reserved = format_size(device.peak.allocated), format_size(device.peak.reserved)
    caveat = ", with no limit" if device.what_if and device.capacity is None else ""
    return f"GPU {device.device}: peaks at {allocated} allocated and {reserved} reserved{caveat}"


def advice(result: Result, device: DeviceResult) -> Iterator[str]:
    ledger, verdict = device.ledger, device.verdict
    if leak := verdict.leak:
        if verdict.fits:
            left = count_of(leak.steps_left, "more step")
            yield f"It {grows(leak)}, and has room for at most {left}."
        yield "Find what keeps those tensors: a list, or a loss that is summed without detach()."
        if verdict.failure == "leak" and device.trace.virtual_run and not leak.planned_steps:
            yield "If the job is shorter or the growth has a bound, 'run --steps 0' shows that."
    if device.oom:
        yield from _advice_after(device.oom, result, device)
    elif verdict.failure == "rejected":
        yield "Run it without throw_on_cudamalloc_oom, to get a trace that has the request."
    elif verdict.failure == "nccl":
        yield "Set up the process groups before the model is loaded, or call empty_cache() first."
    elif verdict.failure == "spilled":
        yield "Without the spill it would empty its cache or fail; --capacity shows which."
    elif verdict.fits:
        if device.peak.allocated > ledger.allocated:
            yield f"Allocated memory had its own peak, of {format_size(device.peak.allocated)}."
        idle = ledger.stranded + ledger.releasable
        if idle > max(_NOTABLE_IDLE_SHARE * ledger.reserved, GiB / 4):
            yield f"{format_size(idle)} lay idle when reserved memory peaked."
            if _can_expand(result):
                yield "To see if that can shrink, try --conf expandable_segments:True."
    if result.gpu is None:
        yield "Add --gpu NAME for the nvidia-smi figure."


def _advice_after(oom: Oom, result: Result, device: DeviceResult) -> Iterator[str]:
    cause = device.verdict.cause
    if cause == "leak":
        return
    if oom.limit is not None:
        limit = "the memory fraction leaves" if cause == "memory_fraction" else "there is"
        needed, limit = format_size(oom.needed), format_size(oom.limit)
        is_whole = oom.needed > oom.ledger.requested + oom.requested
        what = "At their highest the tensors" if is_whole else "The tensors and the request"
        yield f"{what} come to {needed}, and {limit} room for {limit}."
        if not oom.is_too_big:
            yield "The rest is lost to the ledger's other lines, or to rounding the request up."
        elif cause != "memory_fraction":
            yield "No allocator setting can help."
    if not oom.is_too_big and _can_expand(result):
        yield "Try --conf expandable_segments:True."
    card = result.gpu
    if cause in ("other_process", "non_torch_memory") and card and card.capacity:
        limit = format_size(card.capacity).replace(" ", "")
        yield f"An empty {card.name} has more room: replay the trace with --capacity {limit}."


def _can_expand(result: Result) -> bool:
    model = result.model
    return (
        isinstance(model, TorchModel)
        and model.release >= (2, 1)
        and not model.conf.expandable_segments
    )
