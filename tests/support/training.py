"""Seeded programs that run in steps, as training does."""

import random
from itertools import count

MiB = 1 << 20


def training_steps(seed, steps=8, layers=5, streams=False):
    """In the form of programs.py. Each step has another length, so the cache fragments."""
    rng, names = random.Random(seed), count()
    widths = [rng.uniform(0.02, 0.2) for _ in range(3)]
    program = [("alloc", next(names), 24 * MiB + layer * 512, 0) for layer in range(layers)]
    for _ in range(steps):
        length, saved = rng.randint(100, 400), []
        program.append(("alloc", batch := next(names), 4096, 0))
        for layer in range(layers):
            for width in widths:
                stream = layer % 2 if streams else 0
                saved.append(next(names))
                program.append(("alloc", saved[-1], int(width * length * MiB), stream))
            program.append(("free", saved.pop(-2), streams))
        program += [("free", name, False) for name in (*reversed(saved), batch)]
    return program


def as_csv(program):
    rows = (",".join(map(str, step if step[0] == "alloc" else step[:2])) for step in program)
    return "\n".join(["op,id,size,stream", *rows])
