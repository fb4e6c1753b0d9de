"""Ten times the events against the same replay with a tenth of them."""

import time

import numpy as np
import pytest

import allocsim
from allocsim import Op
from allocsim.trace import DeviceTrace, new_rows

FREE_BLOCKS = 100_000
HOLES = 130_000  # Some merge, or are whole segments.


def trace_of(*parts):
    requests = np.concatenate(parts, dtype=parts[0].dtype)
    requests["event"] = np.arange(len(requests))
    return allocsim.Trace((DeviceTrace(0, requests),))


def rows(op, blocks, sizes=0):
    requests = new_rows("request", len(blocks))
    requests["op"], requests["block"], requests["size"] = op, blocks, sizes
    return requests


def repeated(requests, times):
    """The same work again and again, each time on new blocks and with all of them freed."""
    allocated = requests["block"][requests["op"] == Op.ALLOC]
    left = np.setdiff1d(allocated, requests["block"][requests["op"] == Op.FREE])
    once = np.concatenate([requests, rows(Op.FREE, left)], dtype=requests.dtype)
    parts = [once.copy() for _ in range(times)]
    for turn, part in enumerate(parts):
        part["block"] += turn * len(allocated)
    return trace_of(*parts)


def fragmented(events, sizes):
    """Frees every other block to leave holes, then allocates and frees among them."""
    rng = np.random.default_rng(1)
    first = np.arange(2 * HOLES)
    blocks = len(first) + np.arange(events // 2).reshape(-1, 500)
    churn = [
        part
        for batch in blocks
        for part in (
            rows(Op.ALLOC, batch, rng.choice(sizes, len(batch))),
            rows(Op.FREE, rng.permutation(batch)),
        )
    ]
    setup = [rows(Op.ALLOC, first, rng.choice(sizes, len(first))), rows(Op.FREE, first[::2])]
    return trace_of(*setup, *churn)


def seconds(trace):
    start = time.perf_counter()
    allocsim.replay(trace, conf="")
    return time.perf_counter() - start


def compare(benchmark, report, what, short, long):
    short_times = []
    benchmark.pedantic(seconds, (long,), setup=lambda: short_times.append(seconds(short)), rounds=5)
    growth = len(long.devices[0].requests) / len(short.devices[0].requests)
    assert growth == pytest.approx(10, rel=0.01)
    taken = benchmark.stats["min"]
    detail = f"{taken:.2f} s against {min(short_times):.3f} s"
    report(f"ten times the events, {what}", taken / min(short_times), "at most 12", detail)


def test_training_trace(benchmark, report, big_snapshot):
    requests = allocsim.load(big_snapshot).devices[0].requests
    compare(benchmark, report, "training", repeated(requests, 1), repeated(requests, 10))


@pytest.mark.parametrize(
    ("what", "sizes"), [("one size", [4096]), ("many sizes", np.arange(512, 1 << 18, 512))]
)
def test_many_free_blocks(benchmark, report, what, sizes):
    setup = 3 * HOLES
    short, long = (fragmented(total - setup, sizes) for total in (1_000_000, 10_000_000))
    stats = allocsim.replay(short).devices[0].memory_stats
    assert stats["inactive_split.all.current"] > FREE_BLOCKS
    compare(benchmark, report, f"over {FREE_BLOCKS:,} free blocks of {what}", short, long)
