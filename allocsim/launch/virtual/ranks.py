"""Running a job's ranks in turn, and one again once its peers have sent what it missed."""

from dataclasses import replace

from allocsim._inject.virtual import rank_messages
from allocsim.launch.virtual.launcher import LaunchOptions
from allocsim.launch.virtual.rank_run import Progress, RankRun, run_rank
from allocsim.run_record import MissedMessage

MOST_RANKS, _MOST_RUNS_EACH = 8, 4


def run_ranks(
    options: LaunchOptions, progress: Progress, is_alone: bool, ends_at_failure: bool
) -> tuple[list[RankRun], set[int]]:
    """Also gives the ranks that are left, as only a run can show that a rank is like the others.

    With ``is_alone``, another rank runs only for an object that this one waits for.
    """
    most = options.ranks if options.time_limit == 0 else MOST_RANKS
    runs: dict[int, RankRun] = {}
    order = [options.rank]
    while True:
        last = runs[order[-1]] = run_rank(replace(options, rank=order[-1]), progress)
        first = runs[order[0]]
        left = (_awaited(runs) if is_alone else _all_ranks(first)) - runs.keys()
        is_settled = ends_at_failure and last.fits is False and not is_alone
        has_crashed = first.fits is None and not first.launch.journal.missed
        if last.launch.interruption or is_settled or has_crashed:
            break
        sent = rank_messages.read(options.messages)
        stale = [
            rank
            for rank, each in runs.items()
            if order.count(rank) < _MOST_RUNS_EACH and _is_stale(each, sent)
        ]
        if (rank := _next(runs, left, most - len(runs))) is not None:
            order.append(rank)
            progress(f"running rank {rank} of {options.ranks:,}")
        elif stale:
            order.append(max(stale))
            progress(f"rank {order[-1]} runs again, with what the others have sent it")
        else:
            break
    return ([first], set()) if is_alone else (list(runs.values()), left)


def _all_ranks(first: RankRun) -> set[int]:
    """An inference engine gives the workers of a stage equal shares, so one of each stands in."""
    journal = first.launch.journal
    is_engine = "ready" in journal.stop_reasons or "refused" in journal.stop_reasons
    return set(journal.engine_stages if is_engine else range(first.options.ranks))


def _awaited(runs: dict[int, RankRun]) -> set[int]:
    waiting = (each for each in runs.values() if each.is_waiting)
    return {missed.sender for each in waiting for missed in each.launch.journal.missed}


def _next(runs: dict[int, RankRun], left: set[int], room: int) -> int | None:
    """They go in rising order, so that each gets what the one before it has sent.

    Of too many, only those run that are the most likely to differ: a pipeline's, and the last.
    """
    if len(left) <= room:
        return min(left, default=None)
    peers = left & {peer for each in runs.values() for peer in each.launch.journal.peers}
    if peers and room > 1:
        return min(peers)
    return max(left) if room and max(left) > max(runs) else None


def _is_stale(done: RankRun, sent: dict[int, rank_messages.Sent]) -> bool:
    """Whether a message that the rank missed has been sent since, and is not what it assumed."""

    def differs(missed: MissedMessage) -> bool:
        messages = sent.get(missed.sender, {}).get((missed.receiver, missed.shape), [])
        return any(m not in (None, missed.assumed) for m in messages[missed.index :][:1])

    return any(map(differs, done.launch.journal.missed))
