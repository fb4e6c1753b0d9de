"""The BFC allocator, and RMM's pool and arena. oracle/real_pools.py saved the real answers."""

import json

import pytest

import allocsim
from allocsim._util.sizes import round_up
from allocsim.reports.tune import label
from tests.support.notes import codes
from tests.support.pool_programs import ALLOCATORS, digest, random_case, run_model
from tests.support.programs import MiB
from tests.support.recordings import DATA

GiB = 1024 * MiB
T4 = allocsim.find_gpu("t4")
# The freed 300 MiB lies under the live 1 MiB, so one region must hold all three.
HOLE = "op,id,size\nalloc,a,300MiB\nalloc,b,2MiB\nfree,a\nalloc,c,400MiB"


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_addresses_and_totals_are_the_real_allocators(allocator):
    real = json.loads((DATA / "pools.json").read_text())[allocator].split()
    ours = [digest(run_model(allocator, *random_case(allocator, n))) for n in range(len(real))]
    assert (len(real), ours) == (500, real)


@pytest.mark.parametrize(
    ("allocator", "conf", "reserved"),
    [
        ("bfc", None, T4.capacity - 1050 * MiB),
        ("bfc", "export TF_FORCE_GPU_ALLOW_GROWTH=true", 2 * MiB),
        ("bfc", "memory_limit=1024", GiB),
        ("bfc", "per_process_gpu_memory_fraction: .5", T4.total // 2),
        ("bfc", "XLA_PYTHON_CLIENT_PREALLOCATE=true", round_up(T4.total * 3 // 4, 2 * MiB)),
        ("bfc", 'XLA_PYTHON_CLIENT_MEM_FRACTION=".25"', round_up(T4.total // 4, 2 * MiB)),
        ("bfc", "XLA_PYTHON_CLIENT_PREALLOCATE=false", 2 * MiB),
        ("rmm-pool", None, T4.capacity // 2),
        ("rmm-pool", "initial_pool_size=0", 1024),
        ("rmm-pool", "initial_pool_size='1 GiB', maximum_pool_size=None", GiB),
        ("rmm-pool", "initial_pool_size=4 * 2**28, maximum_pool_size=1<<32", GiB),
        ("rmm-pool", "initial_pool_size>=1GiB", T4.capacity // 2),
        ("rmm-arena", None, T4.capacity // 2),
        ("rmm-arena", "arena_size=3GiB", 3 * GiB),
    ],
)
def test_the_first_allocation_takes_what_the_settings_say(allocator, conf, reserved):
    gpu = allocsim.Simulator(allocator=allocator, conf=conf, gpu="t4")
    gpu.alloc(1024)
    assert gpu.peak.reserved == reserved


@pytest.mark.parametrize(
    ("allocator", "conf", "cause"),
    [
        ("bfc", "TF_FORCE_GPU_ALLOW_GROWTH=1", "only true or false"),
        ("bfc", "XLA_PYTHON_CLIENT_MEM_FRACTION=75", "up to 1"),
        ("bfc", "TF_FORCE_GPU_ALLOW_GROWTH=true XLA_PYTHON_CLIENT_PREALLOCATE=false", "one kind"),
        ("bfc", "XLA_PYTHON_CLIENT_MEM_FRACTION=.5 XLA_CLIENT_MEM_FRACTION=.5", "refuses"),
        ("bfc", "xla_gpu_memory_fraction_policy=.8-.7", "below its start"),
        ("bfc", "expandable_segments:True", "no setting"),
        ("rmm-pool", "arena_size=1GiB", "initial_pool_size and maximum_pool_size"),
        ("rmm-pool", "initial_pool_size=2GiB,maximum_pool_size=1GiB", "above its maximum"),
        ("rmm-pool", "maximum_pool_size=1GiB", "give initial_pool_size too"),
        ("rmm-arena", "arena_size=9**99", "absurd"),
    ],
)
def test_settings_that_the_real_allocator_would_not_take(allocator, conf, cause):
    with pytest.raises(allocsim.InputError, match=cause):
        allocsim.Simulator(allocator=allocator, conf=conf, gpu="t4")


@pytest.mark.parametrize(
    ("allocator", "conf", "line"),
    [
        ("bfc", None, "memory_limit=702)"),
        ("bfc", "XLA_PYTHON_CLIENT_MEM_FRACTION=0.01", "XLA_CLIENT_MEM_FRACTION=0.047"),
        ("rmm-pool", None, f"initial_pool_size={702 * MiB}, maximum_pool_size={702 * MiB})"),
        ("rmm-arena", "arena_size=500MiB", f"arena_size={702 * MiB})"),
    ],
)
def test_tune_gives_the_smallest_pool_that_passes(load, allocator, conf, line):
    tuning = allocsim.tune(trace := load(HOLE), allocator=allocator, conf=conf, gpu="t4")
    assert line in tuning.shell_line
    assert allocsim.replay(trace, allocator=allocator, conf=tuning.conf, gpu="t4").fits


def test_a_pool_that_fills_nvidia_smi_is_explained(load):
    result = allocsim.replay(load(HOLE), allocator="bfc", gpu="t4")
    assert "takes its whole pool" in result.to_html()
    assert "bfc.other_framework" in codes(result.worst.notes)


def test_a_growing_pool_is_tried_where_no_single_region_fits(load):
    trace = load("op,id,size\nalloc,a,3GiB\nalloc,b,2GiB\nfree,a\nalloc,c,4GiB")
    tuning = allocsim.tune(trace, allocator="rmm-pool", gpu="rtx-4060")
    assert allocsim.replay(trace, allocator="rmm-pool", conf=tuning.conf, gpu="rtx-4060").fits


@pytest.mark.parametrize(
    ("allocator", "conf"),
    [("rmm-pool", None), ("rmm-arena", None), ("bfc", "XLA_CLIENT_MEM_FRACTION=0.3")],
)
def test_tunes_verdict_on_each_card_is_a_replays(load, allocator, conf):
    trace = load("op,id,size\nalloc,a,3GiB\nalloc,b,2GiB\nfree,a\nalloc,c,4GiB")
    options = {"allocator": allocator, "conf": conf}
    for row in allocsim.tune(trace, **options).to_dict()["cards"]:
        fits = allocsim.replay(trace, gpu=row["card"], **options).fits
        assert (row["present"] != "fails") == fits, row


def test_a_pool_with_no_limit_is_given_no_size(load):
    tuning = allocsim.tune(load(HOLE), allocator="rmm-pool", conf="initial_pool_size>=1MiB")
    assert label(tuning.worst.present, tuning.worst) == "initial_pool_size>=1MiB (now)"
