"""Cards with rules drawn at random, and readings from them. None of this is hardware."""

import random
from dataclasses import replace
from pathlib import Path

import allocsim
from allocsim.calibration.probe import sequences
from allocsim.calibration.readings import ProbedDevice, Readings, Repetition
from allocsim.models.gpus import Figure
from allocsim.models.gpus.profile import ADDRESS_ORDERS, PLACEMENTS
from tests.support.programs import MiB

REROUTING = str(Path(__file__).with_name("rerouting"))
UNUSABLE = 2_293_760
"""The last bytes of a modern card's free memory."""
PROBED = (
    *("base", "stacks", "printf", "assert", "malloc", "code", "pinned"),
    *("cublas", "cudnn", "cusolver", "nccl_code", "lone_communicators"),
)
_FALLING = {**allocsim.find_gpu("t4").figures["driver"], "addresses": Figure("falling", "inferred")}
PLAIN_DRIVER = allocsim.Gpu("Plain", (), {"card": {}, "context": {}, "driver": _FALLING})
"""The saved runs of PyTorch's allocator were made over a driver whose addresses simply fall."""


def card_with(name="t4", **values):
    gpu = allocsim.find_gpu(name)
    figures = {
        section: {
            key: Figure(values[key], "inferred") if key in values else figure
            for key, figure in figures.items()
        }
        for section, figures in gpu.figures.items()
    }
    return replace(gpu, figures=figures)


def card_without_context(**values):
    """All of its total is there for allocations."""
    costs = dict.fromkeys(allocsim.find_gpu("t4").figures["context"], 0)
    return card_with(**costs, unusable=0, unlisted=0, **values)


def bare_context(gpu):
    return sum(gpu.figures["context"][name].value for name in ("base", "stacks"))


def hidden_card(seed):
    rng = random.Random(seed)
    alignment, chunk = 2 ** rng.randint(7, 11), 2 ** rng.randint(19, 23)
    small_limit = chunk >> rng.randint(0, 3)
    octaves = [2**power for power in range(7, 24) if alignment <= 2**power < small_limit]
    return card_with(
        alignment=alignment,
        chunk=chunk,
        small_limit=small_limit,
        page=2 ** rng.randint(16, 22),
        class_limits=tuple(sorted(rng.sample(octaves, rng.randint(0, 5)))),
        placement=rng.choice(PLACEMENTS),
        release_empty_chunks=rng.random() < 0.5,
        reuse_tails=rng.random() < 0.5,
        addresses=rng.choice(ADDRESS_ORDERS),
        pool_step=2 ** rng.randint(23, 26),
        **{name: rng.randint(2, 60) * MiB for name in PROBED},
        streams=rng.randint(1, 900) << 10,
        graphs=rng.randint(1, 900) << 10,
        graph_nodes=rng.randint(1, 9000),
        unlisted=rng.randint(0, 20) * MiB,
    )


def calls_on(gpu, seed, calls=3000):
    """A program that shares nothing with the probe's sequences: rows of op, id, size and cost."""
    rng, card, live, rows = random.Random(seed), allocsim.Simulator(gpu, "none"), {}, []
    while len(rows) < calls:
        before = card.committed
        if live and rng.random() < 0.45:
            name = rng.choice(list(live))
            card.free(live.pop(name))
            rows.append(("free", name, "", card.committed - before))
        else:
            size = rng.randint(1, 2 ** rng.randint(1, 24))
            live[len(rows)] = card.alloc(size)
            rows.append(("alloc", len(rows), size, card.committed - before))
    return rows


def as_csv(rows):
    return "\n".join(["op,id,size,delta", *(",".join(map(str, row)) for row in rows)])


def simulated_readings(gpu):
    """What the probe's cudaMalloc experiments would read, without their processes."""
    experiments = []
    for design in sequences.experiments(None):
        if design.allocator != "none":
            continue
        card, blocks, addresses, free = allocsim.Simulator(gpu, "none"), {}, [], [gpu.capacity]
        for op, name, size, _ in design.steps:
            if op == "alloc":
                blocks[name] = card.alloc(size)
            else:
                card.free(blocks[name])
            addresses.append(blocks[name].address if op == "alloc" else 0)
            free.append(gpu.capacity - card.committed)
        experiments.append(replace(design, runs=[Repetition(addresses, free[:-1], free[1:])] * 2))
    device = ProbedDevice(gpu.name, gpu.total, "7.5", 40, 1024)
    return Readings(device, {"driver": "none"}, "driver", True, experiments)
