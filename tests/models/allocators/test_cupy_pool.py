"""The model of CuPy's pool, by its rules and against CuPy's own pool over the virtual GPU."""

import json
import random
import subprocess
import sys

import pytest

import allocsim
from allocsim import Simulator
from tests.support.cards import card_without_context
from tests.support.notes import codes, figures
from tests.support.programs import MiB

REAL_POOL = """
import json, sys, cupy, sitecustomize
answers = []
streams = [cupy.cuda.Stream.null, cupy.cuda.Stream()]
for limit, steps in json.load(sys.stdin):
    pool, blocks = sitecustomize.fallible_pool(), {}
    pool.set_limit(size=limit)
    answers.append([])
    for op, name, size, stream in steps:
        try:
            if op == "alloc":
                with streams[stream]:
                    blocks[name] = pool.malloc(size)
        except cupy.cuda.memory.OutOfMemoryError:
            break
        if op == "free":
            del blocks[name]
        if op == "empty_cache":
            pool.free_all_blocks()
        free, total = sitecustomize.free_and_total()
        answers[-1].append([pool.used_bytes(), pool.total_bytes(), total - free])
    blocks.clear()
    pool.free_all_blocks()
print(json.dumps(answers))
"""


def random_steps(rng):
    steps, live = [], []
    for name in range(250):
        if rng.random() < 0.02:
            steps.append(("empty_cache", "", 0, 0))
        elif live and rng.random() < 0.3 + len(live) / 100:
            steps.append(("free", live.pop(rng.randrange(len(live))), 0, 0))
        else:
            live.append(name)
            steps.append(("alloc", name, int(2 ** rng.uniform(17, 25)), rng.randrange(2)))
    return steps


def test_it_agrees_with_cupy_wherever_no_tie_arises(plug_in, load):
    gpu = card_without_context(cuda_total=260 * MiB)
    plug_in(gpu, rerouted=True)
    jobs = [(seed % 3 // 2 * 200 * MiB, random_steps(random.Random(seed))) for seed in range(40)]
    done = subprocess.run(
        [sys.executable, "-c", REAL_POOL], input=json.dumps(jobs), stdout=subprocess.PIPE, text=True
    )
    compared = []
    for (limit, steps), real in zip(jobs, json.loads(done.stdout), strict=True):
        trace = load("\n".join(["op,id,size,stream", *(",".join(map(str, s)) for s in steps)]))
        conf = f"CUPY_GPU_MEMORY_LIMIT={limit}"
        device = allocsim.replay(trace, gpu=gpu, allocator="cupy", conf=conf).worst
        if "replay.ties" in codes(device.notes):
            continue
        line = device.timeline
        ours = [
            list(row) for row in zip(line.allocated, line.reserved, line.committed, strict=True)
        ]
        assert (ours[:-1] if device.oom else ours) == real
        compared.append(device)
    assert len(compared) > 30
    assert any(device.oom for device in compared)
    assert any(device.retries and not device.oom for device in compared)


def test_exact_sizes_show_the_drivers_granularity():
    gpu = Simulator("h100", "cupy")
    gpu.alloc(2 * MiB + 1)
    assert (gpu.reserved, gpu.committed) == (2 * MiB + 512, 4 * MiB)


def test_a_split_chunk_is_kept_until_it_is_whole_again():
    gpu = Simulator(allocator="cupy")
    gpu.free(gpu.alloc(8 * MiB))
    part = gpu.alloc(600)
    gpu.empty_cache()
    assert (gpu.ledger.stranded, gpu.ledger.releasable) == (8 * MiB - 1024, 0)
    gpu.free(part)
    assert gpu.ledger.releasable == 8 * MiB


def test_results_name_their_ties_and_that_no_gpu_has_checked_them(load):
    calls = (
        "alloc,a,5MiB;free,a;alloc,b,1MiB;alloc,c,1MiB;alloc,d,1MiB;alloc,e,1MiB;free,b;alloc,f,9"
    )
    result = allocsim.replay(load("op,id,size\n" + calls.replace(";", "\n")), allocator="cupy")
    assert "cupy.unchecked" in codes(result.worst.notes)
    assert figures(result.worst.notes, "replay.ties")["ties"] == 1


@pytest.mark.parametrize("limit", ["50%", "52428800", "52_428_800"])
def test_the_limit(limit):
    gpu = Simulator(allocator="cupy", capacity="100MiB", conf=f"CUPY_GPU_MEMORY_LIMIT={limit}")
    gpu.alloc(50 * MiB)
    with pytest.raises(allocsim.OutOfMemoryError):
        gpu.alloc(1)


@pytest.mark.parametrize("conf", ["expandable_segments:True", "CUPY_GPU_MEMORY_LIMIT=101%"])
def test_other_settings_are_refused(conf):
    with pytest.raises(allocsim.InputError, match="CUPY_GPU_MEMORY_LIMIT"):
        Simulator(allocator="cupy", conf=conf)


def test_a_unit_is_refused_as_cupy_refuses_it():
    with pytest.raises(allocsim.InputError, match=r"write CUPY_GPU_MEMORY_LIMIT=4294967296$"):
        Simulator(allocator="cupy", conf="CUPY_GPU_MEMORY_LIMIT=4GiB")


RANDOM_PROGRAM = """
import json, sys, cupy, sitecustomize
pool, blocks = sitecustomize.fallible_pool(), {}
cupy.cuda.set_allocator(pool.malloc)
streams = [cupy.cuda.Stream.null, cupy.cuda.Stream()]
for op, name, size, stream in json.loads(sys.argv[1]):
    if op == "alloc":
        with streams[stream]:
            blocks[name] = cupy.cuda.alloc(size)
    elif op == "free":
        del blocks[name]
    else:
        pool.free_all_blocks()
"""


@pytest.fixture
def record(plug_in, tmp_path, monkeypatch):
    """Records CuPy's own pool on a card of that size: the trace, and whether it ended well."""

    def run(steps, size, limit=0):
        plug_in(card_without_context(cuda_total=size), rerouted=True)
        monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", str(limit))
        command = [sys.executable, "-c", RANDOM_PROGRAM, json.dumps(steps)]
        recorded = allocsim.record_command(command, tmp_path / "trace.json")
        return allocsim.load(recorded.traces[0]), recorded.status == 0

    return run


@pytest.mark.parametrize("size", [4096 * MiB, 260 * MiB, 100 * MiB], ids=["ample", "tight", "oom"])
def test_verify_follows_the_real_pool_through_its_ties(record, size):
    # With few sizes, ties are common.
    steps = [
        (op, name, s // MiB % 4 * 3 * MiB + 600, stream)
        for op, name, s, stream in random_steps(random.Random(1))
    ]
    trace, _ = record(steps, size)
    (device,) = allocsim.verify(trace).devices
    assert device.matched == device.allocations == trace.devices[0].count(allocsim.Op.ALLOC) > 20
    assert device.differences == 0
    assert "replay.ties" in codes(allocsim.replay(trace, conf="").worst.notes)


def cupy_recording(*events, reserved_at_start=0):
    card = {"device": 0, "name": "Card", "total": 1 << 30, "reserved_at_start": reserved_at_start}
    metadata = {"format": 1, "version": "14", "conf": "", "devices": [card]}
    return json.dumps({"allocsim": metadata, "cupy_events": [list(events)]})


@pytest.mark.parametrize(
    ("last", "choices"),
    [
        (["alloc", 4096, 512, 0, 512, 1024], None),
        (["alloc", 4608, 512, 0, 512, 1024], ("place", "place")),
        (["alloc", 8192, 512, 0, 512, 1536], ("place", "new_segment")),
        (["alloc", 4096, 512, 7, 512, 1024], ("new_segment", "place")),
    ],
    ids=["the same", "the high end", "no reuse", "another stream's chunk"],
)
def test_verify_finds_a_choice_that_the_pool_would_not_make(load, last, choices):
    first = [["alloc", 4096, 1024, 0, 1024, 1024], ["free", 4096, 1024, 0, 0, 1024]]
    found = allocsim.verify(load(cupy_recording(*first, last))).devices[0].first_difference
    assert (found and (found.model.action, found.recorded.action)) == choices


def test_verify_refuses_a_recording_that_began_late(load):
    trace = load(cupy_recording(["alloc", 4096, 512, 0, 512, 1024], reserved_at_start=1024))
    with pytest.raises(allocsim.InputError, match="began late"):
        allocsim.verify(trace)


PINNING = [
    ("alloc", 0, 100 * MiB, 0),
    ("free", 0, 0, 0),
    ("alloc", 1, MiB, 0),
    ("alloc", 2, 120 * MiB, 0),
]


def test_tune_lifts_a_limit_that_stopped_the_job(record):
    trace, ended_well = record(PINNING, 1024 * MiB, limit=150 * MiB)
    tuning = allocsim.tune(trace)
    assert (ended_well, tuning.worst.present.can_pass) == (False, False)
    assert (tuning.fits, tuning.shell_line) == (True, "unset CUPY_GPU_MEMORY_LIMIT")
    assert tuning.to_dict()["devices"][0]["present"]["needs"] is None
    assert record(PINNING, tuning.worst.candidates[0].needs)[1]


def test_tunes_change_to_the_program_works_on_the_real_pool(record):
    steps = [*PINNING[:2], ("alloc", 3, 70 * MiB, 0), PINNING[3]]
    tuning = allocsim.tune(record(steps, 1024 * MiB)[0], capacity=200 * MiB)
    (change,) = tuning.worst.changes
    assert (tuning.fits, change.trial.passed, change.needs) == (False, True, 190 * MiB)
    assert change.change_note.figures["call"] == "free_all_blocks()"
    assert record([*steps[:2], ("empty_cache", "", 0, 0), *steps[2:]], change.needs)[1]


@pytest.mark.parametrize("seed", range(5))
def test_the_segment_map_adds_up_to_the_ledger(load, seed):
    rows = (",".join(map(str, step)) for step in random_steps(random.Random(seed)))
    device = allocsim.replay(load("\n".join(["op,id,size,stream", *rows])), allocator="cupy").worst
    layout = device.layout_at(device.peak_index)
    sizes, ledger = layout.blocks["size"], device.ledger
    assert (sizes.sum(), sizes[~layout.is_free].sum()) == (ledger.reserved, ledger.allocated)
    assert layout.blocks["releasable"].sum() == ledger.releasable


GROWING = "op,id,size\nalloc,a,100MiB\nfree,a,\nalloc,b,120MiB\n"


def test_tune_takes_a_limit_that_only_causes_retries(load):
    tuning = allocsim.tune(
        load(GROWING), allocator="cupy", conf=f"CUPY_GPU_MEMORY_LIMIT={150 * MiB}"
    )
    present = tuning.worst.present
    assert (present.needs, present.trial.passed, present.trial.retries) == (120 * MiB, True, 1)


def test_traces_of_different_allocators_are_not_tuned_together(load):
    cupy = load(cupy_recording(["alloc", 4096, 512, 0, 512, 512]))
    with pytest.raises(allocsim.InputError, match="different allocators"):
        allocsim.tune([cupy, load(GROWING)])


@pytest.mark.parametrize("gpu", [None, "h100"])
def test_an_oom_at_the_pools_limit_is_blamed_on_it(record, gpu):
    trace, _ = record([("alloc", 0, 60 * MiB, 0), ("alloc", 1, 60 * MiB, 0)], 1024 * MiB, 100 * MiB)
    verdict = allocsim.replay(trace, gpu=gpu).worst.verdict
    assert (verdict.cause, verdict.oom.limit) == ("memory_fraction", 100 * MiB)


def test_a_percentage_stays_one_on_another_card(record):
    trace, _ = record([("alloc", 0, 200 * MiB, 0)], 1024 * MiB, "15%")
    assert trace.conf == "CUPY_GPU_MEMORY_LIMIT=15%"
    assert [allocsim.replay(trace, gpu=gpu).fits for gpu in (None, "h100")] == [False, True]


def test_a_limit_below_what_the_pool_held_was_not_in_force(load):
    content = json.loads(cupy_recording(["alloc", 4096, 2048, 0, 2048, 2048]))
    with pytest.raises(allocsim.InputError, match="didn't run under that limit"):
        allocsim.verify(load(json.dumps(content)), conf="CUPY_GPU_MEMORY_LIMIT=1024")
    content["allocsim"]["conf"] = "CUPY_GPU_MEMORY_LIMIT=1024"
    assert allocsim.tune(load(json.dumps(content))).worst.present.can_pass
