import pytest

from allocsim import InputError, Simulator, find_gpu
from tests.support.programs import MiB


def test_one_call_at_a_time():
    gpu = Simulator(gpu="k10", allocator="none")
    block = gpu.alloc(600)
    assert (block.cost, gpu.allocated, gpu.committed) == (MiB, 1024, MiB)
    assert gpu.nvidia_smi == find_gpu("k10").context.plus(MiB)
    gpu.free(block)
    assert (gpu.committed, gpu.peak.committed) == (0, MiB)


def test_a_cards_room_is_its_total_less_the_context():
    unlisted, unusable = 9_240_576, 2_293_760
    outside = find_gpu("t4").context.expected + unlisted + unusable
    assert Simulator("t4").capacity == 15095 * MiB - outside


def test_a_capacity_can_be_used_to_its_last_byte():
    gpu = Simulator("h100", "none", capacity=64 * MiB)
    assert gpu.alloc(64 * MiB).cost == 64 * MiB


def test_streams_may_have_any_name():
    gpu = Simulator()
    assert [gpu.alloc(1, stream).cost for stream in (0, "copy", "copy")] == [2 * MiB, 2 * MiB, 0]


def test_sync_completes_delayed_frees():
    gpu = Simulator()
    gpu.free(gpu.alloc("30MiB"), delayed=True)
    gpu.sync()
    assert gpu.alloc("30MiB").cost == 0


def test_misuse():
    gpu = Simulator()
    block = gpu.alloc(1)
    with pytest.raises(InputError, match="no delayed free"):
        gpu.complete(block)
    gpu.free(block)
    with pytest.raises(InputError, match="double free"):
        gpu.free(block)
    with pytest.raises(InputError, match="another simulator"):
        gpu.alloc(1, pool=Simulator().new_pool())
    with pytest.raises(InputError, match="negative"):
        gpu.alloc(-1)
