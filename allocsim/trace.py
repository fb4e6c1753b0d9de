"""The one form that every source becomes: what the program did, and apart from it, what the
allocator made of that in the recording."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allocsim import _core
from allocsim._core import OnFailure as OnFailure
from allocsim._core import Op as Op
from allocsim.errors import InputError

Rows = NDArray[np.void]
"""A NumPy record array, laid out as the core's struct of the same name."""

_SEPARATOR = r"[/\\]"
_PYTHON_FILE = re.compile(r"\.py$|^<(stdin|string|ipython-|python-input)")
_LIBRARY_FILE = re.compile(
    rf"(site|dist)-packages|(^|{_SEPARATOR})(torch|allocsim|[Ll]ib{_SEPARATOR}python[0-9.]*){_SEPARATOR}"
    r"|torchinductor_|^<string>$"
)
_FRAMEWORK_FILE = re.compile(rf"(^|{_SEPARATOR})torch{_SEPARATOR}")


def layout(name: str) -> np.dtype[np.void]:
    return np.dtype(_core.LAYOUTS[name])  # type: ignore[no-any-return]


def new_rows(name: str, count: int = 0) -> Rows:
    return np.zeros(count, layout(name))


def as_bytes(rows: NDArray[np.generic]) -> NDArray[np.uint8]:
    """The form in which the core takes rows."""
    return np.ascontiguousarray(rows).view(np.uint8)


class Frame(NamedTuple):
    filename: str
    line: int
    name: str

    @property
    def place(self) -> str:
        """Such as ``train.py:12``."""
        return f"{re.split(_SEPARATOR, self.filename)[-1][-60:]}:{self.line}"

    @property
    def is_python(self) -> bool:
        return _PYTHON_FILE.search(self.filename) is not None

    @property
    def is_library(self) -> bool:
        return _LIBRARY_FILE.search(self.filename) is not None


@dataclass(frozen=True, eq=False)
class Stacks:
    """Call stacks by number, each stored once. Stack 0 is empty."""

    strings: Sequence[bytes] = ()
    frames: Rows = field(default_factory=lambda: new_rows("frame"))
    members: NDArray[np.uint32] = field(default_factory=lambda: np.zeros(0, np.uint32))
    bounds: NDArray[np.int64] = field(default_factory=lambda: np.zeros(2, np.int64))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, stack: int) -> list[Frame]:
        """The frames of a stack, innermost first."""
        rows = self.frames[self.members[self.bounds[stack] : self.bounds[stack + 1]]]
        return [
            Frame(self._text(row["filename"]), int(row["line"]), self._text(row["name"]))
            for row in rows
        ]

    def users_frame(self, stack: int) -> Frame | None:
        """The innermost line of the user's own Python, or else outside torch, or else of any."""
        frames = [frame for frame in self[stack] if frame.is_python]
        return min(
            frames,
            key=lambda f: (f.is_library, bool(_FRAMEWORK_FILE.search(f.filename))),
            default=None,
        )

    def _text(self, index: int) -> str:
        return self.strings[index].decode(errors="replace")


@dataclass(frozen=True, eq=False)
class Start:
    """What was in place when the recording began. The blocks have the ids 0, 1, 2 and so on."""

    segments: Rows = field(default_factory=lambda: new_rows("segment"))
    blocks: Rows = field(default_factory=lambda: new_rows("start_block"))

    @property
    def reserved(self) -> int:
        return int(self.segments["size"].sum())

    @property
    def requested(self) -> int:
        return int(self.blocks["requested"][~self.blocks["awaiting"]].sum())


@dataclass(frozen=True, eq=False)
class Recording:
    """What the allocator did on one GPU while the trace was recorded."""

    addresses: NDArray[np.int64]
    """For each request, where an allocation landed."""
    calls: Rows
    """Its calls to the driver, each with the request that it served."""
    failures: Rows
    """Its OOMs, with what it had reserved and what the device had free."""
    final_blocks: Rows
    highest_reserved: int
    forced_completions: int
    """How many delayed frees a retry waited for."""

    @property
    def releases(self) -> Rows:
        """The calls that gave memory back."""
        giving_back = (_core.Action.RELEASE, _core.Action.UNMAP)
        return self.calls[np.isin(self.calls["action"], giving_back)]


@dataclass(frozen=True, eq=False)
class Totals:
    """What the allocator held, from a log that gives totals and no segments."""

    source: str
    """A few words for a report."""
    states: Rows
    """At the start, and after each event."""
    segment_calls: Rows
    """The cudaMalloc and cudaFree calls that the totals imply, as requests."""
    retries: int
    free_at_failure: int | None
    """What the device had free at the first OOM."""
    unclassified: NDArray[np.int64] | None = None
    """For each state, the idle memory in segments that are older than the log."""


@dataclass(frozen=True)
class Card:
    """What a trace says of the GPU that it was recorded on."""

    name: str
    total: int
    nvidia_smi: int | None = None
    """The most that NVML read for the process."""
    is_whole_cards_change: bool = False
    """NVML gave no figure for the process, so the readings include what others did meanwhile."""
    context: int | None = None
    """What the process held outside its allocator, at its peak."""
    room: int | None = None
    """What the allocator could have reserved then."""
    memory_fraction: float = 1.0
    """What the program passed to ``set_per_process_memory_fraction()``."""
    is_virtual: bool = False


@dataclass(frozen=True)
class Played:
    """How a run on the virtual GPU went."""

    steps: int
    was_stopped: bool
    planned_steps: int | None
    """The job's length, where its trainer knew it."""
    gpus: int
    lag: int
    communicators: int
    nccl_ran_out: bool
    workspaces: tuple[int, ...]
    """The sizes that came from a model."""
    optional_workspaces: tuple[int, ...]
    """Those of them that PyTorch can do without."""
    invented: Mapping[str, tuple[str, ...]]
    """The source lines that read a ``chosen`` or a ``guessed`` value."""


@dataclass(frozen=True, eq=False)
class DeviceTrace:
    """What the program did on one GPU."""

    device: int
    requests: Rows
    """Columns ``op``, ``block``, ``size``, ``stream``, ``pool``, ``stack`` and ``event``."""
    pools: Rows = field(default_factory=lambda: new_rows("pool", 1))
    """By number. Pool 0 is the default one, and the rest are private."""
    start: Start = field(default_factory=Start)
    recording: Recording | None = None
    totals: Totals | None = None
    card: Card | None = None
    played: Played | None = None
    is_complete: bool = True
    """It reaches the end of the program. A snapshot may have been taken at any point."""
    step_ends: tuple[int, ...] = ()
    """For each optimizer step that was noted, the program's next event."""
    workspaces: NDArray[np.uint32] = field(default_factory=lambda: np.zeros(0, np.uint32))
    """The blocks that PyTorch can do without, by choosing another plan for a convolution."""
    rejections: int = 0
    """Requests that ``throw_on_cudamalloc_oom`` refused. PyTorch records no event for them."""
    has_every_empty_cache: bool = False
    """Also those calls that released nothing."""
    doubts: tuple[str, ...] = ()
    """What the reader had to assume."""
    block_names: Sequence[str] = ()
    """The ids that a plain trace gave its blocks."""
    measured_deltas: Sequence[int | None] = ()
    """For each request, by how much ``cudaMemGetInfo``'s free figure fell, where a trace says."""
    op_counts: NDArray[np.int64] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        counts = np.bincount(self.requests["op"], minlength=len(Op))
        object.__setattr__(self, "op_counts", counts)

    def count(self, op: Op) -> int:
        return int(self.op_counts[op])

    @property
    def sizes(self) -> NDArray[np.int64]:
        """As asked for, of every block."""
        allocated = self.requests["size"][self.requests["op"] == Op.ALLOC]
        return np.concatenate([self.start.blocks["requested"], allocated])

    @cached_property
    def births(self) -> Rows:
        """By block, the request that made it. A starting block's has only its size and stack."""
        made = self.requests[np.isin(self.requests["op"], (Op.ALLOC, Op.ATTEMPT))]
        start = self.start.blocks
        births = new_rows("request", max(len(start), int(made["block"].max(initial=0)) + 1))
        births["size"][: len(start)], births["stack"][: len(start)] = (
            start["requested"],
            start["stack"],
        )
        births[made["block"]] = made
        return births

    @cached_property
    def ooms(self) -> NDArray[np.intp]:
        """The positions of the failed requests whose error reached the program."""
        if not self.count(Op.ATTEMPT):
            return np.zeros(0, np.intp)
        failed = np.flatnonzero(self.requests["op"] == Op.ATTEMPT)
        return failed[~np.isin(self.requests["block"][failed], self.workspaces)]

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
        """What the live tensors come to. The last OOM's request counts for that moment."""
        ops, sizes = self.requests["op"], self.requests["size"]
        signs = (ops == Op.ALLOC).astype(np.int8) - np.isin(ops, (Op.FREE, Op.FREE_LATER))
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
    torch: str | None = None
    """The release of PyTorch, or else the newest that could have written the file."""
    oldest_torch: str | None = None
    """The oldest that could have, where that is another."""
    conf: str = ""
    """The recording's ``PYTORCH_CUDA_ALLOC_CONF``."""
    conf_is_guess: bool = False
    events_name_pools: bool = True

    def select(self, device: int | None) -> tuple[DeviceTrace, ...]:
        """One GPU's part, or with ``None`` every GPU's."""
        chosen = tuple(part for part in self.devices if device in (None, part.device))
        if not chosen:
            known = ", ".join(str(part.device) for part in self.devices)
            raise InputError(f"the trace has nothing on GPU {device}; it covers GPU {known}")
        return chosen
