"""The documented rules of cudaMallocAsync's pool. test_measured_driver.py has a card's readings."""

import pytest

import allocsim
from allocsim import Simulator
from tests.support.notes import codes
from tests.support.programs import MiB

BACKEND = "backend:cudaMallocAsync"


def test_the_public_reading():
    gpu = Simulator(allocator="async")
    block = gpu.alloc(8192)
    gpu.free(block)
    assert (block.cost, gpu.committed) == (32 * MiB, 32 * MiB)


@pytest.mark.parametrize(
    ("options", "kept"), [({"allocator": "async"}, 0), ({"conf": BACKEND}, 64)]
)
def test_a_sync_gives_memory_back_unless_pytorch_lifts_the_threshold(options, kept):
    gpu = Simulator(**options)
    gpu.free(gpu.alloc(33 * MiB))
    gpu.sync()
    assert gpu.reserved == kept * MiB


@pytest.mark.parametrize(
    ("options", "stream", "synced", "cost"),
    [
        ({"conf": BACKEND}, 1, False, 0),
        ({"conf": BACKEND}, 2, False, 320),
        ({"conf": BACKEND}, 2, True, 0),
        ({"allocator": "async"}, 2, False, 0),
    ],
)
def test_another_stream_reuses_a_block_once_the_gpu_has_reached_its_free(
    options, stream, synced, cost
):
    gpu = Simulator(**options)
    gpu.free(gpu.alloc(320 * MiB, stream=1))
    if synced:
        gpu.sync()
    assert gpu.alloc(320 * MiB, stream=stream).cost == cost * MiB


def test_streams_share_rather_than_fail():
    gpu = Simulator(conf=BACKEND, capacity="640MiB")
    gpu.free(gpu.alloc(600 * MiB, stream=1))
    gpu.alloc(600 * MiB, stream=2)
    assert gpu.reserved == 608 * MiB


def test_freed_neighbours_join():
    gpu = Simulator(allocator="async")
    gpu.free(gpu.alloc(10 * MiB))
    assert gpu.alloc(30 * MiB).cost == 0


def test_a_fragmented_pool_remaps_instead_of_growing():
    gpu = Simulator(allocator="async")
    blocks = [gpu.alloc(32 * MiB) for _ in range(4)]
    gpu.free(blocks[0])
    gpu.free(blocks[2])
    assert gpu.alloc(64 * MiB).cost == 0


def test_the_memory_fraction_bounds_live_bytes_and_not_reserved_ones():
    gpu = Simulator(conf=f"{BACKEND},per_process_memory_fraction:0.25", capacity="100MiB")
    gpu.alloc(25 * MiB)
    assert gpu.reserved == 32 * MiB
    with pytest.raises(allocsim.OutOfMemoryError):
        gpu.alloc(1)


def test_the_backend_setting_chooses_it_for_a_snapshot(pytestconfig):
    trace = allocsim.load(pytestconfig.rootpath / "traces/training.pickle.gz")
    result = allocsim.replay(trace, conf=BACKEND)
    assert result.to_dict()["allocator"] == "async"
    assert result.worst.peak == allocsim.replay(trace, allocator="async", torch="2.14").worst.peak
    assert "cuda_async.lag" in codes(result.worst.notes)
