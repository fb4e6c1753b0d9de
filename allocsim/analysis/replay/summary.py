"""A verdict as the notes with which every command, and the page, begins."""

from collections.abc import Iterator

from allocsim._util.notes import (
    Note,
    cause,
    phrase,
    statement,
)
from allocsim.analysis.leak import USUAL_LENGTH
from allocsim.analysis.replay.advice import about_growth
from allocsim.analysis.replay.device_result import DeviceResult
from allocsim.analysis.verdict import Verdict
from allocsim.run_record import VirtualRunInfo

Subject = int | str | None
"""What a note speaks of: a GPU's number, a trace's name, or with None the job."""

_CAUSES = {
    "clock": "verdict.by_clock",
    "chance": "verdict.by_chance",
    "sampling": "verdict.by_sampling",
    "refusal": "verdict.by_refusal",
}
_STOPPED = {
    "too_long": "verdict.too_long",
    "time_limit": "verdict.stopped_by_time_limit",
    "interrupt": "verdict.stopped_by_interrupt",
}


def summary_of(device: DeviceResult, subject: Subject) -> Iterator[Note]:
    verdict, device_trace, amounts = device.verdict, device.trace, amounts_of(device)
    if not verdict.fits:
        yield from why_not(verdict, subject, device.what_if)
        if (run := device_trace.virtual_run) and (lines := run.unsure_lines):
            yield statement("verdict.unsure_failure", lines=lines)
    elif verdict.coverage == "moment" and not (device.peak.reserved or device_trace.virtual_run):
        yield statement("verdict.empty")
    elif verdict.coverage == "moment" and not device.what_if:
        yield statement("verdict.moment", subject=subject, amounts=amounts)
    elif verdict.coverage == "moment" and not device_trace.virtual_run:
        fits = fits_where(device) if device.capacity else None
        yield statement("verdict.moment_replayed", amounts=amounts, fits=fits)
    elif device.capacity is None:
        tensors = device_trace.peak_requested
        is_late = verdict.coverage == "late"
        yield statement(
            "verdict.peak",
            subject=subject,
            amounts=amounts,
            tensors=tensors,
            is_late=is_late,
            has_workspaces=len(device_trace.workspaces) > 0,
        )
    elif verdict.coverage == "to_oom":
        yield statement(
            "verdict.past_oom",
            subject=subject,
            card=verdict.card if device.machine.capacity_range else None,
            amounts=amounts,
            ends_there=device_trace.ends_at_oom or not len(device_trace.ooms),
        )
    else:
        code = "verdict.fits"
        if verdict.coverage == "no_training":
            code = "verdict.no_training" if device_trace.recording else "verdict.program_fits"
        elif verdict.coverage == "whole" and device_trace.virtual_run and subject is None:
            code = "verdict.whole_job_fits"
        fits = fits_where(device, _how_far(device))
        yield statement(code, subject=subject, fits=fits, amounts=amounts)
        if device_trace.virtual_run:
            yield from _what_is_left_out(device_trace.virtual_run, not device_trace.recording)


def limits_of(device: DeviceResult) -> Iterator[Note]:
    """Why the whole job may need more than a replay of it that fits."""
    verdict, run = device.verdict, device.trace.virtual_run
    if verdict.fits and (how_far := _how_far(device)) and verdict.coverage != "to_oom":
        yield statement("verdict.holds_only", how_far=how_far)
        yield from _what_is_left_out(run, not device.trace.recording) if run else ()
    yield from about_growth(verdict)


def _what_is_left_out(run: VirtualRunInfo, is_native: bool) -> Iterator[Note]:
    if run.is_shortened:
        yield statement("verdict.shortened")
    elif run.stop_reason in _STOPPED:
        yield statement(_STOPPED[run.stop_reason], steps=run.steps or is_native)
    for loop in run.shortened:
        if (loop.is_uneven or loop.keeps_length) and loop.seen < (loop.length or loop.seen + 1):
            share = loop.seen / loop.length if loop.length else None
            yield statement(
                "verdict.unseen_data",
                place=loop.place,
                seen=loop.seen,
                share=share,
                differ=loop.is_uneven,
            )
    if run.may_lack_peak:
        yield statement("verdict.may_lack_peak")
    if run.partial_ranks:
        yield statement("verdict.partial_ranks", ranks=tuple(map(str, run.partial_ranks)))
    if run.unknown_ranks:
        yield statement("verdict.unknown_ranks", ranks=tuple(map(str, run.unknown_ranks)))
    if run.unlike_ranks:
        yield statement("verdict.unlike_ranks", lines=run.unlike_ranks)
    if run.shared:
        yield statement("verdict.shared", names=run.shared)
    if run.all_processes:
        yield statement("verdict.all_processes", size=run.all_processes)
    if run.by_values:
        code = "verdict.read_results" if is_native else "verdict.invented_choice"
        yield statement(code, lines=run.by_values)
    for name, code in _CAUSES.items():
        if lines := run.other_causes.get(name):
            yield statement(code, lines=lines)
    if run.unseen_shards:
        yield statement("verdict.unseen_shards", places=run.unseen_shards)
    if run.invented_exits:
        yield statement("verdict.invented_exit", lines=run.invented_exits)
    if run.not_reached:
        yield statement("verdict.not_reached", lines=run.not_reached)


def amounts_of(device: DeviceResult) -> Note:
    figure, row = device.model.headline_figure, device.nvidia_smi
    size = getattr(device.peak, figure)
    return phrase("verdict.amounts", figure=figure, size=size, nvidia_smi=row and row.expected)


def fits_where(device: DeviceResult, how_far: Note | None = None) -> Note:
    """Such as ``only just fits the T4``."""
    return phrase(
        "verdict.fits_where",
        is_tight=device.verdict.is_tight,
        place=phrase("verdict.place", card=device.verdict.card, capacity=device.capacity),
        how_far=how_far,
        conditions=conditions_of(device),
    )


def conditions_of(device: DeviceResult) -> Note:
    """What a "fits" hinges on, as the end of its sentence."""
    hinges = device.hinges_on_workspaces
    risks = {note.code for note in device.notes if note.severity == "warning"}
    return phrase(
        "verdict.conditions",
        falls_back=bool(device.verdict.fallbacks and device.what_if and not hinges),
        hinges=hinges,
        lacks_start="reader.no_totals" in risks,
        older="replay.other_kernels" in risks,
        lacks_flash="replay.lacks_flash" in risks,
        fraction="reader.fraction_changed" in risks and not device.machine.is_recorded,
    )


def _how_far(device: DeviceResult) -> Note | None:
    verdict, run = device.verdict, device.trace.virtual_run
    coverage, steps, planned = verdict.coverage, verdict.steps or None, verdict.planned_steps
    if coverage == "first_steps" and not verdict.is_cut_short:
        return phrase("verdict.first_step" if steps == 1 else "verdict.first_steps", steps=steps)
    if run and coverage not in ("whole", "no_training"):
        if steps and steps == planned:
            return phrase("verdict.in_all_steps", steps=steps)
        return phrase("verdict.as_far_as_it_ran", steps=steps, planned=planned if steps else None)
    may_grow = coverage == "recorded" and verdict.leak
    return phrase("verdict.recorded_part") if coverage in ("late", "moment") or may_grow else None


def why_not(verdict: Verdict, subject: Subject, what_if: bool) -> Iterator[Note]:
    """The notes for a job that does not fit."""
    oom, leak = verdict.oom, verdict.leak
    place = phrase("verdict.place", card=verdict.card, capacity=verdict.limit or 0)
    if oom and oom.event < 0:
        yield cause("verdict.start_too_big", subject=subject)
    elif oom:
        yield cause(
            "verdict.oom",
            subject=subject,
            what_if=what_if,
            event=oom.event,
            requested=oom.requested,
            live=oom.ledger.requested,
        )
        yield from about_caught(verdict)
        if leak:
            yield cause("verdict.grows", growth=leak.growth)
    elif verdict.failure == "rejected":
        yield cause("verdict.rejected", subject=subject)
    elif verdict.failure == "library":
        yield cause("verdict.library", subject=subject, library=verdict.library)
    elif verdict.failure == "refused":
        yield cause("verdict.refused")
    elif verdict.failure == "spilled":
        yield cause("verdict.spilled", subject=subject, place=place)
    elif leak:
        within = leak.steps_left + 1
        yield cause("verdict.leak", subject=subject, place=place, growth=leak.growth, within=within)
        if leak.planned_steps:
            yield statement("verdict.known_length", steps=leak.steps, planned=leak.planned_steps)
        else:
            yield statement("verdict.unknown_length", assumed=USUAL_LENGTH)


def about_caught(verdict: Verdict) -> Iterator[Note]:
    earlier = tuple(oom.requested for oom in verdict.caught if oom is not verdict.oom)
    if len(earlier) < len(verdict.caught):
        yield statement("verdict.last_caught")
    if earlier:
        yield statement("verdict.earlier_caught", count=len(earlier), requested=earlier)
