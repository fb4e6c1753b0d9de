"""Random programs for the BFC allocator and RMM's resources, and a digest of what they gave."""

import hashlib
import random

from allocsim import _core
from allocsim.trace import Op
from tests.support.programs import MiB, random_program

ALLOCATORS = ("bfc", "rmm-pool", "rmm-arena")


def new_driver(capacity):
    rules = _core.DriverRules(
        alignment=512,
        small_limit=MiB,
        chunk=2 * MiB,
        page=2 * MiB,
        class_limits=[],
        placement=_core.Placement.FIRST_FIT,
        release_empty_chunks=True,
        reuse_tails=False,
        addresses=_core.AddressOrder.FALLING,
    )
    return _core.Driver(rules, capacity, capacity)


def random_case(allocator, seed):
    """The card's capacity, three settings, and steps of (op, block, size, stream)."""
    rng = random.Random(seed)
    scale = rng.choice([1, 1, 16, 128])  # Small blocks put the arena's superblocks to work.
    capacity = rng.randrange(400, 2000) * MiB // scale
    size = rng.randrange(MiB, capacity - 2 * MiB + 1) // 256 * 256 if capacity > 4 * MiB else MiB
    if allocator == "bfc":
        settings = (rng.choice([size, 2 * capacity]), rng.random() < 0.7, rng.random() < 0.5)
    elif allocator == "rmm-pool":
        maximum = rng.choice([0, 0, size, 2 * capacity // 256 * 256])
        settings = (False, rng.choice([0, size // 2048 * 256, size]), maximum)
    else:
        settings = (True, size, 0)
    steps, blocks, streams = [], {}, rng.choice([1, 4])
    for op, *arguments in random_program(rng, streams=False):
        if op == "alloc":
            blocks[arguments[0]] = (max(arguments[1] // scale, 1), rng.randrange(streams))
        if op in ("alloc", "free"):
            size, stream = blocks[arguments[0]]
            is_moved = op == "free" and rng.random() < 0.2
            steps.append((op, arguments[0], size, rng.randrange(streams) if is_moved else stream))
    return capacity, tuple(map(int, settings)), steps


def run_model(allocator, capacity, settings, steps):
    """After each step: the new block's address, the driver's total, and the allocator's own."""
    driver, (first, second, third) = new_driver(capacity), settings
    if allocator == "bfc":
        pool = _core.Bfc(driver, first, bool(second), bool(third))
    else:
        pool = (
            _core.RmmArena(driver, second)
            if first
            else _core.RmmPool(driver, second, third or None)
        )
    for op, *arguments in steps:
        address = pool.perform(Op.ALLOC if op == "alloc" else Op.FREE, *arguments) or 0
        usage = pool.usage()
        total = {"bfc": usage.allocated, "rmm-pool": usage.reserved}.get(allocator, 0)
        yield address, usage.committed, total


def digest(answers):
    return hashlib.sha256(repr(list(answers)).encode()).hexdigest()[:10]
