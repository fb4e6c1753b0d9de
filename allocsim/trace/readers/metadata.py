"""What ``allocsim record`` and ``allocsim run`` add to a recording, under the key ``allocsim``.

Its keys, with sizes in bytes:
- format: 1
- framework, version, conf, driver: What ran, and under which settings
- virtual: Whether NVML's figures came from the virtual GPU
- sees_every_empty_cache: False under cudnn.benchmark, which empties the cache from C++
- is_complete: Whether the program ran to its end
- played: What the virtual GPU saw, in a trace from allocsim run.
- driver_calls: The process's calls to the driver, or null
- settings: If the program changed the allocator's settings: their whole text at its first
  allocation, and after each change
- devices: For each GPU: name, total, memory_fraction (at the last OOM, or else at the end),
  memory_fraction_changed, rejections by throw_on_cudamalloc_oom, and empty_cache, steps and
  settings_changes, which list the program's next event after each such call. From NVML: the peak
  nvidia_smi, the context and room at that peak, and samples of seconds, this process, the card's
  used and its free.

The keys of played:
- steps, repeated_steps, planned_steps, was_stopped, stop_reason: The steps that the script took,
  those whose work was skipped, the job's length, and why it stopped
- gpus, rank, lag: The options of the run
- communicators, overheads, ran_out: How many NCCL groups it had, how many of each other thing in
  the context at its largest, and which found no room. Stacks, code and pinned memory are counted in
  bytes.
- optional_workspaces, uncertain_workspaces: The sizes of the workspaces that PyTorch can do
  without. For each that a card may size otherwise: its kind and size, and the low and high of a
  card's.
- invented, invented_choices, invented_exits, not_reached: The lines that read a made-up value, at
  which one decided something, that left a loop because of one, and that never ran
- other_causes: The lines among invented_choices that the clock, chance, sampling or a refusal
  decided
- shortened, left_loop, unseen_shards: The loops that were shortened, whether a trainer was told to
  finish, and the loops whose other ranks' data was not seen
- has_uneven_batches, may_lack_peak: Whether a loader's batches differed in size, and whether events
  were lost before they could be saved
- variation: How much more a run may need if chance gives it larger batches
- changes, unpatched, parts, host, serving: What was changed in the libraries and what couldn't be,
  the addresses and sizes of known parts, the host's memory, and vLLM's budget
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Annotated, Any

import msgspec
import numpy as np

from allocsim._inject.record import FORMAT
from allocsim._util.notes import Note, assumption, risk
from allocsim.errors import within
from allocsim.run_record import SERVING_MOST_OUTSIDE, SERVING_OUTSIDE, VirtualRunInfo, Workspace
from allocsim.trace import DeviceTrace, Op, RecordedGpu
from allocsim.trace.readers.markers import with_markers
from allocsim.trace.readers.schema import Address, Amount, PositiveAmount, check_format, convert

_Event = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
_Groups = Annotated[int, msgspec.Meta(ge=0, le=1 << 16)]
_BY_THE_PROGRAM = (Op.ALLOC, Op.ATTEMPT, Op.FREE, Op.FREE_LATER)


class DeviceMetadata(msgspec.Struct):
    device: Amount
    name: str
    total: PositiveAmount
    nvidia_smi: Amount | None = None
    is_whole_cards_change: bool = False
    context: Amount | None = None
    capacity: Amount | None = msgspec.field(default=None, name="room")
    memory_fraction: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0
    memory_fraction_changed: bool = False
    empty_cache: tuple[_Event, ...] = ()
    steps: tuple[_Event, ...] = ()
    settings_changes: tuple[_Event, ...] = ()
    reserved_at_start: Amount = 0
    free_at_failure: Amount | None = None
    rejections: Amount = 0


class Metadata(msgspec.Struct):
    version: str
    conf: str
    devices: list[DeviceMetadata]
    settings: tuple[str, ...] = ()
    virtual: bool = False
    sees_every_empty_cache: bool = False
    is_complete: bool = False
    run: VirtualRunInfo | None = msgspec.field(default=None, name="played")
    driver_calls: Any = None

    def of(self, device: int) -> DeviceMetadata | None:
        return next((each for each in self.devices if each.device == device), None)

    def card(self, own: DeviceMetadata) -> RecordedGpu:
        return RecordedGpu(
            own.name,
            own.total,
            own.nvidia_smi,
            own.is_whole_cards_change,
            own.context,
            own.capacity,
            own.memory_fraction,
            self.virtual,
        )


class _FormerWorkspaces(msgspec.Struct):
    """Release 0.2.0 gave the guessed sizes, and each timed size with a rival's."""

    workspaces: tuple[Amount, ...] = ()
    timed_workspaces: tuple[tuple[Amount, Amount], ...] = ()

    def as_bounds(self) -> tuple[Workspace, ...]:
        return (
            *(Workspace("guessed", size, 0, 4 * size) for size in self.workspaces),
            *(Workspace("timed", pair[0], *sorted(pair)) for pair in self.timed_workspaces),
        )


def read_metadata(content: Any) -> Metadata:
    check_format(content, FORMAT, "this recording")
    with within("allocsim"):
        metadata = convert(content, Metadata)
        if run := metadata.run:
            run.uncertain_workspaces += convert(content["played"], _FormerWorkspaces).as_bounds()
            # The record is shared with the user's Python, so its types carry no bounds.
            convert(run.communicators, _Groups)
            counts = run.steps, run.planned_steps or 0, run.gpus, run.rank, run.lag
            bounds = (n for w in run.uncertain_workspaces for n in (w.size, w.low, w.high))
            sizes = *bounds, *run.optional_workspaces, *run.overheads.values()
            convert([*counts, *sizes], list[Amount])
            convert(list(chain(*run.parts.values())), list[tuple[Address, Amount]])
        return metadata


def with_metadata(device_trace: DeviceTrace, metadata: Metadata) -> DeviceTrace:
    """A snapshot's GPU, with all that the metadata says of it."""
    card, notes, run = None, [], None
    if own := metadata.of(device_trace.device):
        assert device_trace.recording is not None
        card = metadata.card(own)
        if own.memory_fraction_changed:
            if device_trace.recording.highest_reserved > card.memory_fraction * card.total:
                card = replace(card, memory_fraction=1.0)
            notes.append(risk("reader.fraction_changed", fraction=card.memory_fraction))
        device_trace = _with_empty_cache(device_trace, own.empty_cache)
        if metadata.settings[1:]:
            events = np.sort(own.settings_changes[: len(metadata.settings) - 1])
            device_trace = with_markers(device_trace, Op.CONFIGURE, events)
            device_trace = replace(device_trace, settings=metadata.settings)
        steps = own.steps if metadata.run else own.steps or device_trace.step_ends
        device_trace = replace(device_trace, step_ends=steps, rejections=own.rejections)
    if metadata.run:
        overheads = {**metadata.run.overheads, "communicators": metadata.run.communicators}
        run = replace(metadata.run, overheads=overheads)
        notes += _about_virtual_run(run, device_trace)
    return replace(
        device_trace,
        card=card,
        virtual_run=run,
        is_complete=metadata.is_complete,
        assumptions=tuple(notes),
        has_every_empty_cache=metadata.sees_every_empty_cache,
    )


def _with_empty_cache(device_trace: DeviceTrace, next_events: tuple[int, ...]) -> DeviceTrace:
    """Adds the calls that released nothing, and so left no event in the snapshot."""
    requests = device_trace.requests
    events = np.unique(np.array(next_events, np.int64))
    by_program = np.flatnonzero(np.isin(requests["op"], _BY_THE_PROGRAM))
    # Each call lies between two of the program's requests, and may already be known from there.
    gaps = np.searchsorted(requests["event"][by_program], events)
    known = np.searchsorted(by_program, np.flatnonzero(requests["op"] == Op.EMPTY_CACHE))
    events = events[~np.isin(gaps, known)]
    return with_markers(device_trace, Op.EMPTY_CACHE, events)


def _about_virtual_run(run: VirtualRunInfo, device_trace: DeviceTrace) -> Iterator[Note]:
    if run.was_stopped and run.stop_reason in (None, "steps", "gathered"):
        yield risk("virtual.stopped", steps=run.steps)
    if "change.generation" in run.changes:
        yield assumption("virtual.skipped_tokens")
    if isinstance(batches := run.changes.get("change.random_lengths", {}).get("batches"), int):
        yield risk("virtual.random_lengths", batches=batches)
    elif run.variation:
        yield risk("virtual.variation", size=run.variation)
    if isinstance(size := run.changes.get("change.outputs_dropped", {}).get("size"), int):
        # One step's are still held while the next makes its own, and each takes a segment.
        yield risk("virtual.kept_outputs", size=2 * size)
    if isinstance(size := run.changes.get("change.no_padding", {}).get("size"), int):
        yield risk("virtual.padding", size=size)
    if "change.packed_kernels" in run.changes:
        yield risk("virtual.packed_kernels")
    if run.serving:
        yield risk("virtual.serving", outside=SERVING_OUTSIDE, most=SERVING_MOST_OUTSIDE)
    if device_trace.count(Op.FREE_LATER):
        yield assumption("virtual.lag", launches=run.lag)
    if lines := run.invented.get("chosen"):
        yield assumption("virtual.chosen", lines=lines)
    if lines := run.invented.get("guessed"):
        yield risk("virtual.guessed", lines=lines)
    if lines := run.invented.get("highest"):
        yield assumption("virtual.highest", lines=lines)
    if lines := run.invented.get("zero"):
        yield risk("virtual.zero", lines=lines)
