"""The caveats of a run on the virtual GPU that could change its verdict, or much of its peak."""

from collections.abc import Iterator
from dataclasses import replace

from allocsim._core import UNLIMITED
from allocsim._util.notes import Note, assumption, risk
from allocsim.analysis.replay.capacity import is_own_virtual_card
from allocsim.analysis.replay.device_result import DeviceResult
from allocsim.analysis.replay.workspace_range import WorkspaceRange, workspace_range
from allocsim.models.ledger import Range
from allocsim.run_record import Overhead

_EXACT = 0.03  # Reserved memory gets a range if workspaces can move it by more than this share.
_NOTABLE_SHARE, _NOTABLE_SIZE = 0.1, 256 << 20
_LEAST_PACKING = 0.75  # The share of reserved memory that batches of many lengths may fill.
_TOKENS_SHARE, _MOST_FOR_KERNELS = 0.02, 1 << 30  # Both are guesses.
_WITH_A_SIZE = ("virtual.kept_outputs", "virtual.padding", "virtual.variation")
_EAGER: tuple[Overhead, ...] = ("eager_pytorch", "eager_cublas", "eager_cudnn")


def with_relevant_caveats(device: DeviceResult) -> DeviceResult:
    if device.trace.virtual_run is None:
        return device
    notes = [*device.notes, *_about_context(device)]
    notes = [note for note in notes if _could_matter(note, device)]
    bounds, reserved, shown = workspace_range(device), device.peak.reserved, None
    is_tight = bounds.is_tight if bounds else device.is_tight
    if bounds:
        is_wide = max(bounds.high - reserved, reserved - bounds.low) > _EXACT * reserved
        if is_wide or (is_tight and not device.is_tight):
            notes.append(_about_workspaces(bounds))
            shown = Range(bounds.low, reserved, bounds.high)
    is_tight = device.verdict.fits and (is_tight or _lacks_margin(device))
    verdict = replace(device.verdict, is_tight=is_tight)
    return replace(device, notes=tuple(notes), reserved_range=shown, verdict=verdict)


def _margin(note: Note, device: DeviceResult) -> int:
    """How much more the real job may commit for that reason."""
    peak = device.peak
    match note.code:
        case code if code in _WITH_A_SIZE:
            return int(note.figures["size"])
        case "virtual.packed_kernels":
            return _MOST_FOR_KERNELS
        case "virtual.random_lengths" if "expandable_segments:True" not in device.model.conf:
            return max(int(peak.allocated / _LEAST_PACKING) - peak.committed, 0)
        case "virtual.skipped_tokens":
            return int(_TOKENS_SHARE * peak.reserved)
    return 0


def _lacks_margin(device: DeviceResult) -> bool:
    room = device.machine.capacity_range
    spare = (room.low if room else device.capacity or UNLIMITED) - device.peak.committed
    return sum(_margin(note, device) for note in device.notes) > max(spare, 0)


def _could_matter(note: Note, device: DeviceResult) -> bool:
    reserved, oom = device.peak.reserved, device.oom
    spare = (device.capacity or 0) - device.peak.committed
    notable = max(_NOTABLE_SHARE * reserved, _NOTABLE_SIZE)
    if note.code == "virtual.lag":
        line = device.timeline
        waiting = int(line.awaiting_streams.max(initial=0))
        return waiting > (0 if oom else min(spare, notable))
    if note.code in _WITH_A_SIZE:
        return device.verdict.fits and _lacks_margin(device)
    if note.code == "reader.fraction_changed" and device.mapped_cache:  # vLLM's, in its warm-up.
        return False
    if note.code == "replay.late_start" and (run := device.trace.virtual_run):
        return device.what_if or run.may_lack_peak is not False
    # These say only that the job may need more.
    return device.verdict.fits or note.code not in (
        "virtual.stopped",
        "replay.recorded_oom",
    )


def _about_context(device: DeviceResult) -> Iterator[Note]:
    run, context = device.trace.virtual_run, device.machine.context
    assert run is not None
    if context is None:
        return
    if eager := sum(context.size_of(name).expected for name in _EAGER):
        yield assumption("virtual.eager", size=eager, at_least=run.ran_out is not None)
    card, recording, capacity = device.trace.card, device.trace.recording, device.capacity
    if card and recording and capacity and is_own_virtual_card(device.trace, device.machine):
        growth = (card.capacity or 0) - capacity
        if recording.highest_reserved > capacity and growth > 0:
            yield assumption("virtual.late_context", size=growth)


def _about_workspaces(bounds: WorkspaceRange) -> Note:
    kinds = {kind: kind in bounds.kinds for kind in ("guessed", "fitted", "split", "timed")}
    make = risk if bounds.is_tight or kinds["guessed"] else assumption
    return make("virtual.workspaces", low=bounds.low, high=bounds.high, **kinds)
