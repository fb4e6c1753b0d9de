"""The finding for one GPU of a trace: at its OOM, or else at its peak."""

import re
from collections.abc import Iterator
from dataclasses import replace

from allocsim._util.notes import (
    Note,
    arithmetic,
    cause,
    next_step,
    phrase,
    statement,
)
from allocsim._util.sizes import format_size
from allocsim.analysis.account import Account, lines_of
from allocsim.analysis.context_lines import lines_up_to_nvidia_smi
from allocsim.analysis.explain.explanation import Finding
from allocsim.analysis.explain.parsers.figures import MemoryFigures
from allocsim.analysis.explain.process_finding import AllocatorTotals
from allocsim.analysis.leak import NOTABLE_GROWTH
from allocsim.analysis.replay import DeviceResult, Oom, Result
from allocsim.analysis.replay.advice import about_pools, after_library, is_notable, over_reserve
from allocsim.analysis.replay.capacity import recorded_failure
from allocsim.analysis.replay.inspection import Inspection, inspect
from allocsim.analysis.replay.summary import Subject, about_caught, summary_of
from allocsim.analysis.tune import tune
from allocsim.analysis.verdict import Cause
from allocsim.errors import InputError
from allocsim.models.gpus import Gpu
from allocsim.trace.attribution import NO_STACK

_TRAINING = re.compile(
    rb"(?m)^<?backward|Backward\w*::apply|autograd::Engine|torch[/\\]optim[/\\]|^step$"
)
_MANY_BLOCKS, _MUCH = 50, 0.15
_NEXT_STEPS: dict[Cause | None, Note] = {
    "memory_fraction": next_step("trace.raise_fraction"),
    "other_process": next_step("trace.see_others"),
    "non_torch_memory": next_step("trace.look_outside"),
    "absurd_request": next_step("trace.check_shapes"),
}


def totals_of(device: DeviceResult) -> AllocatorTotals:
    ledger = device.oom_or_peak_ledger
    lines = lines_of(ledger, device.model)
    return AllocatorTotals(device.device, ledger.allocated, ledger.reserved, lines)


def of_device(
    result: Result, device: DeviceResult, gpu: Gpu | None, capacity: int | None
) -> Finding:
    oom, ledger, why = device.oom, device.oom_or_peak_ledger, device.verdict.cause
    is_worst = device is result.worst
    inspection = result.inspection if is_worst else inspect(result.trace, device)
    notes = [*_what_happened(device, result.subject(device)), *_about_growth(why, inspection)]
    if device.verdict.failure == "library":
        notes += after_library(device)
    elif why in _NEXT_STEPS:
        notes += over_reserve(device)[1:] or [_NEXT_STEPS[why]]
    notes += about_pools(device)
    notes += [next_step("trace.no_backward")] * _keeps_unused_activations(
        result, inspection, ledger.requested
    )
    keeps_all = device.model.empty_cache_call is None  # Then a larger pool may get past an OOM.
    if is_worst and (
        why == "fragmentation"
        or (device.oom and keeps_all)
        or (why is None and is_notable(ledger.idle, ledger))
    ):
        notes += _setting_that_helps(result, device, gpu, capacity)
    card = device.trace.card or device.machine.gpu
    figures = MemoryFigures(
        "cuda" if result.trace.stacks.is_native else result.model.framework,
        device=device.device,
        requested=oom.requested if oom else None,
        total=card.total if card else None,
        free=_free_at_failure(device),
        allocated=ledger.allocated,
        reserved=ledger.reserved,
        process=device.measured_nvidia_smi,
    )
    outside = lines_up_to_nvidia_smi(ledger.committed, device.machine.context)
    otherwise = "ledger.at_peak" if device.trace.has_events else "ledger.at_snapshot"
    heading = phrase("ledger.at_oom" if oom else otherwise)
    account = Account(heading, (*totals_of(device).lines, *outside))
    return Finding(figures, why, (*notes, *device.notes), (account,), inspection)


def _keeps_unused_activations(result: Result, inspection: Inspection, live: int) -> bool:
    """Whether forward passes keep many tensors, in a trace that shows no training."""
    names = b"\n".join(result.trace.stacks.strings)
    made = [each for each in inspection.holders if each.file and each.site.endswith(" in forward")]
    is_many = sum(each.blocks for each in made) > _MANY_BLOCKS
    is_much = sum(each.size for each in made) > _MUCH * live
    has_stackless = any(each.site == NO_STACK for each in inspection.holders)
    return is_many and is_much and not (has_stackless or _TRAINING.search(names))


def _what_happened(device: DeviceResult, subject: Subject) -> Iterator[Note]:
    ledger, has_events = device.ledger, device.trace.has_events
    if device.oom and device.oom.event < 0:  # The order of the starting blocks is made up.
        yield from summary_of(device, subject)
        yield arithmetic("trace.highest", needed=device.oom.needed)
        return
    if oom := device.oom:
        yield statement(
            "trace.failed",
            subject=subject,
            what_if=device.what_if,
            requested=oom.requested,
            live=oom.ledger.requested,
        )
        yield _why(device, oom)
        yield from about_caught(device.verdict)
        yield from _sums(device, oom)
        return
    if device.verdict.cause or (device.capacity if has_events else not ledger.reserved):
        yield from summary_of(device, subject)
        subject = "It"
    yield statement(
        "trace.peak",
        subject=subject,
        has_events=has_events,
        is_late=device.verdict.coverage == "late" and subject != "It",
        what_if=device.what_if,
        reserved=ledger.reserved,
        allocated=ledger.allocated,
    )
    if is_notable(ledger.stranded, ledger):
        yield statement("trace.stranded", size=ledger.stranded)
    if is_notable(ledger.releasable, ledger):
        yield statement("trace.releasable", size=ledger.releasable)
    if is_notable(ledger.unclassified, ledger):
        yield statement("trace.unclassified", size=ledger.unclassified)
    own_peak = max(device.peak.allocated, ledger.allocated)
    if format_size(own_peak) != format_size(ledger.allocated):
        yield statement("trace.own_peak", size=own_peak)
    yield from device.model.remarks(device.peak, device.machine)


def _free_at_failure(device: DeviceResult) -> int | None:
    if device.oom is None or device.what_if:
        return None
    if failure := recorded_failure(device.trace):
        return failure[2]
    return device.trace.totals.free_at_failure if device.trace.totals else None


def _sums(device: DeviceResult, oom: Oom) -> Iterator[Note]:
    live, limit = oom.ledger.requested, oom.limit or device.verdict.limit
    if limit is None or (device.verdict.cause == "memory_fraction" and oom.limit is None):
        return
    both = live + oom.requested
    yield arithmetic("trace.sum", live=live, requested=oom.requested, sum=both, limit=limit)
    if both <= limit:
        yield arithmetic("advice.rest_is_lost")
    if oom.needed > max(both, limit):
        yield arithmetic("trace.highest", needed=oom.needed)


def _why(device: DeviceResult, oom: Oom) -> Note:
    """The verdict's cause, with the figures that show it."""
    limit, card, gpu = oom.limit or device.verdict.limit, device.trace.card, device.machine.gpu
    match device.verdict.cause:
        case "memory_fraction" if over := over_reserve(device):
            return over[0]
        case "memory_fraction" if oom.limit is None:
            return cause("trace.fraction_likely", free=_free_at_failure(device) or 0)
        case "memory_fraction":
            return cause("trace.fraction")
        case "absurd_request":
            return cause("trace.absurd")
        case "non_torch_memory" if card and card.context:
            return cause("trace.outside_allocator", size=card.context)
        case "other_process" if gpu and gpu.capacity and limit:
            return cause("trace.card_was_shared", taken=gpu.capacity - limit)
        case "too_big" if limit and oom.ledger.requested + oom.requested > limit:
            return cause("trace.tensors_too_big")
        case "too_big" if oom.is_too_big:
            return cause("trace.too_big_later", needed=oom.needed)
        case "too_big":
            return cause("trace.little_idle")
        case "leak" if device.verdict.leak:
            return cause("verdict.grows", growth=device.verdict.leak.growth)
        case "fragmentation":
            return cause("trace.fragmentation", waste=oom.ledger.committed - oom.ledger.requested)
    return cause("trace.capacity_unknown" if limit is None else "trace.free_unknown")


def _about_growth(why: Cause | None, inspection: Inspection) -> Iterator[Note]:
    """The notes on growing memory, with the advice to find it before shrinking the job."""
    per_step = sum(each.per_step for each in inspection.growth)
    site = next((each.site for each in inspection.growth[:1] if each.file), None)
    is_firm, is_large = inspection.steps_are_firm, per_step >= NOTABLE_GROWTH
    if per_step and why != "leak":
        yield statement("trace.grows", per_step=per_step, site=site, is_firm=is_firm)
    if why == "leak" or is_large:
        left = None if why == "leak" or not is_firm else inspection.steps_left
        within = None if left is None else left + 1
        yield next_step("trace.find_leak", site=site, within=within, is_firm=is_firm)
    if why == "too_big" and not (is_large and is_firm):
        yield next_step("trace.shrink")


def _setting_that_helps(
    result: Result, device: DeviceResult, gpu: Gpu | None, capacity: int | None
) -> Iterator[Note]:
    gpu = gpu if device.what_if or not device.model.empty_cache_call else None
    try:
        # A pool's size is set for all GPUs at once.
        only = device.device if device.model.empty_cache_call or not result.devices[1:] else None
        tuning = tune(result.trace, device=only, gpu=gpu, capacity=capacity)
    except InputError:
        return  # Its allocator has no settings, or it has no events.
    line, worst = tuning.shell_line, tuning.worst
    if tuning.is_already_best or not tuning.passes:
        yield next_step("trace.no_setting_found")
    elif line and (device.oom or worst.has_recorded_oom):
        code = "trace.setting_gets_past" if worst.has_recorded_oom else "trace.setting_fits"
        yield next_step(code, shell_line=line)
    elif (limit := worst.under(tuning.conf or "").limit) is not None:
        yield next_step("trace.smallest_pool", shell_line=line, size=limit, by_card=line is None)
    else:
        before, after = worst.present.needs, worst.candidates[0].needs
        yield next_step("trace.setting_cuts_need", shell_line=line, before=before, after=after)
    if line:
        yield from (
            replace(note, kind="assumption")
            for note in tuning.notes
            if note.code == "torch.needs_release"
        )
