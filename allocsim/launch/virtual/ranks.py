"""Running a job's ranks in turn, and one again once the others have left it what it lacked."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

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
    job = _Job(options, is_alone)
    coming: LaunchOptions | None = options
    while coming:
        last = job.run(coming, progress)
        if last is not job.first and last.launch.problem and not last.is_waiting:
            progress(last.launch.problem)
        is_sure = last.options.has_peers or not any(r.decided for r in last.launch.journal.mirrored)
        is_settled = ends_at_failure and last.fits is False and is_sure and not is_alone
        if last.launch.interruption or is_settled or job.has_crashed:
            break
        if coming := job.another_rank():
            progress(f"running rank {coming.rank} of {options.ranks:,}")
        elif coming := job.another_try():
            progress(f"rank {coming.rank} runs again, with what it lacked from the others")
    job.note_files_read_in_part()
    if is_alone:
        return [job.first], set()
    return list(job.runs.values()), job.left | job.lacking_files() | job.lacking_messages()


class _Job:
    def __init__(self, options: LaunchOptions, is_alone: bool) -> None:
        self._options, self._is_alone = options, is_alone
        self.runs: dict[int, RankRun] = {}
        self._counts: Counter[int] = Counter()
        self._files: list[rank_files.Written] = []
        self._files_before: dict[int, list[rank_files.Written]] = {}
        self._lookups: dict[int, rank_files.Lookups] = {}

    def run(self, options: LaunchOptions, progress: Progress) -> RankRun:
        rank = options.rank
        lacked = self._files_lacked_by(rank) if rank in self.runs else []
        done = self.runs[rank] = run_rank(options, progress)
        self._counts[rank] += 1
        self._files_before[rank], self._files = self._files, rank_files.written(options.messages)
        self._lookups[rank] = rank_files.Lookups(options.messages, rank)
        # It may have looked elsewhere this time, as in a folder that is named by the clock. Or the
        # others may have used what it gave to their collectives before it had the file.
        is_late = any(each.options.has_peers for each in self.runs.values())
        if lacked and (is_late or not any(map(self._lookups[rank].would_find, lacked))):
            done.launch.journal.shared.append(Path(lacked[0].path).name)
        return done

    def note_files_read_in_part(self) -> None:
        for rank, lookups in self._lookups.items():
            names = (Path(path).name for path in lookups.read_in_part(self._files))
            self.runs[rank].launch.journal.shared.extend(names)

    def _files_lacked_by(self, rank: int) -> list[rank_files.Written]:
        return self._lookups[rank].lacked(self._files_before[rank], self._files)

    @property
    def first(self) -> RankRun:
        return self.runs[self._options.rank]

    @property
    def has_crashed(self) -> bool:
        """For a cause that no other rank can mend. Those that write files may share them."""
        launch = self.first.launch
        writes = launch.journal.joined and launch.sandbox.changes
        return self.first.fits is None and not (
            launch.journal.missed or self._options.rank or writes
        )

    @property
    def left(self) -> set[int]:
        wanted = _awaited(self.runs) if self._is_alone else _all_ranks(self.first)
        return wanted - self.runs.keys()

    def lacking_files(self) -> set[int]:
        return set(filter(self._files_lacked_by, self.runs))

    def lacking_messages(self) -> set[int]:
        sent = rank_messages.read(self._options.messages)
        return {rank for rank, each in self.runs.items() if _missed_a_message(each, sent)}

    def another_rank(self) -> LaunchOptions | None:
        most = self._options.ranks if self._options.time_limit == 0 else MOST_RANKS
        rank = _next(self.runs, self.left, most - len(self.runs))
        return None if rank is None else replace(self._options, rank=rank)

    def another_try(self) -> LaunchOptions | None:
        """Collectives come last, as what a rank gives to them may depend on the rest."""
        options = self._options
        lacking = self.lacking_messages() | (
            self.lacking_files() if options.is_contained else set()
        )
        if again := [rank for rank in lacking if self._counts[rank] < _MOST_RUNS_EACH]:
            return replace(
                options, rank=max(again), has_peers=self.runs[max(again)].options.has_peers
            )
        if self._is_alone or len(self.runs) < options.ranks or not options.is_contained:
            return None
        unlike = (r for r in unlike_reads(self.runs.values()) if not self.runs[r].options.has_peers)
        return next((replace(options, rank=rank, has_peers=True) for rank in unlike), None)


def unlike_reads(runs: Collection[RankRun]) -> dict[int, list[str]]:
    """By rank, the lines that may have gone otherwise with the other ranks' true data.

    Each took the others to hold its own. That was right where all of them read the same.
    """
    reads = {each.options.rank: each.launch.journal.mirrored for each in runs}
    counts = Counter(key for own in reads.values() for key in {(r.line, r.checksum) for r in own})
    ranks = max((each.options.ranks for each in runs), default=1)
    lines = {
        rank: [line for r in own if counts[r.line, r.checksum] < ranks for line in r.decided]
        for rank, own in reads.items()
    }
    return {rank: found for rank, found in lines.items() if found}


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
