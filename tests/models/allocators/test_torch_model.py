import pytest

import allocsim
from allocsim import Simulator
from tests.support.agreement import assert_model_agrees
from tests.support.cards import PLAIN_DRIVER
from tests.support.programs import MiB
from tests.support.recordings import CASES


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_it_does_what_the_real_allocator_did(case):
    options = {key: getattr(case, key) for key in ("conf", "capacity", "torch", "lag")}
    assert_model_agrees(case.steps, case.addresses, case.stats, **options, gpu=PLAIN_DRIVER)


@pytest.mark.parametrize(
    ("conf", "size", "allocated", "reserved"),
    [
        ("", 1, 512, 2 * MiB),
        ("", MiB, MiB, 2 * MiB),
        ("", MiB + 1, MiB + 512, 20 * MiB),
        ("", 10 * MiB, 10 * MiB, 10 * MiB),
        ("", 11 * MiB, 12 * MiB, 12 * MiB),
        ("", 11 * MiB - 512, 11 * MiB - 512, 12 * MiB),
        ("roundup_power2_divisions:4", 1200 * 1024, 1280 * 1024, 20 * MiB),
        ("roundup_power2_divisions:4", 1200, 1536, 2 * MiB),
        ("large_segment_size_mb:64", 2 * MiB, 2 * MiB, 64 * MiB),
        ("max_split_size_mb:32", 32 * MiB + 1, 34 * MiB, 34 * MiB),
        ("expandable_segments:True", 21 * MiB, 21 * MiB, 40 * MiB),
    ],
)
def test_first_allocation(conf, size, allocated, reserved):
    gpu = Simulator(conf=conf)
    gpu.alloc(size)
    assert (gpu.allocated, gpu.reserved) == (allocated, reserved)


@pytest.mark.parametrize(("torch", "winner"), [("2.11", 1), ("2.12", 0), ("2.14", 0)])
def test_a_tie_goes_to_the_lowest_or_the_oldest(torch, winner):
    gpu = Simulator(torch=torch)
    blocks = [gpu.alloc(30 * MiB) for _ in range(2)]
    for block in blocks:
        gpu.free(block)
    assert gpu.alloc(30 * MiB).address == blocks[winner].address


def test_each_ledger_line():
    gpu = Simulator()
    gpu.alloc(600)
    gpu.free(gpu.alloc(30 * MiB), delayed=True)
    gpu.free(gpu.alloc(40 * MiB))
    pool = gpu.new_pool()
    gpu.free(gpu.alloc(50 * MiB, pool=pool))
    assert gpu.ledger.to_dict() == {
        "requested": 600,
        "rounding": 424,
        "awaiting_streams": 30 * MiB,
        "stranded": 2 * MiB - 1024,
        "held_by_pools": 50 * MiB,
        "releasable": 40 * MiB,
        "driver_granularity": 0,
    }
    gpu.release_pool(pool)
    assert (gpu.ledger.held_by_pools, gpu.ledger.releasable) == (0, 90 * MiB)


def test_only_whole_expandable_pages_are_releasable():
    gpu = Simulator(conf="expandable_segments:True")
    _, middle, _ = (gpu.alloc(size * MiB) for size in (10, 45, 10))
    gpu.free(middle)
    assert (gpu.ledger.releasable, gpu.ledger.stranded) == (20 * MiB, 40 * MiB)
    gpu.empty_cache()
    assert gpu.reserved == 60 * MiB


def test_no_retry_during_a_capture():
    gpu = Simulator(capacity="100MiB")
    block = gpu.alloc("60MiB")
    with gpu.capture():
        gpu.free(block)
        with pytest.raises(allocsim.OutOfMemoryError):
            gpu.alloc("60MiB", pool=gpu.new_pool())
    assert gpu.alloc("80MiB").cost == 20 * MiB


def test_a_pool_made_with_use_on_oom_lends_its_cache():
    gpu = Simulator(capacity="100MiB")
    lent = gpu.alloc("60MiB", pool=gpu.new_pool(use_on_oom=True))
    gpu.free(lent)
    assert gpu.alloc("50MiB").address == lent.address
    assert gpu.memory_stats["num_alloc_retries"] == 0


def test_throw_on_cudamalloc_oom_skips_the_retry_that_would_have_worked():
    gpu = Simulator(capacity="100MiB", conf="throw_on_cudamalloc_oom:True")
    gpu.free(gpu.alloc("60MiB"))
    with pytest.raises(allocsim.OutOfMemoryError):
        gpu.alloc("80MiB")
    assert (gpu.memory_stats["num_oom_rejections"], gpu.memory_stats["num_ooms"]) == (1, 0)
