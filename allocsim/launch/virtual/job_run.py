"""One run of a job: each of its ranks, and then what it would take to fit."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import TypeVar

from allocsim._util.scratch import scratch_folder
from allocsim.analysis.replay import Result, replay
from allocsim.errors import InputError
from allocsim.launch.search.cards import NEW_ENOUGH
from allocsim.launch.virtual.launcher import Launch, LaunchOptions
from allocsim.launch.virtual.need import Need, can_find_need, find_need, is_too_late
from allocsim.launch.virtual.rank_run import Progress, RankRun, result_with, run_rank, severity_key
from allocsim.launch.virtual.ranks import run_ranks, unlike_reads
from allocsim.launch.virtual.run_result import Run
from allocsim.models.gpus import find_gpu

T = TypeVar("T")

_WHOLE = ("whole", "no_training")
_TIMED_OUT = 124  # As timeout(1) has it.
_NO_TRACE = (
    "no Python process allocated on the GPU, nor did any other. Check that the program chooses "
    "CUDA. JAX and TensorFlow need the real driver, so for those run 'allocsim record' on a GPU"
)


def run_job(options: LaunchOptions, progress: Progress, is_alone: bool, finds_need: bool) -> Run:
    """With ``is_alone`` only the rank in ``options`` is asked for."""
    with scratch_folder() as folder:
        (messages := folder / "messages").mkdir()
        options = replace(options, messages=messages)
        runs, skipped_ranks = run_ranks(options, progress, is_alone, not finds_need)
        first = runs[0].launch
        if not runs[0].results and (first.problem or not first.has_failed):
            refused = f". The run refused {', '.join(first.sandbox.refusals)}; --online allows that"
            raise InputError(first.problem or _NO_TRACE + refused * bool(first.sandbox.refusals))
        need = None
        failed = [each for each in runs if each.fits is False]
        if finds_need and failed and all(map(can_find_need, failed)) and not is_too_late(failed):
            progress("it does not fit, so it runs again without a limit, to see how much it needs")
            # Ranks that failed alike are taken to need the same.
            unlike = {each.results[0].worst.peak: each for each in reversed(failed)}
            needs = {each.options.rank: find_need(each) for each in unlike.values()}
            need = _largest(list(needs.values()))
            runs = [_with_whole_trace(each, needs.get(each.options.rank)) for each in runs]
        lacks = _what_the_card_lacks(runs[0], progress) if finds_need else None
    return replace(
        _outcome(runs, skipped_ranks),
        need=need and replace(need, traces=[]),
        is_one_rank=is_alone and options.ranks > 1,
        too_old=(options.gpu.name, lacks) if lacks else None,
    )


def _what_the_card_lacks(failed: RankRun, progress: Progress) -> str | None:
    """The job's error, if it doesn't get that on a newer card."""
    options, errors = failed.options, failed.launch.journal.about_the_card
    newer = find_gpu(NEW_ENOUGH)
    is_older = (options.gpu.compute_capability or 0) < (newer.compute_capability or 0)
    may_repeat = options.is_contained and not failed.launch.interruption
    if not (failed.fits is None and errors and is_older and may_repeat):
        return None
    progress("the card may be too old for it, so it runs again on a newer one")
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        silent = replace(options, stdout=nowhere.fileno(), stderr=nowhere.fileno())
        again = run_rank(replace(silent, gpu=newer, limitless=True), lambda _: None)
    return errors[0] if again.fits and not again.launch.interruption else None


def _with_whole_trace(failed: RankRun, need: Need | None) -> RankRun:
    """A trace that stops at the OOM would lead ``tune`` to a setting that only delays it."""
    if need is None:
        return failed
    # A replay empties the cache to make room for the context, which a library can't do.
    is_library = failed.results[0].worst.verdict.failure == "library"
    if is_library and replay(need.result.trace, gpu=failed.options.gpu).fits:
        return failed
    return replace(failed, launch=failed.launch._replace(traces=need.traces))


def _largest(needs: list[Need | None]) -> Need | None:
    known = [need for need in needs if need]
    return max(known, key=lambda need: need.tensors) if len(known) == len(needs) else None


def _outcome(runs: list[RankRun], skipped_ranks: set[int]) -> Run:
    is_pipeline = any(each.launch.journal.peers for each in runs)
    # The other ranks of a pipeline are sure to differ, so nothing can be said without them.
    unknown = [each for each in runs[1:] if each.fits is None and not is_pipeline]
    runs = [each for each in runs if each not in unknown]
    failed = next((each for each in runs if each.fits is None), None)
    ranked = sorted(
        (p for p in runs if p.results), key=lambda p: severity_key(p.results[0]), reverse=True
    )
    worst = ranked[0] if ranked and (failed is None or ranked[0].fits is False) else failed
    assert worst is not None
    unknown_ranks = tuple(sorted({*skipped_ranks, *(each.options.rank for each in unknown)}))
    results = list(_for_the_job(ranked, unknown_ranks))
    result = results[ranked.index(worst)] if worst.results else None
    status = worst.launch.status
    if result and worst.fits is not None:
        run = result.worst.trace.virtual_run
        is_timed_out = result.fits and run and run.stop_reason == "time_limit" and not run.steps
        status = status or (_TIMED_OUT if is_timed_out else result.worst.verdict.status)
    launches = [each.launch for each in runs]

    def in_all(listed: Callable[[Launch], Iterable[T]]) -> tuple[T, ...]:
        return tuple(dict.fromkeys(each for done in launches for each in listed(done)))

    return Run(
        status=next((done.status for done in launches if done.interruption), status),
        has_failed=worst.launch.has_failed,
        result=result,
        problem=worst.launch.problem,
        diverted=in_all(lambda done: done.sandbox.changes),
        blocked=in_all(lambda done: (*done.journal.blocked, *done.sandbox.refusals)),
        unlisted_hosts=in_all(lambda done: done.journal.unlisted_hosts),
        contacted=in_all(lambda done: done.journal.contacted),
        spared=in_all(lambda done: done.sandbox.spared),
        kept=in_all(lambda done: done.sandbox.kept),
        files=tuple(_files(ranked)),
        sightings=tuple(launches[0].journal.sightings),
        is_pytest=bool(worst.launch.journal.under_pytest),
        processes=len(worst.results),
        rank=worst.options.rank,
        ranks=tuple(results),
        unknown_ranks=unknown_ranks,
    )


def _for_the_job(runs: list[RankRun], unknown_ranks: tuple[int, ...]) -> Iterator[Result]:
    """Each rank's result, with what the other ranks covered."""
    devices = {each.options.rank: each.results[0].worst for each in runs}
    ran = {line for each in runs for line in each.launch.journal.lines_run}
    infos = filter(None, (each.trace.virtual_run for each in devices.values()))
    lines = dict.fromkeys(line for each in infos for line in each.not_reached if line not in ran)
    # One that doesn't train beside others that do may have lacked a file that they wrote.
    trains = any(each.verdict.coverage == "whole" for each in devices.values())
    whole = _WHOLE[:1] if trains else _WHOLE
    partial = sorted(rank for rank, each in devices.items() if each.verdict.coverage not in whole)
    unlike = tuple(dict.fromkeys(chain(*unlike_reads(runs).values())))
    shared = tuple(dict.fromkeys(chain(*map(_shared_by, runs))))
    for own in runs:
        result = own.results[0]
        if own.options.ranks > 1 and (info := result.worst.trace.virtual_run):
            info = replace(
                info,
                not_reached=tuple(lines),
                ranks=tuple(sorted(devices)),
                partial_ranks=tuple(partial) if result.worst.verdict.coverage in _WHOLE else (),
                unknown_ranks=unknown_ranks,
                unlike_ranks=unlike,
                shared=shared,
            )
            result = result_with(result, info)
        yield result


def _shared_by(run: RankRun) -> list[str]:
    """The process that starts the ranks gets the results of only one."""
    journal = run.launch.journal
    has_launcher_on_gpu = ({*journal.launchers} - {*journal.joined}) & {*journal.on_gpu}
    return journal.shared + ["results with their parent process"] * bool(has_launcher_on_gpu)


def _files(runs: Sequence[RankRun]) -> Iterator[tuple[list[str], bytes]]:
    """The first, which the result is for, gets the plain name."""
    for place, each in enumerate(runs):
        for index, content in enumerate(each.launch.traces):
            rank, process = f"rank{each.options.rank}", f"process{index + 1}"
            yield [rank] * bool(place) + [process] * bool(index), content
