"""The designed sequences. None assumes a rule, except that chunks and pages are at most 8 MiB."""

import random
from collections.abc import Callable, Iterator

from allocsim.readings import Experiment, Step
from allocsim.sizes import KiB, MiB

MOST_REQUESTED = 96 * MiB
"""No sequence has more than this in use at once."""
MOST_COMMITTED = 256 * MiB
"""With the driver's rounding. A run stops if less than this is left for others."""

_OCTAVES = [1 << power for power in range(7, 24)]


class _Script:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.live: dict[int, int] = {}

    def alloc(self, size: int, stream: int = 0) -> int:
        block = len(self.steps)
        self.steps.append(Step("alloc", block, size, stream))
        self.live[block] = size
        return block

    def free(self, *blocks: int) -> None:
        for block in blocks:
            del self.live[block]
            self.steps.append(self.steps[block]._replace(op="free"))

    def together(self, *sizes: int) -> None:
        self.free(*map(self.alloc, sizes))

    def call(self, op: str) -> None:
        self.steps.append(Step(op))


def _alignment(script: _Script) -> None:
    script.together(*(size for octave in _OCTAVES[:7] for size in (1, octave + 1, octave + 1)))


def _size_classes(script: _Script) -> None:
    """Two sizes are of one class if the second costs nothing while the first is in use."""
    for index, octave in enumerate(_OCTAVES):
        for lower in _OCTAVES[: index + 1]:
            script.together(lower // 2 + 1, octave)
            script.together(lower, octave + 1)


def _chunk_size(script: _Script) -> None:
    for size in (60 * KiB, 200 * KiB, 400 * KiB, 768 * KiB, MiB):
        script.together(*[size] * (9 * MiB // size + 1))


def _large_rounding(script: _Script) -> None:
    for octave in _OCTAVES[7:]:
        for size in (octave - 1, octave, octave + 1, octave * 5 // 4, octave * 3 // 2 + 1):
            script.together(size, size, size)


def _chunk_release(script: _Script) -> None:
    for size in _OCTAVES[::2]:
        script.together(size)
        script.together(size, size)


def _tail_reuse(script: _Script) -> None:
    for octave in _OCTAVES[8:]:
        for small in (1, 5 * KiB, 100 * KiB):
            script.together(octave + 1, small)


def _placement(script: _Script) -> None:
    """A wide hole lies below a narrow one, and the next request fits both."""
    for octave in _OCTAVES[5:13]:
        narrow = octave * 3 // 4
        blocks = [script.alloc(size) for size in (octave, narrow, narrow, narrow)]
        script.free(blocks[0], blocks[2])
        script.alloc(narrow)
        script.free(*script.live)


def _random(
    seed: int, calls: int, most_live: int, *extra_ops: str, least_power: int = 0
) -> Callable[[_Script], None]:
    def write(script: _Script) -> None:
        rng = random.Random(seed)
        while len(script.steps) < calls:
            size = int(2 ** rng.uniform(*rng.choice([(least_power, 23), (14, 20), (14, 20)])))
            if extra_ops and rng.random() < 0.02:
                script.call(rng.choice(extra_ops))
            elif rng.random() < len(script.live) / most_live / 1.5 or len(script.live) == most_live:
                script.free(rng.choice(list(script.live)))
            elif sum(script.live.values()) + size <= MOST_REQUESTED // 2:
                script.alloc(size)
        script.free(*script.live)

    return write


def _stream_ordered_pool(script: _Script) -> None:
    for size in (8 * KiB, 5 * MiB, 33 * MiB, 65 * MiB):
        script.together(size)
        script.together(size)
        script.call("sync")
    # Reuse by another stream, before and after a sync. The first block keeps the pool from going.
    script.alloc(1)
    for synchronises in (False, True):
        script.free(script.alloc(20 * MiB, stream=1))
        if synchronises:
            script.call("sync")
        script.free(script.alloc(20 * MiB, stream=2))
        script.call("sync")
    script.free(*script.live)
    script.call("sync")
    # Holes that are only large enough if their pages are remapped.
    blocks = [script.alloc(size * MiB) for size in (34, 2, 34, 2)]
    script.free(blocks[0], blocks[2])
    script.alloc(60 * MiB)
    script.free(*script.live)
    script.call("empty_cache")


_PLANS: tuple[tuple[str, str, Callable[[_Script], None]], ...] = (
    ("alignment", "none", _alignment),
    ("size_classes", "none", _size_classes),
    ("chunk_size", "none", _chunk_size),
    ("large_rounding", "none", _large_rounding),
    ("chunk_release", "none", _chunk_release),
    ("tail_reuse", "none", _tail_reuse),
    ("placement", "none", _placement),
    ("random", "none", _random(1, 1500, 90)),
    ("holdout", "none", _random(2, 1000, 90)),
    ("async_designed", "async", _stream_ordered_pool),
    ("async_random", "async", _random(3, 600, 90, "sync")),
    # CuPy breaks ties arbitrarily, so this sequence has none, and its runs can agree.
    ("cupy_random", "cupy", _random(5, 400, 30, "empty_cache", least_power=17)),
)


def experiments(map_granularity: int | None) -> Iterator[Experiment]:
    for name, allocator, write in _PLANS:
        write(script := _Script())
        yield Experiment(name, allocator, script.steps)
    if map_granularity and 6 * map_granularity <= MOST_REQUESTED:
        (script := _Script()).together(*(pages * map_granularity for pages in (1, 2, 3)))
        yield Experiment("virtual_memory", "virtual_memory", script.steps)
