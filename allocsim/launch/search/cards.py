"""The smallest or cheapest card that a job fits: shortlisted by replay, and confirmed by a run."""

import os
from collections.abc import Callable, Iterator
from threading import Event
from typing import Any, NamedTuple, TypeVar

from allocsim.analysis.replay import Result, replay
from allocsim.analysis.replay.assumptions import AMPERE
from allocsim.analysis.replay.capacity import machine_for
from allocsim.errors import InputError
from allocsim.launch.search.prices import read_prices
from allocsim.launch.search.trials import Outcome, Trials, least_room
from allocsim.models.gpus import Gpu, GpuOrName, Machine, find_gpu, known_gpus

T = TypeVar("T")
Offers = list[tuple[Gpu, float | None]]

NEW_ENOUGH = "H100"
"""It has every kind of kernel, and every build of torch supports it."""
_OLDEST_CAPABILITY = 7.5  # That torch's wheels for CUDA 13 run on.
_NEAR_MISS = 0.005  # Another card's smaller workspaces may make up for so much.
_NEAR_FIT = 0.15  # Workspaces have moved a measured job's peak by up to 14%.
_LIMITLESS = -1


class Card(NamedTuple):
    card: str
    fits: bool | None
    """None where only a run could tell, and none did."""
    price: float | None
    headroom: int | None
    """Its room, less the least in which the job passes."""
    was_run: bool = False
    """The others were judged by a replay."""
    is_too_old: bool = False


class CardChoice(NamedTuple):
    chosen: str | None
    cards: tuple[Card, ...]
    """The smallest or cheapest first."""

    def to_dict(self) -> dict[str, Any]:
        return {"gpu": self.chosen, "cards": [each._asdict() for each in self.cards]}


def offers_for(gpu: GpuOrName, prices: str | os.PathLike[str] | None) -> Offers | None:
    """The cards to choose from, in order, or None unless ``gpu`` is ``any``."""
    if not (isinstance(gpu, str) and gpu.strip().lower() == "any"):
        if prices is not None:
            raise InputError("--prices goes with --gpu any")
        return None
    if prices is not None:
        return [*read_prices(prices)]
    return [(card, None) for card in sorted(usable_cards(), key=lambda card: card.capacity or 0)]


def usable_cards() -> Iterator[Gpu]:
    return (card for card in known_gpus() if _generation(card) >= _OLDEST_CAPABILITY)


def choose_card(
    offers: Offers,
    attempt: Callable[[Gpu, bool, Event], Outcome[T]],
    progress: Callable[[str], None],
    in_parallel: bool = True,
) -> tuple[Outcome[T], CardChoice, int | None]:
    """``attempt`` runs the job on a card, with its limit lifted if the flag is set.

    The outcome is the chosen card's or, if none fits, that of the last that was tried. The
    number is that of a signal which cut the search short.
    """
    reference, cards = find_gpu(NEW_ENOUGH), [card for card, _ in offers]
    trials = Trials[int, T](
        lambda i, cancel: attempt(reference if i < 0 else cards[i], i < 0, cancel), in_parallel
    )
    trials.on_wait = lambda i: progress("with no limit" if i < 0 else f"on the {cards[i].name}")
    rows: list[Card] = []
    with trials:
        whole = trials.get(_LIMITLESS)
        if whole.result is None or whole.fits is None:
            return whole, CardChoice(None, ()), None
        room = least_room(whole.result)
        rows = [_replayed(whole.result, room, *offer) for offer in offers]
        waiting = [
            place
            for place, row in enumerate(rows)
            if row.fits is not False or -_NEAR_MISS * room < (row.headroom or 0) < 0
        ]
        # Where none is likely, the largest shows how far off the job is.
        waiting = waiting or [max(range(len(rows)), key=lambda i: cards[i].capacity or 0)]
        while waiting:
            place, *waiting = waiting
            outcome, card = trials.get(place, waiting), cards[place]
            rows[place] = _confirmed(rows[place], outcome)
            if outcome.fits:
                break
            if outcome.fits is None and _generation(card) < _generation(reference):
                for i in (
                    i for i in range(len(rows)) if _generation(cards[i]) <= _generation(card)
                ):
                    rows[i] = rows[i]._replace(fits=False, headroom=None, is_too_old=True)
                waiting = [i for i in waiting if not rows[i].is_too_old]
    if not (tried := [place for place in trials.done if place != _LIMITLESS]):
        return trials.done[_LIMITLESS], CardChoice(None, tuple(rows)), trials.interruption
    last = trials.done[tried[-1]]
    chosen = cards[tried[-1]].name if last.fits else None
    return last, CardChoice(chosen, tuple(rows)), trials.interruption


def _replayed(whole: Result, room: int, card: Gpu, price: float | None) -> Card:
    capacity = machine_for(whole.worst.trace, Machine.choose(card, None)).capacity or 0
    if capacity < room * (1 - _NEAR_MISS) or not replay(whole.trace, gpu=card).fits:
        return Card(card.name, False, price, capacity - room if capacity < room else None)
    # Its workspaces may be larger, and an older card may lack the kernels that the run used.
    if capacity < room * (1 + _NEAR_FIT) or _generation(card) < AMPERE:
        return Card(card.name, None, price, None)
    return Card(card.name, True, price, capacity - room)


def _confirmed(row: Card, outcome: Outcome[Any]) -> Card:
    headroom = None
    if outcome.result and outcome.fits:
        headroom = max((outcome.result.worst.capacity or 0) - least_room(outcome.result), 0)
    return row._replace(fits=outcome.fits, headroom=headroom, was_run=True)


def _generation(card: Gpu) -> float:
    return card.compute_capability or 0
