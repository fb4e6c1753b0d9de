"""A program's memory requests: for one GPU, and for the whole file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from allocsim._core import OnFailure, Op
from allocsim._util.notes import Note
from allocsim.errors import InputError
from allocsim.run_record import VirtualRunInfo
from allocsim.trace.overheads import USUAL, Overheads
from allocsim.trace.recorded import InitialState, RecordedGpu, Recording, Totals
from allocsim.trace.rows import Rows, new_rows
from allocsim.trace.stacks import Stacks


@dataclass(frozen=True, eq=False)
class DeviceTrace:
    """What the program did on one GPU."""

    device: int
    requests: Rows
    """Columns ``op``, ``block``, ``size``, ``stream``, ``pool``, ``stack`` and ``event``."""
    pools: Rows = field(default_factory=lambda: new_rows("pool", 1))
    """By number. Pool 0 is the default one, and the rest are private."""
    start: InitialState = field(default_factory=InitialState)
    recording: Recording | None = None
    totals: Totals | None = None
    card: RecordedGpu | None = None
    virtual_run: VirtualRunInfo | None = None
    overheads: Overheads = field(default_factory=lambda: USUAL)
    """What it used that adds to its context."""
    is_complete: bool = True
    """It reaches the end of the program. A snapshot may have been taken at any point."""
    step_ends: tuple[int, ...] = ()
    """For each step that the file marks, the program's next event."""
    workspaces: NDArray[np.uint32] = field(default_factory=lambda: np.zeros(0, np.uint32))
    """The blocks that PyTorch can do without, by choosing another plan for a convolution."""
    settings: tuple[str, ...] = ()
    """If the program changed the allocator's: their text at first, and at each ``CONFIGURE``."""
    pool_limit: int | None = None
    """The most that the allocator was allowed to reserve, where the file says."""
    pool_start: int | None = None
    """The first size of a pool that may be extended to that limit."""
    release_threshold: int = 0
    """How much the program told ``cudaMallocAsync``'s pool to keep at a synchronisation."""
    rejections: int = 0
    """Requests that ``throw_on_cudamalloc_oom`` refused. PyTorch records no event for them."""
    has_every_empty_cache: bool = False
    """Also those calls that released nothing."""
    assumptions: tuple[Note, ...] = ()
    """What the reader had to assume."""
    block_names: Sequence[str] = ()
    """The ids that a plain trace gave its blocks."""
    measured_deltas: Sequence[int | None] = ()
    """For each request, by how much ``cudaMemGetInfo``'s free figure fell, where a trace says."""
    driver_calls: "DeviceTrace | None" = None
    """All of the process's plain and mapped allocations, with what each cost on the card."""
    op_counts: NDArray[np.int64] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        counts = np.bincount(self.requests["op"], minlength=len(Op))
        object.__setattr__(self, "op_counts", counts)

    def has_op(self, *ops: Op) -> NDArray[np.bool_]:
        """For each request, whether it is one of those."""
        found: NDArray[np.bool_] = np.isin(range(len(Op)), ops)[self.requests["op"]]
        return found

    def count(self, op: Op) -> int:
        return int(self.op_counts[op])

    @property
    def sizes(self) -> NDArray[np.int64]:
        """The requested size of every block."""
        allocated = self.requests["size"][self.requests["op"] == Op.ALLOC]
        return np.concatenate([self.start.blocks["requested"], allocated])

    @property
    def is_free(self) -> NDArray[np.bool_]:
        """For each request, whether it frees a block, at once or after another stream's work."""
        return self.has_op(Op.FREE, Op.FREE_LATER)

    @cached_property
    def alloc_events(self) -> Rows:
        """By block, the request that made it. A starting block's has only its size and stack."""
        made = self.requests.compress(self.has_op(Op.ALLOC, Op.ATTEMPT))
        start = self.start.blocks
        alloc_events = new_rows("request", max(len(start), int(made["block"].max(initial=0)) + 1))
        alloc_events["size"][: len(start)], alloc_events["stack"][: len(start)] = (
            start["requested"],
            start["stack"],
        )
        whole = f"V{made.itemsize}"  # NumPy would otherwise copy field by field.
        alloc_events.view(whole)[made["block"]] = made.view(whole)
        alloc_events["block"] = np.arange(len(alloc_events))
        return alloc_events

    @cached_property
    def ooms(self) -> NDArray[np.intp]:
        """The positions of the failed requests whose error reached the program."""
        if not self.count(Op.ATTEMPT):
            return np.zeros(0, np.intp)
        failed = np.flatnonzero(self.requests["op"] == Op.ATTEMPT)
        return failed[~np.isin(self.requests["block"][failed], self.workspaces)]

    @property
    def has_allocations(self) -> bool:
        return self.count(Op.ALLOC) + self.count(Op.ATTEMPT) > 0

    @property
    def has_events(self) -> bool:
        """Without any, it shows one moment of the job."""
        return len(self.requests) > 0

    @property
    def has_every_step(self) -> bool:
        """Whether the program ended, and no loop of it was made to end early."""
        return self.is_complete and not (self.virtual_run and self.virtual_run.is_shortened)

    @property
    def has_run_out(self) -> bool:
        """Whether the allocator, or a library beside it, found no room while it was recorded."""
        return len(self.ooms) > 0 or bool(self.virtual_run and self.virtual_run.ran_out)

    @property
    def ends_at_oom(self) -> bool:
        """Whether the program allocated nothing after its last OOM."""
        return len(self.ooms) > 0 and Op.ALLOC not in self.requests["op"][self.ooms[-1] :]

    @cached_property
    def on_failure(self) -> NDArray[np.uint8]:
        """By block, an ``OnFailure``. Blocks past its end stop the program.

        The program must have caught every OOM but its last.
        """
        caught = self.requests["block"][self.ooms[:-1]]
        length = max(int(blocks.max(initial=0)) for blocks in (caught, self.workspaces)) + 1
        responses = np.full(length, OnFailure.STOP, np.uint8)
        responses[caught], responses[self.workspaces] = OnFailure.CATCH, OnFailure.FALL_BACK
        return responses

    def response_to(self, block: int) -> OnFailure:
        responses = self.on_failure
        return OnFailure(int(responses[block])) if block < len(responses) else OnFailure.STOP

    @property
    def live_after_each_request(self) -> NDArray[np.int64]:
        """The live tensors' bytes after each request. The last OOM counts as if it succeeded."""
        ops, sizes = self.requests["op"], self.requests["size"]
        signs = (ops == Op.ALLOC).astype(np.int8) - self.is_free
        live: NDArray[np.int64] = np.cumsum(signs * sizes) + self.start.requested
        live[self.ooms[-1:]] += sizes[self.ooms[-1:]]
        return live

    @cached_property
    def peak_requested(self) -> int:
        """The most that the live tensors ever come to. No allocator can do with less."""
        live = self.live_after_each_request
        if len(self.workspaces):
            is_workspace = np.isin(self.requests["block"], self.workspaces)
            live = live[~(is_workspace & (self.requests["op"] == Op.ALLOC))]
        return int(live.max(initial=self.start.requested))


@dataclass(frozen=True, eq=False)
class Trace:
    """A program's memory requests, one GPU at a time."""

    devices: tuple[DeviceTrace, ...]
    stacks: Stacks = field(default_factory=Stacks)
    streams: Sequence[str] = ("0",)
    """Each stream's name in the file, by number."""
    allocator: str = "torch"
    """The model of the allocator that served it, or that it gets by default."""
    release: str | None = None
    """The release of the allocator's library, or else the newest that could have written this."""
    oldest_release: str | None = None
    """The oldest release that could have written this, where that is another."""
    conf: str = ""
    """The recorded text of the allocator's settings. Only its model parses that."""
    settings_in_force: Mapping[str, object] = field(default_factory=dict)
    """The values that the allocator really had, where the file gives them beside the text."""
    conf_is_guess: bool = False
    """The file records no settings."""
    events_name_pools: bool = True
    name: str = ""
    """Its file, or the script that made it, without any folder."""

    def __repr__(self) -> str:
        requests = sum(len(device_trace.requests) for device_trace in self.devices)
        return f"<Trace {self.name!r}: {requests:,} requests to the allocator {self.allocator!r}>"

    def select(self, device: int | None) -> tuple[DeviceTrace, ...]:
        """One GPU's trace, or with ``None`` every GPU's."""
        chosen = tuple(
            device_trace for device_trace in self.devices if device in (None, device_trace.device)
        )
        if not chosen:
            known = ", ".join(str(device_trace.device) for device_trace in self.devices)
            raise InputError(f"the trace has nothing on GPU {device}; it covers GPU {known}")
        return chosen

    def may_hide_pools(self, device_trace: DeviceTrace) -> bool:
        """Whether a released segment may have been a private pool's, with no sign of that."""
        recording = device_trace.recording
        return recording is not None and not self.events_name_pools and len(recording.releases) > 0

    def has_hidden_state(self, device_trace: DeviceTrace) -> bool:
        """Whether the file leaves out things that only the recorded choices can reveal."""
        return device_trace.recording is not None and (
            len(device_trace.start.segments) > 0
            or len(device_trace.pools) > 1
            or bool(device_trace.recording.calls["guessed"].any())
            or self.may_hide_pools(device_trace)
        )
