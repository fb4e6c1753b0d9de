"""Which of the known cards a job fits."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, replace
from itertools import islice

from allocsim._util.notes import Note
from allocsim.analysis.replay.assumptions import AMPERE, about_card
from allocsim.analysis.tune.capacity_search import CapacitySearch
from allocsim.models.gpus import Machine, known_gpus
from allocsim.trace import DeviceTrace, Trace

VERDICTS = ("fits", "tight", "fails")
# A card's size still sets how large an expandable segment can get, so a close call is replayed.
_AMPLE = 1.25


def verdict_on(
    machine: Machine,
    search: CapacitySearch,
    with_no_limit: int,
    fits: Callable[[bool, int], bool],
) -> str:
    """One of ``VERDICTS`` for a card, from replays at its capacity and its range's ends.

    ``fits`` is the verdict's rule. It takes whether the replay had an OOM, and the capacity.
    """

    def fits_in(capacity: int) -> bool:
        if search.floor > capacity:
            return False
        if not search.model.has_own_limit and with_no_limit * _AMPLE <= capacity:
            return fits(False, capacity)
        sized = replace(machine, capacity=capacity)
        trial = search.on(sized)
        return fits(
            not trial.passed or trial.caught > 0,
            sized.share_of_capacity(search.fraction) or 0,
        )

    assert machine.capacity is not None
    capacity_range = (
        astuple(machine.capacity_range) if machine.capacity_range else (machine.capacity,)
    )
    if (
        not search.model.has_own_limit
        and with_no_limit <= capacity_range[0]
        and fits_in(capacity_range[0])
    ):
        return "fits"
    if not fits_in(machine.capacity):
        return "fails"
    others = set(capacity_range) - {machine.capacity}
    return "fits" if all(map(fits_in, others)) else "tight"


def about_older_cards(
    trace: Trace, device_trace: DeviceTrace, verdicts: Sequence[str]
) -> list[Note]:
    """For the first card that passes although it may lack the kernels of the trace's own."""
    passing = (gpu for gpu, word in zip(known_gpus(), verdicts, strict=True) if word != "fails")
    older = (gpu for gpu in passing if (gpu.compute_capability or AMPERE) < AMPERE)
    return [
        note for gpu in islice(older, 1) for note in about_card(trace, device_trace, Machine(gpu))
    ]


def worst_verdicts(columns: Iterable[Sequence[str]]) -> list[str]:
    """For each card, the worst over several GPUs or ranks."""
    return [max(verdicts, key=VERDICTS.index) for verdicts in zip(*columns, strict=True)]
