"""Cards with rules drawn at random, and readings from them. None of this is hardware."""

import random
from dataclasses import replace
from pathlib import Path

import allocsim
from allocsim.calibration.probe import sequences
from allocsim.calibration.readings import ProbedDevice, Readings, Repetition
from allocsim.models.gpus import Figure
from tests.support.programs import MiB

REROUTING = str(Path(__file__).with_name("rerouting"))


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
        placement=rng.choice(["first_fit", "best_fit"]),
        release_empty_chunks=rng.random() < 0.5,
        reuse_tails=rng.random() < 0.5,
        addresses=rng.choice(["falling", "rising"]),
        pool_step=2 ** rng.randint(23, 26),
        low=rng.randint(60, 100) * MiB,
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
