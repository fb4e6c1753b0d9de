"""What a run on the virtual GPU reports from inside the user's Python.

Both sides use these types, so they need nothing but the standard library of Python 3.9. A recording
holds ``VirtualRunInfo`` under the key ``played``, field by field.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

Overhead = Literal[
    "base",
    "stacks",
    "printf",
    "assert",
    "malloc",
    "code",
    "kernel_code",
    "eager_pytorch",
    "eager_cublas",
    "eager_cudnn",
    "cublas",
    "cudnn",
    "cusolver",
    "cufft",
    "streams",
    "graphs",
    "graph_nodes",
    "nccl_code",
    "communicators",
    "lone_communicators",
    "nccl_sends",
    "nccl_receives",
    "nccl_far_connections",
    "pinned",
    "other",
]
"""What can add to the CUDA context, in the order of ``native/cuda_stubs/settings.hpp``."""

BACKWARD_FILE = "<backward>"
"""The file of a frame that stands for a node of autograd. The lines that made the node follow."""

SERVING_OUTSIDE = 128 << 20
"""A guess at what vLLM's own kernels take outside PyTorch while it profiles itself."""

SERVING_MOST_OUTSIDE = 2 << 30
"""About the most that public logs show for it."""


def cell_name(notebook: str, number: int) -> str:
    """It stands where a file's name would."""
    return f"{notebook} cell {number}"


@dataclass(frozen=True)
class ShortenedLoop:
    """A loop over a DataLoader that did not get each of its batches."""

    place: str
    trains: bool
    length: int | None
    seen: int
    """How many batches were loaded."""
    is_uneven: bool
    keeps_length: bool = False
    """Every iteration ran, and a known batch stood for those that were not loaded."""

    @property
    def is_gap(self) -> bool:
        return self.is_uneven or not self.keeps_length or self.seen < (self.length or 0)


@dataclass(frozen=True)
class HostMemory:
    """What one rank's tensors take on the host."""

    peak: int
    pinned: int
    offloads: bool
    """An optimizer keeps its state there."""
    managed: int = 0
    """What the driver moves between the card and the host, as for a paged optimizer's state."""


@dataclass
class ServingInfo:
    """How vLLM divided one GPU's memory. A figure is None if its start didn't get that far."""

    total: int
    utilization: float
    max_model_len: int
    tensor_parallel_size: int
    attention_heads: int
    free_at_start: int | None = None
    weights: int | None = None
    activations: int | None = None
    graphs: int | None = None
    other_tensors: int | None = None
    outside_pytorch: int | None = None
    kept_free: int | None = None
    """Where the cache is sized after the warm-up: the budget that the card lacks, and a margin."""
    kv_cache_bytes: int | None = None
    """What the rest leaves of the budget. It is below 0 if they overrun it."""
    mapped_cache: int | None = None
    """The cache, if vLLM mapped it itself, outside PyTorch's allocator."""
    kv_cache_tokens: int | None = None
    concurrency: float | None = None
    """How many requests of ``max_model_len`` the cache holds."""
    request_bytes: int | None = None
    """The cache that one such request takes."""
    longest_request: int | None = None
    """In tokens, where that is less than ``max_model_len``."""
    is_refused: bool = False
    """vLLM's own checks of its memory failed."""


WorkspaceKind = Literal["guessed", "fitted", "split", "timed", "optional"]
"""A guess; a rule that was fitted to a card; a plan of cuDNN's whose partial sums only a card can
size; the plan that ``cudnn.benchmark`` kept; and one that PyTorch can do without."""


@dataclass(frozen=True)
class Workspace:
    """A card may ask for anything from ``low`` to ``high`` in place of ``size``."""

    kind: WorkspaceKind
    size: int
    low: int
    high: int


@dataclass(frozen=True)
class Unpatched:
    """A library that is not built as its adapter expects."""

    library: str
    release: str
    consequence: str


@dataclass
class VirtualRunInfo:
    """How one process's run went. The process fills it in as it goes."""

    steps: int = 0
    """The optimizer steps that the script took."""
    repeated_steps: int = 0
    """Those among them in which work was skipped, as it was known to repeat."""
    planned_steps: int | None = None
    """The job's length, where its loops or its trainer show it."""
    was_stopped: bool = False
    stop_reason: str | None = None
    """Such as ``steps``, ``too_long``, ``time_limit``, ``ready`` or ``interrupt``."""
    left_loop: bool = False
    """A trainer was told to finish early."""
    shortened: tuple[ShortenedLoop, ...] = ()
    has_uneven_batches: bool = False
    variation: int = 0
    """An estimate of how much more a run may need whose batches come in another order or size."""
    not_reached: tuple[str, ...] = ()
    """The user's lines that the real job may run, and this run didn't."""
    invented: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The lines that read a ``chosen``, ``guessed``, ``highest`` or ``zero`` value that matters."""
    invented_choices: tuple[str, ...] = ()
    """The lines at which such a value decided a size, or a branch that may need more."""
    other_causes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Those among them at which the ``clock``, ``chance``, ``sampling`` or a ``refusal`` did."""
    invented_exits: tuple[str, ...] = ()
    """The lines at which it made the script leave a loop."""
    unseen_shards: tuple[str, ...] = ()
    """In older recordings: the loops in which another rank may get a larger batch."""
    may_lack_peak: bool | None = None
    """Events came so fast that the history lost some before they were saved. None in an older
    recording, which kept only the latest."""
    gpus: int = 1
    rank: int = 0
    ranks: tuple[int, ...] = ()
    """Those that ran, where the job has several. The launcher adds this and the next five."""
    partial_ranks: tuple[int, ...] = ()
    """The others among them that ran only a part of the job."""
    unknown_ranks: tuple[int, ...] = ()
    """Those that didn't run, or gave no answer."""
    unlike_ranks: tuple[str, ...] = ()
    """The lines at which the other ranks' data decided something, and may be unlike this one's."""
    shared: tuple[str, ...] = ()
    """The names of what the ranks share, where one that runs alone got only a part of it."""
    all_processes: int = 0
    """The sum of the processes' peaks, if they may run at once and it is more than the card."""
    lag: int = 0
    overheads: dict[Overhead, int] = field(default_factory=dict)
    """How many of each the fullest context had."""
    communicators: int = 0
    """NCCL's groups of more than one rank."""
    ran_out: Overhead | None = None
    """What found no room on the card."""
    uncertain_workspaces: tuple[Workspace, ...] = ()
    optional_workspaces: tuple[int, ...] = ()
    """The sizes, guessed or not, that PyTorch can do without."""
    changes: dict[str, dict[str, bool | int | str]] = field(default_factory=dict)
    """What the adapters changed, by the code of the note that says so."""
    unpatched: tuple[Unpatched, ...] = ()
    parts: dict[str, tuple[tuple[int, int], ...]] = field(default_factory=dict)
    """The address and size of blocks that are known to be weights, for instance."""
    host: HostMemory | None = None
    serving: ServingInfo | None = None

    @property
    def is_shortened(self) -> bool:
        """Whether a loop was made to end early."""
        return self.left_loop or any(not loop.keeps_length for loop in self.shortened)

    def with_gaps_of(self, other: VirtualRunInfo) -> VirtualRunInfo:
        """A process that took less here may take more in the real job, by what it left out."""
        return replace(
            self,
            was_stopped=self.was_stopped or other.was_stopped,
            stop_reason=self.stop_reason or other.stop_reason,
            left_loop=self.left_loop or other.left_loop,
            shortened=self.shortened + other.shortened,
            not_reached=tuple(dict.fromkeys(self.not_reached + other.not_reached)),
            invented_choices=tuple(dict.fromkeys(self.invented_choices + other.invented_choices)),
            other_causes={**other.other_causes, **self.other_causes},
            invented_exits=tuple(dict.fromkeys(self.invented_exits + other.invented_exits)),
            variation=max(self.variation, other.variation),
            may_lack_peak=self.may_lack_peak or other.may_lack_peak,
        )

    @property
    def unsure_lines(self) -> tuple[str, ...]:
        """Those at which the real job may take less, as a value that isn't its own decided."""
        # A library reads what was chosen to size its work, as generate() reads each token.
        chosen = (line for line in self.invented.get("chosen", ()) if " through " in line)
        highest = (line.partition(" ")[0] for line in (*self.invented.get("highest", ()), *chosen))
        return tuple(dict.fromkeys((*highest, *self.by_values, *self.unlike_ranks)))

    @property
    def by_values(self) -> tuple[str, ...]:
        """The choices that have no other cause."""
        others = {line for lines in self.other_causes.values() for line in lines}
        return tuple(line for line in self.invented_choices if line not in others)

    @property
    def has_gaps(self) -> bool:
        """Whether the real job may do something larger, even if the script ran to its end."""
        decided = self.not_reached or self.invented_choices or self.invented_exits
        unseen = (
            self.unseen_shards or self.may_lack_peak or any(loop.is_gap for loop in self.shortened)
        )
        others = self.partial_ranks or self.unknown_ranks or self.unlike_ranks or self.all_processes
        return bool(self.left_loop or decided or unseen or others or self.shared)


@dataclass
class Journal:
    """What any of the job's processes must tell at once, as it may leave no trace.

    Each entry is a ``Journal`` of its own, and the launcher joins their lists.
    """

    problems: list[str] = field(default_factory=list)
    """Why there can be no verdict."""
    stop_reasons: list[str] = field(default_factory=list)
    stopped_at: list[float] = field(default_factory=list)
    crashed_at: list[float] = field(default_factory=list)
    """Both are by ``time.monotonic``."""
    failed: list[int] = field(default_factory=list)
    """The processes that an exception ended."""
    on_gpu: list[int] = field(default_factory=list)
    under_pytest: list[int] = field(default_factory=list)
    blocked: list[str] = field(default_factory=list)
    unlisted_hosts: list[str] = field(default_factory=list)
    contacted: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    """The files that are to outlast the run."""
    redo: list[tuple[int, int]] = field(default_factory=list)
    """Ranges of models' calls that were skipped, and have turned out to matter."""
    shortened: list[str] = field(default_factory=list)
    not_reached: list[str] = field(default_factory=list)
    lines_run: list[str] = field(default_factory=list)
    engine_stages: list[int] = field(default_factory=list)
    """The first rank of each stage of an inference engine."""
    launchers: list[int] = field(default_factory=list)
    joined: list[int] = field(default_factory=list)
    """The processes that started the ranks, and those that joined their group."""
    shared: list[str] = field(default_factory=list)
    peers: list[int] = field(default_factory=list)
    missed: list[MissedMessage] = field(default_factory=list)
    mirrored: list[MirroredRead] = field(default_factory=list)
    about_the_card: list[str] = field(default_factory=list)
    """The errors whose words suggest that the card lacks something."""
    sightings: list[Sighting] = field(default_factory=list)


@dataclass(frozen=True)
class Site:
    """Where a call in the user's code ends."""

    file: str
    line: int
    column: int | None


@dataclass(frozen=True)
class Sighting:
    """Something that the job did, and that ``run --fix`` may change."""

    kind: str
    stack: tuple[Site, ...]
    """The user's calls that led to it, the innermost first."""
    facts: dict[str, Any]


@dataclass(frozen=True)
class MirroredRead:
    """A line that read collectives' results, which are true only if every rank read the same."""

    line: str
    checksum: int
    decided: tuple[str, ...]
    """The lines at which they may have decided a size or a branch."""


@dataclass(frozen=True)
class MissedMessage:
    """One that a rank received before its sender had run."""

    sender: int
    receiver: int | None
    shape: str
    index: int
    assumed: Any
