"""How much a job needs, from a run with no limit, and which cards have that much."""

import os
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from allocsim.analysis.replay import Result, replay
from allocsim.analysis.replay.assumptions import AMPERE
from allocsim.analysis.replay.capacity import machine_for
from allocsim.launch.virtual.rank_run import RankRun, run_rank
from allocsim.launch.virtual.virtual_gpu import ENOUGH_FOR_ANYTHING
from allocsim.models.gpus import Gpu, Machine, known_gpus
from allocsim.trace.parts import PARTS

_CARDS_NAMED = 3
_FEWEST_SECONDS = 45
_MANY_STEPS, _LONG_WAIT = 1000, 35
_MOST_RESERVED_PER_BYTE = 1.5
_SIZED_BY_THE_CARD = ENOUGH_FOR_ANYTHING // 16  # Such a tensor is a share of what seemed free.


@dataclass(frozen=True)
class Need:
    result: Result
    """Of the run with no limit."""
    is_lower_bound: bool
    """That run didn't cover the whole job."""
    cards: tuple[str, ...]
    """The smallest that it fits."""
    setting: str | None
    """An allocator setting with which all of it fits the card that was asked for."""
    capacity: int | None
    """That card's room, beside the context of the whole job."""
    traces: list[bytes] = field(repr=False)
    """The files of that run, until they are saved."""

    @property
    def tensors(self) -> int:
        return self.result.worst.trace.peak_requested

    @property
    def reserved(self) -> int | None:
        """None where it is mostly cache, which a card with a limit would have emptied."""
        if not self.result.model.is_pool:
            return self.result.worst.peak.committed
        reserved = self.result.worst.peak.reserved
        return reserved if reserved < _MOST_RESERVED_PER_BYTE * self.tensors else None

    @property
    def parts(self) -> dict[str, int]:
        """With no limit the cache is never emptied, so its size says nothing and is left out."""
        return {part: self.result.parts.sizes[part] for part in PARTS}

    def to_dict(self) -> dict[str, Any]:
        return {
            "tensors": self.tensors,
            "reserved": self.reserved,
            "is_lower_bound": self.is_lower_bound,
            "cards": list(self.cards),
            "setting": self.setting,
            "parts": self.parts,
        }


def can_find_need(failed: RankRun) -> bool:
    """A run with no limit tells nothing of a script that sizes itself by the OOMs that it catches,
    that limits itself to a share of the card, or whose processes share it. A second run of tests
    would replace their reports.
    """
    options, verdict = failed.options, failed.results[0].worst.verdict
    is_fatal = verdict.failure in ("oom", "library") and not verdict.caught
    is_alone = len(failed.results) == 1 and verdict.cause != "other_process"
    has_card = is_alone and failed.results[0].worst.model.memory_fraction == 1
    may_repeat = options.is_contained and not failed.launch.journal.under_pytest
    return may_repeat and has_card and is_fatal and not failed.launch.interruption


def is_too_late(failed: list[RankRun]) -> bool:
    """Whether the OOM came after so long a loop that nobody would wait for it twice."""
    steps = max(each.results[0].worst.verdict.steps or 0 for each in failed)
    return steps > _MANY_STEPS and sum(each.launch.seconds for each in failed) > _LONG_WAIT


def find_need(failed: RankRun) -> Need | None:
    seconds = max(failed.launch.seconds, _FEWEST_SECONDS)
    limit = min(failed.options.time_limit or seconds, seconds)
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        silent = {"stdout": nowhere.fileno(), "stderr": nowhere.fileno()}
        options = replace(failed.options, limitless=True, deadline=limit, **silent)  # type: ignore[arg-type]
        whole = run_rank(options, lambda _: None)
    if not whole.results or whole.results[0].worst.oom or whole.launch.interruption:
        return None
    result, gpu = whole.results[0], failed.options.gpu
    on_card = failed.results[0].worst
    if (
        result.worst.trace.peak_requested
        < on_card.trace.peak_requested - on_card.peak.reserved // 100
    ):
        return None  # It didn't get as far, or it asked how large the card is.
    largest, before = (each.trace.sizes.max(initial=0) for each in (result.worst, on_card))
    if largest > max(before, _SIZED_BY_THE_CARD):
        return None
    setting = result.model.setting_against_fragmentation
    conf = ",".join(filter(None, (result.trace.conf, setting)))
    helps = setting and _fits(result, gpu, conf)
    return Need(
        result,
        is_lower_bound=result.worst.verdict.coverage not in ("whole", "no_training"),
        cards=tuple(islice((c.name for c in _larger_cards(gpu) if _fits(result, c)), _CARDS_NAMED)),
        setting=setting if helps else None,
        capacity=machine_for(result.worst.trace, Machine.choose(gpu, None)).capacity,
        traces=whole.launch.traces,
    )


def _larger_cards(gpu: Gpu) -> list[Gpu]:
    """An older card may lack the kernels that the run used, and need more for that reason."""
    oldest = min(gpu.compute_capability or 0, AMPERE)
    cards = (card for card in known_gpus() if (card.compute_capability or 0) >= oldest)
    return [card for card in cards if (card.capacity or 0) > (gpu.capacity or 0)]


def _fits(result: Result, gpu: Gpu, conf: str | None = None) -> bool:
    if result.worst.trace.peak_requested > (gpu.capacity or 0):
        return False
    other = replay(result.trace, gpu=gpu, conf=conf)
    # A cache that fills any card makes the job seem tight on each.
    is_ample = _MOST_RESERVED_PER_BYTE * other.worst.trace.peak_requested < (gpu.capacity or 0)
    is_tight = other.worst.verdict.is_tight and not is_ample
    return other.fits and not (is_tight or other.worst.hinges_on_workspaces)
