"""Whatever makes a replay less than exact."""

from collections.abc import Iterator
from dataclasses import replace

from allocsim._util.notes import (
    Note,
    assumption,
    phrase,
    risk,
)
from allocsim._util.sizes import format_size
from allocsim.analysis.oom import CapacityAtOom
from allocsim.analysis.replay.simulation import Simulation
from allocsim.analysis.replay.what_if import WhatIf
from allocsim.models.allocators.interface import Reproduction
from allocsim.models.gpus import Machine
from allocsim.models.gpus.catalog import shipped_profile
from allocsim.trace import DeviceTrace, OnFailure, Op, Totals, Trace, new_rows

AMPERE = 8.0  # Its compute capability.
_NEAR_THE_PEAK = 0.8


def about_recording(device_trace: DeviceTrace, reproduction: Reproduction | None) -> Iterator[Note]:
    """The assumptions that hold for any replay of this recording."""
    recording = device_trace.recording
    if reserved := device_trace.start.reserved:
        if recording is None:
            yield risk("replay.late_log", allocated=reserved)
        elif not device_trace.has_events:
            yield risk("replay.no_events")
        else:
            yield risk("replay.late_start", reserved=reserved)
    if _ends_while_rising(device_trace):
        yield risk("replay.ends_at_peak")
    yield from device_trace.assumptions
    calls = recording.calls if recording else new_rows("call")
    settled = reproduction.emptied_before if reproduction else ()
    if guessed := set(calls["request"][calls["guessed"]].tolist()).difference(settled):
        yield assumption("replay.release_guessed", count=len(guessed))
    if len(device_trace.ooms):
        event = int(device_trace.requests["event"][device_trace.ooms[-1]])
        yield risk("replay.recorded_oom", event=event)


def about_totals(totals: Totals, machine: Machine) -> Iterator[Note]:
    calls = totals.segment_calls
    return machine.assumptions_about(calls["size"][calls["op"] == Op.ALLOC])


def about_capacity_at_oom(
    at_oom: CapacityAtOom | None, is_capacity: bool = False
) -> Iterator[Note]:
    if at_oom and is_capacity:
        yield assumption("replay.capacity_from_oom", capacity=at_oom.size)
    if at_oom and at_oom.unused:
        yield assumption("replay.limit_estimated", free=at_oom.unused)


def about_requests(device_trace: DeviceTrace, start_was_rebuilt: bool) -> Iterator[Note]:
    """What a what-if has to assume about the program."""
    recording, captures = device_trace.recording, device_trace.count(Op.BEGIN_CAPTURE)
    if start_was_rebuilt:
        yield risk("replay.start_rebuilt")
    may_miss_calls = (recording or device_trace.totals) and not device_trace.has_every_empty_cache
    if may_miss_calls and device_trace.count(Op.EMPTY_CACHE) > captures:
        yield assumption("replay.unseen_empty_cache")
    if recording is None:
        return
    if captures:
        yield assumption("replay.captures_inferred")
    elif len(device_trace.pools) > 1:
        yield assumption("replay.pool_lifetime")
    if recording.forced_completions:
        yield assumption("replay.frees_cut_short", count=recording.forced_completions)
    elif device_trace.count(Op.FREE_LATER):
        yield assumption("replay.delayed_frees")


def about_ties(what_if: WhatIf, simulation: Simulation) -> Iterator[Note]:
    """If addresses broke ties, replays with their order reversed and reports the difference."""
    ties, fits = simulation.outcome.address_ties, not simulation.ooms
    if not ties:
        return
    other = replace(what_if, machine=what_if.machine.with_addresses_reversed()).run()
    reserved, fails = other.outcome.peaks.at_reserved.reserved, bool(other.ooms)
    if fits == fails:
        effect = phrase("replay.then_fails") if fails else phrase("replay.then_fits")
    elif format_size(reserved) == format_size(simulation.outcome.peaks.at_reserved.reserved):
        effect = phrase("replay.same_peak")
    else:
        effect = phrase("replay.other_peak", reserved=reserved)
    note = risk if fits and fails else assumption
    yield note("replay.ties", cause=what_if.model.cause_of_ties, ties=ties, effect=effect)


def about_context(what_if: WhatIf, simulation: Simulation) -> Iterator[Note]:
    """If the result is close, replays at the other end of the context's estimated range."""
    machine, outcome, fits = what_if.machine, simulation.outcome, not simulation.ooms
    if machine.capacity_range is None or what_if.model.limit(machine) != machine.capacity:
        return
    least, most = machine.capacity_range.low, machine.capacity_range.high
    is_close = not fits or outcome.counters["num_alloc_retries"] or outcome.peaks.committed > least
    # Such a run ended at its OOM, so a little more room would only get it past that request.
    is_cut = what_if.device_trace.virtual_run and what_if.device_trace.has_run_out and not fits
    if least == most or not is_close or is_cut:
        return
    other = replace(what_if, machine=replace(machine, capacity=least if fits else most)).run()
    if bool(other.ooms) == fits:
        yield risk("replay.context_decides", least=least, most=most, fits=fits)
    elif fits:
        yield assumption("replay.context_moves_peak", least=least, most=most)


def about_unnamed_card(
    device_trace: DeviceTrace, machine: Machine, at_oom: CapacityAtOom | None
) -> Iterator[Note]:
    """For a what-if on a card with more capacity than the recording had at its OOM."""
    gpu, capacities = machine.gpu, machine.capacity_range
    if device_trace.card or not (at_oom and gpu and capacities and len(device_trace.ooms)):
        return
    if (lacking := capacities.expected - at_oom.size) > 0:
        yield risk("replay.unnamed_card", had=at_oom.size, card=gpu.name, lacking=lacking)


def about_workspaces(simulation: Simulation, what_if: bool) -> Iterator[Note]:
    if refused := simulation.failures(OnFailure.FALL_BACK):
        # A what-if asks only once for each size, so it can't count the requests.
        sizes = {simulation.request_at(failure.request)[1] for failure in refused}
        largest = max(sizes)
        if what_if:
            yield risk("replay.workspace_guessed", count=len(sizes), largest=largest)
        else:
            yield assumption("replay.workspace_refused", count=len(sizes), largest=largest)
    device_trace = simulation.device_trace
    if what_if and len(device_trace.workspaces) and not device_trace.virtual_run:
        for failure in simulation.failures(OnFailure.STOP):
            asked, *later = simulation.requests[failure.request :][:2]
            if asked["stack"] == 0 and later and later[0]["block"] == asked["block"]:
                yield assumption("replay.maybe_workspace")


def about_card(
    trace: Trace, device_trace: DeviceTrace, machine: Machine, fits: bool = True
) -> Iterator[Note]:
    """Warns if another card may run other kernels than the recorded one did."""
    card, gpu = device_trace.card, machine.gpu
    own = card and shipped_profile(card.name, card.total)
    if not (gpu and gpu.compute_capability):
        return
    is_older, recorded = gpu.compute_capability < AMPERE, own.compute_capability if own else None
    is_unnamed = device_trace.recording and not recorded
    is_framework = device_trace.recording or device_trace.totals
    if is_older and not (recorded and recorded < AMPERE) and trace.stacks.shows_flash_attention:
        yield risk("replay.lacks_flash", card=gpu.name)
    elif own and recorded and is_framework and is_older != (recorded < AMPERE):
        note = risk if is_older else assumption
        yield note("replay.other_kernels", own=own.name, card=gpu.name, is_older=is_older)
    elif is_older and fits and is_unnamed and trace.stacks.may_use_attention:
        yield risk("replay.other_kernels", own=None, card=gpu.name, is_older=True)
    if own and recorded and len(device_trace.workspaces) and gpu.compute_capability != recorded:
        yield risk("replay.other_workspaces", own=own.name, card=gpu.name)


def about_no_limit(trace: Trace, device_trace: DeviceTrace) -> Iterator[Note]:
    """For a what-if that has no capacity, although the recording clearly had one."""
    totals, recording = device_trace.totals, device_trace.recording
    has_retried = totals is not None and (totals.retries or device_trace.count(Op.ATTEMPT))
    if recording is not None:
        has_retried = Op.ALLOC in device_trace.requests["op"][recording.releases["request"]]
    if has_retried:
        yield assumption("replay.no_limit")
    elif any(len(other.ooms) for other in trace.devices):
        yield assumption("replay.no_limit_on_this_gpu")


def _ends_while_rising(device_trace: DeviceTrace) -> bool:
    """For a log that began late, and so shows only a stretch of the job."""
    is_a_stretch = device_trace.start.reserved and device_trace.recording is None
    if not (is_a_stretch and device_trace.has_allocations) or device_trace.has_run_out:
        return False
    live = device_trace.live_after_each_request
    return bool(live[-1] - live[0] > _NEAR_THE_PEAK * (live.max() - live[0]))
