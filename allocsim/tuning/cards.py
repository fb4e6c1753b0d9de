"""Which of the known cards a job fits."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from allocsim.gpus import Gpu, Machine, known_gpus
from allocsim.replaying.assumptions import AMPERE, about_card
from allocsim.trace import DeviceTrace
from allocsim.tuning.bench import Bench

VERDICTS = ("fits", "tight", "fails")
# A card's size still sets how large an expandable segment can get, so a close call is replayed.
_AMPLE = 1.25


def verdict_on(gpu: Gpu, bench: Bench, with_no_limit: int) -> str:
    rooms = gpu.rooms
    assert rooms is not None
    if bench.floor > rooms.high:
        return "fails"
    if bench.fraction == 1 and with_no_limit * _AMPLE <= rooms.low:
        return "fits"
    machine = Machine(gpu)
    passes = {
        bench.floor <= room and bench.on(replace(machine, capacity=room)).passed
        for room in (rooms.low, rooms.expected, rooms.high)
    }
    return "tight" if len(passes) > 1 else "fits" if True in passes else "fails"


def about_older_cards(part: DeviceTrace, verdicts: Sequence[str]) -> list[str]:
    """For the first card that passes although it may lack the kernels of the trace's own."""
    passing = (gpu for gpu, word in zip(known_gpus(), verdicts, strict=True) if word != "fails")
    older = (gpu for gpu in passing if (gpu.capability or AMPERE) < AMPERE)
    return [doubt for gpu in islice(older, 1) for doubt in about_card(part, Machine(gpu))]


def worst_verdicts(columns: Iterable[Sequence[str]]) -> list[str]:
    """For each card, the worst over several GPUs or ranks."""
    return [max(verdicts, key=VERDICTS.index) for verdicts in zip(*columns, strict=True)]
