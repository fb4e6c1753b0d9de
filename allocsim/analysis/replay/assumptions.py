"""Whatever makes an answer less than exact, in sentences."""

from collections.abc import Iterator
from dataclasses import replace

from allocsim import _core
from allocsim._util.sizes import format_size
from allocsim._util.text import count_of
from allocsim.analysis.replay.capacity import CapacityAtOom
from allocsim.analysis.replay.what_if import Simulation, WhatIf
from allocsim.models.allocators.torch.reproduction import Reproduction, hides_pools
from allocsim.models.gpus import Machine
from allocsim.models.gpus.catalog import shipped_profile
from allocsim.trace import DeviceTrace, OnFailure, Op, Totals, Trace, new_rows

AMPERE = 8.0  # Its compute capability.


def about_settings(trace: Trace) -> Iterator[str]:
    if trace.conf_is_guess:
        yield "The trace doesn't record its settings; those shown are assumed."


def about_start(device_trace: DeviceTrace) -> Iterator[str]:
    if device_trace.start.reserved == 0:
        return
    if device_trace.recording is None:
        yield (
            f"The log began late, with {format_size(device_trace.start.reserved)} "
            "already allocated; "
            "any earlier peak is unknown."
        )
    elif len(device_trace.requests) == 0:
        yield "The snapshot has segments and no events, so it shows one moment and not the peak."
    else:
        yield (
            f"The recording began late or wrapped, with {format_size(device_trace.start.reserved)} "
            "already reserved; any earlier peak is unknown."
        )


def about_recording(device_trace: DeviceTrace, known: Reproduction | None) -> Iterator[str]:
    """What is in doubt however the recording is replayed."""
    yield from about_start(device_trace)
    yield from device_trace.assumptions
    calls = device_trace.recording.calls if device_trace.recording else new_rows("call")
    settled = known.comparison.emptied_before if known else ()
    if guessed := len(set(calls["request"][calls["guessed"]].tolist()).difference(settled)):
        yield (
            f"The cause of {count_of(guessed, 'release')} of memory is unknown: "
            "a retry is assumed, and not empty_cache()."
        )
    if len(device_trace.ooms):
        event = device_trace.requests["event"][device_trace.ooms[-1]]
        yield (
            f"The recording ran out of memory at event {event:,}. What the program would have "
            "asked for after that OOM is unknown, so it may need more."
        )


def about_totals(totals: Totals, machine: Machine) -> Iterator[str]:
    calls = totals.segment_calls
    yield from machine.assumptions_about(calls["size"][calls["op"] == Op.ALLOC])


def about_unchecked_steps(comparison: _core.Comparison) -> Iterator[str]:
    if comparison.collections:
        yield (
            f"{count_of(comparison.collections, 'garbage collection')} followed the recording, "
            "as a snapshot doesn't give the card's size. Some may really have been retries."
        )
    if comparison.reservation_changes:
        yield (
            f"For {count_of(comparison.reservation_changes, 'allocation')} the recording chose "
            "which expandable segment grew, as a snapshot doesn't give their sizes."
        )


def about_hidden_pools(
    trace: Trace, device_trace: DeviceTrace, comparison: _core.Comparison
) -> Iterator[str]:
    if comparison.differences and hides_pools(trace, device_trace):
        yield (
            "Before torch 2.12 events don't name their pool, so a CUDA graph's pool or a MemPool "
            "that was gone by the snapshot is taken for the default pool."
        )


def about_differences(comparison: _core.Comparison) -> Iterator[str]:
    if comparison.differences:
        yield (
            f"The model differs from the recording in {count_of(comparison.differences, 'step')}, "
            "which 'allocsim verify' shows. The recording's choices were followed."
        )


def about_poor_match(comparison: _core.Comparison) -> Iterator[str]:
    if comparison.differences:
        yield "The model doesn't match this recording exactly; 'allocsim verify' shows where."


def about_capacity_at_oom(at_oom: CapacityAtOom | None, is_capacity: bool = False) -> Iterator[str]:
    if at_oom and is_capacity:
        yield f"The capacity, {format_size(at_oom.size)}, is taken from the recording's OOM."
    if at_oom and at_oom.unused:
        yield (
            f"The device had {format_size(at_oom.unused)} free at the recorded OOM, so a memory "
            "fraction or another process set the limit. It is estimated from what was reserved."
        )


def about_requests(device_trace: DeviceTrace, start_was_rebuilt: bool) -> Iterator[str]:
    """What a what-if replay has to suppose about the program."""
    if start_was_rebuilt:
        yield "The starting blocks were allocated afresh, so earlier fragmentation is lost."
    if device_trace.count(Op.EMPTY_CACHE) > device_trace.count(Op.BEGIN_CAPTURE):
        is_recorded = device_trace.recording is not None or device_trace.totals is not None
        if is_recorded and not device_trace.has_every_empty_cache:
            yield "An empty_cache() that released nothing leaves no event, and would be missed."
    if device_trace.recording is None:
        return
    if device_trace.count(Op.BEGIN_CAPTURE):
        yield (
            "CUDA graph captures, and the empty_cache() before each, are inferred from the private "
            "pools. A pool lives until the recording shows its memory released."
        )
    elif len(device_trace.pools) > 1:
        yield "A private pool lives until the recording shows its memory released."
    if forced := device_trace.recording.forced_completions:
        yield (
            f"A recorded retry cut short {count_of(forced, 'delayed free')}; "
            "each is assumed to wait as long as the others did."
        )
    elif device_trace.count(Op.FREE_LATER):
        yield "Delayed frees complete when they did in the recording; on a GPU their timing varies."


def about_ties(cause: str, run: Simulation, reversed_run: Simulation) -> str:
    outcome, reserved = run.outcome, reversed_run.outcome.peaks.usage.reserved
    if bool(run.ooms) != bool(reversed_run.ooms):
        effect = "the job fits" if run.ooms else "the job runs out of memory"
    elif reserved == outcome.peaks.usage.reserved:
        effect = "peak reserved is the same"
    else:
        effect = f"peak reserved is {format_size(reserved)}"
    return f"{cause} ({outcome.address_ties:,} here). With the addresses' order reversed, {effect}."


def about_context(what_if: WhatIf, run: Simulation) -> Iterator[str]:
    """The room on a known card is an estimate, which matters when the job comes close to it."""
    machine = what_if.machine
    if machine.capacity_range is None or what_if.model.limit(machine) != machine.capacity:
        return
    least, most = machine.capacity_range.low, machine.capacity_range.high
    if least == most:
        return
    bounds = (
        f"The card's room is {format_size(least)} to {format_size(most)}, depending on the context"
    )
    outcome, failed = run.outcome, bool(run.ooms)
    if not (failed or outcome.counters["num_alloc_retries"] or outcome.peaks.committed > least):
        return
    other = replace(what_if, machine=replace(machine, capacity=most if failed else least)).run()
    if bool(other.ooms) != failed:
        effect = "the most, the job fits" if failed else "the least, the job runs out of memory"
        yield f"{bounds}. With {effect}."
    elif not failed:
        yield f"{bounds}. The job fits at both ends, and its peak may differ."


def about_unnamed_card(
    device_trace: DeviceTrace, machine: Machine, at_oom: CapacityAtOom | None
) -> Iterator[str]:
    """For a what-if on a card with more room than the recording had at its OOM."""
    if device_trace.card or not (
        at_oom and machine.gpu and machine.capacity_range and len(device_trace.ooms)
    ):
        return
    if (lacking := machine.capacity_range.expected - at_oom.size) > 0:
        yield (
            f"The trace names no card, and had room for {format_size(at_oom.size)}. If it was made "
            f"on the {machine.gpu.name} too, then other processes, NCCL or a memory fraction took "
            f"{format_size(lacking)}, and may do so again."
        )


def about_workspaces(run: Simulation, what_if: bool) -> Iterator[str]:
    if refused := run.failures(OnFailure.FALL_BACK):
        largest = format_size(max(run.request_at(failure.request)[1] for failure in refused))
        which = f"{count_of(len(refused), 'cuDNN workspace')} of up to {largest}"
        yield (
            f"PyTorch does without {which}, by picking a slower plan. A trace can't show that "
            "plan's workspace, so it is a guess that it needs none."
            if what_if
            else f"There was no room for {which}. PyTorch caught that, and picked a slower plan."
        )
    device_trace = run.device_trace
    if what_if and len(device_trace.workspaces) and not device_trace.virtual_run:
        for failure in run.failures(OnFailure.STOP):
            asked, *later = run.requests[failure.request :][:2]
            if asked["stack"] == 0 and later and later[0]["block"] == asked["block"]:
                yield (
                    "The failed request has no call stack and is freed at once. It may be a cuDNN "
                    "workspace, which PyTorch can do without; 'allocsim run' would tell."
                )


def about_card(device_trace: DeviceTrace, machine: Machine) -> Iterator[str]:
    """A trace holds the requests of its own card's kernels."""
    own = device_trace.card and shipped_profile(device_trace.card.name, device_trace.card.total)
    gpu = machine.gpu
    if not (own and gpu and own.compute_capability and gpu.compute_capability):
        return
    if (own.compute_capability >= AMPERE) != (gpu.compute_capability >= AMPERE):
        effect = "far more" if gpu.compute_capability < AMPERE else "less"
        yield (
            f"The trace is from the {own.name}, and cards before Ampere lack bf16 and flash "
            f"attention. A job that uses either can need {effect} on the {gpu.name}; "
            "'allocsim run' would show it."
        )


def about_no_limit(trace: Trace, device_trace: DeviceTrace) -> Iterator[str]:
    """For a what-if that has no capacity, although the recording clearly had one."""
    made_room = device_trace.totals is not None and (
        device_trace.totals.retries or device_trace.count(Op.ATTEMPT)
    )
    if device_trace.recording is not None:
        made_room = (
            Op.ALLOC in device_trace.requests["op"][device_trace.recording.releases["request"]]
        )
    if made_room:
        yield (
            "The recorded allocator had to make room, and this what-if has no limit, so their "
            "peaks can't be compared. Give --gpu or --capacity."
        )
    elif any(len(other.ooms) for other in trace.devices):
        yield "This GPU has no limit here: a recorded OOM gives the capacity of its own GPU only."
