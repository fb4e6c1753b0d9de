"""Which of the known cards a job fits."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, replace
from itertools import islice

from allocsim.gpus import Machine, known_gpus
from allocsim.replaying.assumptions import AMPERE, about_card
from allocsim.trace import DeviceTrace
from allocsim.tuning.bench import Bench

VERDICTS = ("fits", "tight", "fails")
# A card's size still sets how large an expandable segment can get, so a close call is replayed.
_AMPLE = 1.25


def verdict_on(
    machine: Machine, bench: Bench, with_no_limit: int, fits: Callable[[bool, int], bool]
) -> str:
    """``fits`` is the verdict's rule. It takes whether the replay had an OOM, and the room."""

    def fits_in(room: int) -> bool:
        if bench.floor > room:
            return False
        if bench.fraction == 1 and with_no_limit * _AMPLE <= room:
            return fits(False, room)
        sized = replace(machine, capacity=room)
        trial = bench.on(sized)
        return fits(not trial.passed or trial.caught > 0, sized.share_of_room(bench.fraction) or 0)

    assert machine.capacity is not None
    rooms = astuple(machine.rooms) if machine.rooms else (machine.capacity,)
    if bench.fraction == 1 and with_no_limit <= rooms[0] and fits_in(rooms[0]):
        return "fits"
    answers = set(map(fits_in, rooms))
    return "tight" if len(answers) > 1 else "fits" if True in answers else "fails"


def about_older_cards(part: DeviceTrace, verdicts: Sequence[str]) -> list[str]:
    """For the first card that passes although it may lack the kernels of the trace's own."""
    passing = (gpu for gpu, word in zip(known_gpus(), verdicts, strict=True) if word != "fails")
    older = (gpu for gpu in passing if (gpu.capability or AMPERE) < AMPERE)
    return [doubt for gpu in islice(older, 1) for doubt in about_card(part, Machine(gpu))]


def worst_verdicts(columns: Iterable[Sequence[str]]) -> list[str]:
    """For each card, the worst over several GPUs or ranks."""
    return [max(verdicts, key=VERDICTS.index) for verdicts in zip(*columns, strict=True)]
