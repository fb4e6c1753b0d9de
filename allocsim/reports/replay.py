"""A replay on one screen: the verdict, the ledger, and what to do."""

from collections.abc import Iterable, Iterator

from allocsim._util.notes import sentences
from allocsim._util.sizes import format_size, mebibytes
from allocsim._util.text import count_of
from allocsim.analysis.replay import DeviceResult, Result
from allocsim.analysis.replay.summary import why_not
from allocsim.reports.ledger_table import ledger_table
from allocsim.reports.terminal import bullets, paragraph, prose
from allocsim.trace import Op


def report(result: Result) -> Iterator[str]:
    device = result.worst
    yield from paragraph(prose(result.summary))
    yield from paragraph(circumstances(result, device))
    yield from ("", *ledger(result))
    if measured := " ".join(measurements(device)):
        yield from ("", *paragraph(measured))
    if words := prose(result.advice):
        yield from ("", *paragraph(words))
    others = [other for other in result.devices if other is not device]
    yield from bullets("Other GPUs (--device N shows one in full):", map(in_brief, others))
    yield from bullets("Not exact:", device.assumptions)


def ledger(result: Result) -> Iterable[str]:
    return ledger_table(result.worst, result.worst.machine.context)


def circumstances(result: Result, device: DeviceResult) -> str:
    totals = None if device.what_if else device.trace.totals
    facts = [totals.source if totals and not result.model.conf else result.model.describe()]
    if not totals:  # A reader of totals may add blocks that the file doesn't list.
        facts.append(count_of(device.trace.count(Op.ALLOC), "allocation"))
    trace = result.trace
    if trace.release and trace.oldest_release and not device.what_if:  # They write the same file.
        facts[0] = facts[0].replace(trace.release, f"{trace.oldest_release} to {trace.release}", 1)
    if changes := device.trace.count(Op.CONFIGURE):
        facts.insert(1, f"{count_of(changes, 'change')} of settings")
    if device.retries:
        facts.append(count_of(device.retries, "retry"))
    origin = "On the virtual GPU" if device.trace.virtual_run else "As recorded"
    is_own = result.trace.stacks.is_native and result.model.name == result.trace.allocator
    card, gpu = device.trace.card, device.machine.gpu
    is_own = is_own and (device.machine.is_recorded or bool(card and gpu and card.name == gpu.name))
    first = f"{'What-if' if device.what_if and not is_own else origin}: {', '.join(facts)}."
    return " ".join([first, *sentences(device.notes, "statement")])


def measurements(device: DeviceResult) -> Iterator[str]:
    """What was read while the trace was recorded, to set beside the prediction."""
    card, measured = device.trace.card, device.measured_nvidia_smi
    if card and measured is not None:
        figure = "the whole card rose by" if card.is_whole_cards_change else "nvidia-smi peaked at"
        yield f"Measured in the recording, on the {card.name}: {figure} {mebibytes(measured)}."
        if card.context is not None and not (
            device.machine.context and device.machine.context.reading
        ):
            yield f"Of that, {mebibytes(card.context)} lay outside the allocator."
    totals, recording = device.trace.totals, device.trace.recording
    # The replay lays out the starting blocks afresh, so it may reserve much less.
    late = recording.highest_reserved if recording and device.trace.start.reserved else 0
    if device.what_if and (reserved := int(totals.states["reserved"].max()) if totals else late):
        was = "peaked at" if device.trace.has_events else "was"
        yield f"As recorded, reserved memory {was} {format_size(reserved)}."


def in_brief(device: DeviceResult, name: str | None = None) -> str:
    name = name or f"GPU {device.device}"
    if device.oom and device.oom.event >= 0:
        size = format_size(device.oom.requested)
        return f"{name}: out of memory at event {device.oom.event:,}, asking for {size}"
    if not device.verdict.fits:
        return prose(why_not(device.verdict, name, device.what_if))
    allocated, reserved = format_size(device.peak.allocated), format_size(device.peak.reserved)
    caveat = ", with no card to limit it" if device.what_if and device.capacity is None else ""
    has = "peaks at" if device.trace.has_events else "had"
    return f"{name}: {has} {allocated} allocated and {reserved} reserved{caveat}"
