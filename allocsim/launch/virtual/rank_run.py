"""Running one rank: its launch, any launch that must follow, and the replay of its traces."""

from bisect import bisect, insort
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from io import BufferedReader, BytesIO
from itertools import count

from allocsim.analysis.replay import Result, replay
from allocsim.launch.virtual.launcher import Launch, LaunchOptions, launch
from allocsim.models.gpus import Gpu
from allocsim.run_record import VirtualRunInfo
from allocsim.trace import Trace
from allocsim.trace.readers import read_trace
from allocsim.trace.readers.source import Source

Progress = Callable[[str], None]

_MOST_THAT_SKIP = 3  # Launches of one rank.
_AT_ONCE = 0.25  # In seconds.


@dataclass(frozen=True)
class RankRun:
    options: LaunchOptions
    launch: Launch
    results: list[Result]
    """One for each process, the worst first. ``launch.traces`` has the same order."""

    @property
    def is_waiting(self) -> bool:
        """It was stopped at an object that another rank has yet to send."""
        return "waiting" in self.launch.journal.stop_reasons

    @property
    def fits(self) -> bool | None:
        return fits_of(next(iter(self.results), None), self.launch.has_failed)


def fits_of(result: Result | None, has_failed: bool) -> bool | None:
    """None if the command failed for another reason than memory, so that nothing can be said."""
    if result is not None and not result.fits:
        return False
    return None if has_failed or result is None else True


def run_rank(options: LaunchOptions, progress: Progress) -> RankRun:
    """If what was skipped or shortened turns out to matter, the script runs again without that."""
    for launches in count(1):
        done = _replayed(options, launch(options))
        journal = done.launch.journal
        if done.launch.problem or done.launch.interruption or done.fits is False:
            break
        if done.fits is None and journal.shortened:
            progress("it may have failed as a loop was shortened, so it runs again without that")
            options = replace(options, shortens=False)
        elif journal.redo:
            progress("something new happened in a step whose work was skipped, so it runs again")
            real_calls = (*options.real_calls, *journal.redo)
            options = replace(options, real_calls=real_calls, skips=launches < _MOST_THAT_SKIP)
        else:
            break
    return done


def _replayed(options: LaunchOptions, done: Launch) -> RankRun:
    # The rest of the command may hold secrets.
    script = next((word for word in options.command if word.endswith(".py")), options.command[0])
    traces = [_read(content, script) for content in done.traces]
    # The job has trained if any of its processes has.
    steps = max((_info_of(trace).steps for trace in traces), default=0)
    results = []
    for trace in traces:
        info = replace(_info_of(trace), steps=_info_of(trace).steps or steps)
        if done.journal.not_reached:  # By a process that may have no trace.
            info = replace(info, not_reached=tuple(done.journal.not_reached))
        if done.interruption:
            info = replace(info, was_stopped=True, stop_reason="interrupt")
        result = replay(_with_info(trace, info), gpu=options.card)
        if trace.stacks.is_native and result.fits and any(len(d.ooms) for d in trace.devices):
            # It did run out, beside the job's other processes.
            result = replay(_with_info(trace, replace(info, ran_out="other")), gpu=options.card)
        results.append(result)
    order = sorted(
        range(len(results)), key=lambda index: severity_key(results[index]), reverse=True
    )
    done = done._replace(traces=[done.traces[index] for index in order])
    results = [results[index] for index in order]
    if results[1:]:
        infos = (_info_of(each.trace) for each in results)
        results[0] = result_with(results[0], reduce(VirtualRunInfo.with_gaps_of, infos))
    if results[1:] and not _take_turns(done):
        results[0] = _beside_the_others(results, options.card)
    return RankRun(options, done, results)


def _take_turns(done: Launch) -> bool:
    """Whether each process on the GPU waited for the one before it, perhaps through others.

    One that waits begins just as the other ends. Otherwise only the clock kept them apart, and a
    real job takes far longer.
    """
    ends: list[float] = []  # Of the last on the GPU, and of those that have waited for it.
    for life in sorted(done.sandbox.lifetimes, key=lambda each: each.start):
        last = bisect(ends, life.start)
        has_waited = last > 0 and life.start - ends[last - 1] < _AT_ONCE
        if life.pid in done.journal.on_gpu:
            if ends and not has_waited:
                return False
            ends = [life.end]
        elif has_waited:
            insort(ends, life.end)
    return bool(ends)


def _beside_the_others(results: list[Result], card: Gpu) -> Result:
    """The worst process's result, with what they all take of its card if that is too much."""
    worst = results[0]
    on_card = (d for each in results for d in each.devices if d.device == worst.worst.device)
    size = sum(d.nvidia_smi.expected if d.nvidia_smi else d.peak.committed for d in on_card)
    if size <= (card.total or size):
        return worst
    return result_with(worst, replace(_info_of(worst.trace), all_processes=size))


def _read(content: bytes, name: str) -> Trace:
    return read_trace(Source(BufferedReader(BytesIO(content)), len(content), None), name)


def severity_key(result: Result) -> tuple[bool, int]:
    return not result.fits, result.worst.peak.committed


def _info_of(trace: Trace) -> VirtualRunInfo:
    assert trace.devices[0].virtual_run is not None
    return trace.devices[0].virtual_run


def result_with(result: Result, info: VirtualRunInfo) -> Result:
    """The same replay, with more said of what it covers."""
    traces = (replace(each.trace, virtual_run=info) for each in result.devices)
    devices = (
        replace(each, trace=trace, verdict=each.verdict.over(trace))
        for each, trace in zip(result.devices, traces, strict=True)
    )
    return replace(result, devices=tuple(devices), trace=_with_info(result.trace, info))


def _with_info(trace: Trace, info: VirtualRunInfo) -> Trace:
    return replace(trace, devices=tuple(replace(each, virtual_run=info) for each in trace.devices))
