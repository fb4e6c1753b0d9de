"""Running a job's ranks in turn, and one again once the others have left it what it lacked."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from allocsim._inject.virtual import rank_messages
from allocsim.launch.virtual import rank_files
from allocsim.launch.virtual.launcher import LaunchOptions
from allocsim.launch.virtual.rank_run import Progress, RankRun, run_rank
from allocsim.run_record import MissedMessage

MOST_RANKS, _MOST_RUNS_EACH = 8, 4


def run_ranks(
    options: LaunchOptions, progress: Progress, is_alone: bool, ends_at_failure: bool
) -> tuple[list[RankRun], set[int]]:
    """Also gives the ranks that are left, as only a run can show that a rank is like the others.

    With ``is_alone``, another rank runs only for an object or a file that this one needs.
    """
    most = options.ranks if options.time_limit == 0 else MOST_RANKS
    runs: dict[int, RankRun] = {}
    files_then: dict[int, list[rank_files.Written]] = {}
    files: list[rank_files.Written] = []
    counts: Counter[int] = Counter()
    coming = options
    while True:
        files_then[coming.rank] = files
        last = runs[coming.rank] = run_rank(coming, progress)
        counts[coming.rank] += 1
        first, files = runs[options.rank], rank_files.written(options.messages)
        left = (_awaited(runs) if is_alone else _all_ranks(first)) - runs.keys()
        # Ranks that write files may well read each other's.
        may_lack = first.launch.journal.missed or first.options.rank or _wrote_files(first)
        has_crashed = first.fits is None and not may_lack
        is_settled = ends_at_failure and last.fits is False and not is_alone
        if last.launch.interruption or is_settled or has_crashed:
            return ([first], set()) if is_alone else (list(runs.values()), left)
        sent = rank_messages.read(options.messages)
        stale = {
            rank
            for rank, each in runs.items()
            if _missed_a_message(each, sent)
            or rank_files.lacked_a_file(options.messages, rank, files_then[rank], files)
        }
        again = [rank for rank in stale if counts[rank] < _MOST_RUNS_EACH]
        may_exchange = options.is_contained and len(runs) == options.ranks and not is_alone
        unlike = [r for r in unlike_reads(runs.values()) if not runs[r].options.has_peers]
        if (rank := _next(runs, left, most - len(runs))) is not None:
            coming = replace(options, rank=rank)
            progress(f"running rank {rank} of {options.ranks:,}")
        elif again or (unlike and may_exchange):
            rank = max(again) if again else min(unlike)
            has_peers = runs[rank].options.has_peers or not again
            coming = replace(options, rank=rank, has_peers=has_peers)
            progress(f"rank {rank} runs again, with what it lacked from the others")
        else:
            return ([first], set()) if is_alone else (list(runs.values()), left | stale)


def unlike_reads(runs: Collection[RankRun]) -> dict[int, list[str]]:
    """By rank, the lines that may have gone otherwise with the other ranks' true data.

    Each took the others to hold its own. That was right where all of them read the same.
    """
    reads = {each.options.rank: each.launch.journal.mirrored for each in runs}
    counts = Counter(key for own in reads.values() for key in {(r.line, r.checksum) for r in own})
    ranks = next(iter(runs)).options.ranks
    lines = {
        rank: [line for r in own if counts[r.line, r.checksum] < ranks for line in r.decided]
        for rank, own in reads.items()
    }
    return {rank: found for rank, found in lines.items() if found}


def _wrote_files(run: RankRun) -> bool:
    return bool(run.launch.journal.joined and run.launch.sandbox.changes)


def _all_ranks(first: RankRun) -> set[int]:
    """An inference engine gives the workers of a stage equal shares, so one of each stands in."""
    journal = first.launch.journal
    is_engine = "ready" in journal.stop_reasons or "refused" in journal.stop_reasons
    return set(journal.engine_stages if is_engine else range(first.options.ranks))


def _awaited(runs: dict[int, RankRun]) -> set[int]:
    """Rank 0 writes most of the files that the others need."""
    waiting = (each for each in runs.values() if each.is_waiting)
    senders = {missed.sender for each in waiting for missed in each.launch.journal.missed}
    return senders or {0 for each in runs.values() if each.fits is None}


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


def _missed_a_message(done: RankRun, sent: dict[int, rank_messages.Sent]) -> bool:
    """Whether a message that the rank missed has been sent since, and is not what it assumed."""

    def differs(missed: MissedMessage) -> bool:
        messages = sent.get(missed.sender, {}).get((missed.receiver, missed.shape), [])
        return any(m not in (None, missed.assumed) for m in messages[missed.index :][:1])

    return any(map(differs, done.launch.journal.missed))
