"""The model of CuPy's pool, by its rules and against CuPy's own pool over the virtual GPU."""

import json
import random
import subprocess
import sys

import pytest

import allocsim
from allocsim import Simulator
from tests.support.cards import card_with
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
    gpu = card_with(cuda_total=260 * MiB, low=0, expected=0, high=0)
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
        if any("arbitrarily" in line for line in device.assumptions):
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
    text = " ".join(result.worst.assumptions)
    assert "not been checked against a GPU" in text
    assert "arbitrarily among equal free chunks (1 here)" in text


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
