"""Choosing the ranks to play, and playing one again once its peers have sent what it missed."""

from dataclasses import replace
from typing import Any

from allocsim._inject.virtual import mailbox
from allocsim.launch.virtual.launcher import LaunchOptions
from allocsim.launch.virtual.rank_run import Progress, RankRun, play_rank

_MOST_RANKS, _MOST_PLAYS_EACH = 8, 4


def play_ranks(
    options: LaunchOptions, progress: Progress, is_alone: bool
) -> tuple[list[RankRun], set[int]]:
    """Each rank names those that may differ from it. Also gives those that were not played.

    With ``is_alone``, another rank is played only for an object that this one waits for.
    """
    plays: dict[int, RankRun] = {}
    order = [options.rank]
    while True:
        last = plays[order[-1]] = play_rank(replace(options, rank=order[-1]), progress)
        options, first = last.options, plays[order[0]]
        wanted = _wanted(list(plays.values()), is_alone)
        if last.launch.interruption or (first.fits is None and not first.launch.journal["missed"]):
            break
        sent = mailbox.read(options.messages)
        stale = [
            rank
            for rank, play in plays.items()
            if order.count(rank) < _MOST_PLAYS_EACH and _is_stale(play, sent)
        ]
        if wanted and len(plays) < _MOST_RANKS:
            order.append(_next(plays, wanted))
            progress(f"rank {order[-1]} may differ, so it is played too")
        elif stale:
            order.append(max(stale))
            progress(f"rank {order[-1]} is played again, with what the others have sent it")
        else:
            break
    return ([first], set()) if is_alone else (list(plays.values()), wanted)


def _wanted(plays: list[RankRun], is_alone: bool) -> set[int]:
    wanted: set[int] = set()
    for play in plays:
        journal = play.launch.journal
        if not is_alone:
            wanted.update(journal["peer"], *journal["ranks"])
        elif play.is_waiting:
            wanted.update(sender for sender, *_ in journal["missed"])
    return wanted.intersection(range(plays[0].options.ranks)) - {p.options.rank for p in plays}


def _next(plays: dict[int, RankRun], wanted: set[int]) -> int:
    """They go in rising order, so that each gets what the one before it has sent."""
    peers = wanted & {peer for play in plays.values() for peer in play.launch.journal["peer"]}
    if len(plays) < _MOST_RANKS - 1:
        return min(peers or wanted)
    last = next(iter(plays.values())).options.ranks - 1  # A pipeline's last stage has the loss.
    return last if peers and last not in plays else max(wanted)


def _is_stale(play: RankRun, sent: dict[int, mailbox.Sent]) -> bool:
    """Whether a message that the rank missed has been sent since, and is not what it assumed."""

    def differs(sender: int, receiver: int | None, shape: str, index: int, assumed: Any) -> bool:
        messages = sent.get(sender, {}).get((receiver, shape), [])
        return index < len(messages) and messages[index] not in (None, assumed)

    return any(differs(*missed) for missed in play.launch.journal["missed"])
