"""Public readings of cudaMalloc. Our own are in test_measured_driver.py."""

import random

import pytest

import allocsim
from allocsim import Simulator
from tests.support.checker import Checker
from tests.support.programs import MiB, random_program

# From a comment in https://github.com/JustVugg/colibri, and from its pull request 1244.
MEAN_OF_256 = {
    400: 8192,
    3072: 8192,
    4096: 8192,
    10240: 16384,
    16384: 16384,
    65536: 65536,
    98304: 106496,
    393216: 425984,
    786432: 1048576,
    1048576: 1048576,
    1572864: 2097152,
    3145728: 4194304,
}
RTX_3090_MEANS = {
    786432: MiB,
    MiB: MiB,
    MiB + 1: 2 * MiB,
    1572864: 2 * MiB,
    2 * MiB: 2 * MiB,
    2 * MiB + 1: 4 * MiB,
    6 * MiB: 6 * MiB,
}


def test_the_k10s_ten_readings(pytestconfig):
    result = allocsim.replay(pytestconfig.rootpath / "traces/k10.csv", gpu="k10", allocator="none")
    costs = list(result.devices[0].costs())
    assert len(costs) == 10
    assert [cost.delta for cost in costs] == [cost.measured_delta for cost in costs]


@pytest.mark.parametrize(("table", "repeats"), [(MEAN_OF_256, 256), (RTX_3090_MEANS, 64)])
def test_mean_costs_on_modern_cards(table, repeats):
    def mean(size):
        gpu = Simulator("rtx 3090", "none")
        return sum(gpu.alloc(size).cost for _ in range(repeats)) / repeats

    assert {size: mean(size) for size in table} == table


@pytest.mark.parametrize("card", ["k10", "t4"])
def test_alignment_and_no_visible_page_tables(card):
    gpu = Simulator(card, "none")
    first, second = gpu.alloc(1), gpu.alloc(1)
    assert second.address - first.address == 512
    assert gpu.alloc(512 * MiB).cost == 512 * MiB


@pytest.fixture
def card_with(save):
    def make(rule):
        text = f"""format = 1\nname = "Mine"\ncard.cuda_total = "1 GiB"
        context = {{low = 0, expected = 0, high = 0}}\n[driver]\n{rule}"""
        return Simulator(save(text), "none")

    return make


@pytest.mark.parametrize(("rule", "cost"), [("", 2 * MiB), ("reuse_tails = true", 0)])
def test_tails(card_with, rule, cost):
    gpu = card_with(rule)
    large = gpu.alloc(3 * MiB)
    small = gpu.alloc(600)
    assert small.cost == cost
    gpu.free(large)
    gpu.free(small)
    assert gpu.committed == 0


@pytest.mark.parametrize(("rule", "left"), [("", 0), ("release_empty_chunks = false", 2 * MiB)])
def test_empty_chunks(card_with, rule, left):
    gpu = card_with(rule)
    gpu.free(gpu.alloc(600))
    assert gpu.committed == left


@pytest.mark.parametrize(("rule", "hole"), [("", 2), ("placement = 'first_fit'", 0)])
def test_placement(card_with, rule, hole):
    gpu = card_with(rule)
    blocks = [gpu.alloc(size) for size in (4096, 512, 1024, 512)]
    gpu.free(blocks[0])
    gpu.free(blocks[2])
    assert gpu.alloc(1024).address == blocks[hole].address


@pytest.mark.parametrize(("rule", "hole"), [("", 2), ("placement = 'best_fit'", 0)])
def test_of_equal_holes_a_stored_best_fit_still_takes_the_lowest(card_with, rule, hole):
    gpu = card_with(rule)
    blocks = [gpu.alloc(512) for _ in range(4)]
    gpu.free(blocks[2])
    gpu.free(blocks[0])
    assert gpu.alloc(512).address == blocks[hole].address


@pytest.mark.parametrize(
    ("rule", "step"), [("addresses = 'falling'", -4 * MiB), ("addresses = 'rising'", 4 * MiB)]
)
def test_addresses_move_one_way_and_fill_holes(card_with, rule, step):
    gpu = card_with(rule)
    first, second = gpu.alloc(4 * MiB), gpu.alloc(4 * MiB)
    assert second.address - first.address == step
    gpu.free(first)
    assert gpu.alloc(4 * MiB).address == first.address


@pytest.mark.parametrize("seed", range(5))
def test_the_drivers_share_is_the_rest_of_the_pages_that_blocks_touch(seed):
    gpu, checker, blocks = allocsim.Simulator(allocator="none"), Checker(), {}
    for op, *arguments in random_program(random.Random(seed), streams=False):
        if op == "alloc":
            block = blocks[arguments[0]] = gpu.alloc(arguments[1])
            checker.allocated(arguments[0], block.address, arguments[1])
        elif op == "free":
            gpu.free(blocks.pop(arguments[0]))
            checker.freed(arguments[0])
        in_blocks = sum(-(-(end - start) // 512) * 512 for start, end in checker.extents)
        assert gpu.ledger.rounding == in_blocks - checker.live_bytes
        assert gpu.ledger.driver_granularity == checker.touched(2 << 20) - in_blocks
