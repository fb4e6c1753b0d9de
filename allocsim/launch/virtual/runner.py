"""``run``: checks what is asked, and starts one run or a search."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from threading import Event

from allocsim._inject import virtual
from allocsim._inject.record.trace_names import labelled
from allocsim._inject.virtual.hosts import host_and_port
from allocsim._util.files import TRACE, check_output, write_atomically
from allocsim._util.text import quote
from allocsim.errors import InputError
from allocsim.launch.search.cards import NEW_ENOUGH, offers_for
from allocsim.launch.virtual.fixer import find_fix
from allocsim.launch.virtual.job_run import run_job
from allocsim.launch.virtual.launcher import LaunchOptions
from allocsim.launch.virtual.notebook import notebook_of
from allocsim.launch.virtual.rank_run import Progress
from allocsim.launch.virtual.run_result import Run
from allocsim.launch.virtual.searches import Search
from allocsim.models.gpus import GpuOrName, find_gpu

_MOST_GPUS = 1 << 16
_MAX_EVENTS = 600_000  # Saving them takes some seconds.


def run(
    command: Sequence[str],
    *,
    gpu: GpuOrName,
    prices: str | os.PathLike[str] | None = None,
    maximize: str | None = None,
    fix: bool = False,
    gpus: int = 1,
    one_process: bool = False,
    rank: int | None = None,
    steps: int | None = None,
    time_limit: float | None = None,
    output: str | os.PathLike[str] | None = None,
    conf: str | None = None,
    lag: int = virtual.DEFAULT_LAG,
    unprotected: bool = False,
    online: bool = False,
    allow: Sequence[str] = (),
    limitless: bool = False,
    finds_need: bool = True,
    max_events: int = _MAX_EVENTS,
    stdout: int | None = None,
    stderr: int | None = None,
    progress: Progress = lambda _: None,
    cancel: Event | None = None,
) -> Run:
    """Run a PyTorch program against a card that isn't there, and tell whether it fits.

    Args:
        command: Such as ``["python", "train.py"]``, or a notebook's path. That Python needs a
            CUDA build of torch.
        gpu: A card's name, a profile or a profile's path, or ``"any"`` for the smallest that fits.
        prices: A CSV of cards and their prices, with which ``"any"`` is the cheapest.
        maximize: A name. The answer is for the largest number that fits in place of ``{name}``.
        fix: If the job doesn't fit, look for the least intrusive edits with which it does.
        gpus: How many the job has, with a rank on each.
        one_process: One process has all the GPUs, as with ``device_map`` or ``DataParallel``.
        rank: The one to run. Left out, all run, or a few of more than eight.
        steps: Stop after so many optimizer steps, or with 0 run to the end. Left out, the run
            goes to the end, and skips the work that is known to repeat.
        time_limit: In seconds from a rank's first use of the GPU, or 0 for none. Left out, the
            steps get about two minutes, unless ``steps`` is given.
        output: Where to save the trace. After an OOM it is that of the run without the limit.
        conf: The text of ``PYTORCH_CUDA_ALLOC_CONF``. Left out, this process's own.
        lag: How many kernel launches pass before a recorded event completes.
        unprotected: Let the command change real files. Only Python's HTTP clients are then checked.
        online: Let it reach any server, with any request.
        allow: Hosts, each perhaps with a port, from which it may read even once it holds made-up
            results. The hubs and the object stores need no mention.
        limitless: Lift the card's limit. The trace still names its true size.
        finds_need: After an OOM, run again without the limit to see how much the job needs.
        max_events: How many events the trace keeps. The peak is always among them.
        stdout, stderr: Descriptors for the command's output.
        progress: Called with a few words before each launch after the first.
        cancel: Ends a single run when it is set, as from another thread.
    """
    offers, notebook = offers_for(gpu, prices), notebook_of(command)
    if one_process and rank:
        raise InputError("one process has no ranks to choose from; leave out --rank")
    if bool(offers) + (maximize is not None) + fix > 1:
        raise InputError("only one of --gpu any, --max and --fix can be searched at a time")
    if fix and unprotected:
        raise InputError("--fix edits the script inside the sandbox, so it can't be --unprotected")
    if not notebook:
        _check_program(command)
    _check(command, gpus, rank or 0, min(steps or 0, lag, time_limit or 0), output)
    options = LaunchOptions(
        command=command,
        notebook=notebook,
        gpu=find_gpu(NEW_ENOUGH if offers else gpu),
        gpus=gpus,
        ranks=1 if one_process else gpus,
        rank=rank or 0,
        steps=steps,
        time_limit=time_limit,
        conf=conf,
        lag=lag,
        unprotected=unprotected,
        online=online,
        allow=_checked_hosts([allow] if isinstance(allow, str) else allow),
        limitless=limitless,
        max_events=max_events,
        stdout=stdout,
        stderr=stderr,
        cancel=cancel,
    )
    search = Search(options, rank is not None, progress)
    if offers:
        done = search.for_card(offers)
    elif maximize is not None:
        done = search.for_largest(maximize)
    elif fix:
        done = find_fix(search)
    else:
        done = run_job(options, progress, rank is not None, finds_need)
    return _saved(done, Path(output) if output else None)


def _check_program(command: Sequence[str]) -> None:
    if not command:
        raise InputError("there is no command to run; put it after --")
    if shutil.which(command[0]) is None:
        raise InputError(f"{quote(command[0])} can't be run: there is no such program")


def _check(
    command: Sequence[str],
    gpus: int,
    rank: int,
    least: float,
    output: str | os.PathLike[str] | None,
) -> None:
    if not 0 < gpus <= _MOST_GPUS:
        raise InputError(f"the number of GPUs must lie from 1 to {_MOST_GPUS:,}")
    if not 0 <= rank < gpus:
        raise InputError(f"the rank must lie from 0 to {gpus - 1:,}; --gpus gives the job's size")
    if not least >= 0:
        raise InputError("none of the steps, the lag and the time limit can be below 0")
    if output:
        check_output(output, TRACE, command)


def _checked_hosts(named: Sequence[str]) -> list[str]:
    hosts = [host for each in named for host in each.split(",")]
    for host in hosts:
        try:
            host_and_port(host)
        except ValueError:
            raise InputError(
                f"--allow takes a host, such as example.org or 10.0.0.5:9000, not {quote(host)}"
            ) from None
    return hosts


def _saved(done: Run, output: Path | None) -> Run:
    names = []
    for labels, content in done.files if output else ():
        assert output is not None
        names.append(labelled(output, labels))
        write_atomically(names[-1], content, TRACE)
    return replace(done, traces=tuple(names), files=())
