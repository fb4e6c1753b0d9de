"""Starting a command on the virtual GPU once, and gathering what it leaves."""

import json
import math
import os
import shlex
import sys
import time
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from signal import SIGABRT
from threading import Event
from typing import NamedTuple

import msgspec

from allocsim._inject import virtual
from allocsim._inject.virtual import rank_messages
from allocsim._inject.virtual.adapters import RANK_VARIABLE
from allocsim._inject.virtual.journal import RunConfig
from allocsim._util.processes import first_in, run_in_foreground
from allocsim._util.scratch import is_full, scratch_folder
from allocsim.errors import InputError
from allocsim.launch.driver_logs import allocates, read_logs, without_framework
from allocsim.launch.record import mark_incomplete, recording_environment
from allocsim.launch.virtual import rank_files
from allocsim.launch.virtual.notebook import Notebook
from allocsim.launch.virtual.plain_programs import (
    refusal,
    unwatched_torch,
    virtual_trace,
    was_stopped,
)
from allocsim.launch.virtual.sandbox import Sandbox, SandboxReport, sandboxed_environment
from allocsim.launch.virtual.virtual_gpu import PROCESS_TABLE, virtual_card, without_limit
from allocsim.models.allocators.torch.conf import VARIABLES, parse_conf
from allocsim.models.allocators.torch.release import NEXT
from allocsim.models.gpus import Gpu
from allocsim.run_record import Journal

_MOST_LOCAL_GPUS, _GPUS_A_NODE = 127, 8
_LONGEST_RUN, _USUAL_SECONDS = 600, 120
_NO_SPACE = (
    "the temporary folder {} ran out of space. All that the command writes or downloads goes "
    "there first; set TMPDIR to a folder with more room"
)
_WAITING = "rank {} waits for an object from rank {}, which did not get as far as sending it"


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    """``runner.run`` describes most of these."""

    command: Sequence[str]
    gpu: Gpu
    gpus: int
    ranks: int
    steps: int | None
    time_limit: float | None
    conf: str | None
    lag: int
    unprotected: bool
    online: bool
    allow: Sequence[str]
    limitless: bool
    max_events: int
    stdout: int | None
    stderr: int | None
    messages: Path = Path()
    """The folder in which each rank leaves what it sent."""
    rank: int = 0
    has_peers: bool = False
    deadline: float | None = None
    """In seconds from the first use of the GPU. Left out, it follows from the time limit."""
    skips: bool = True
    real_calls: tuple[tuple[int, int], ...] = ()
    shortens: bool = True
    surveys: bool = False
    """``RunConfig`` describes these four."""
    notebook: Notebook | None = None
    edited: Mapping[str, str] = field(default_factory=dict)
    """The texts that the job sees in place of these files or cells."""
    cancel: Event | None = None

    @property
    def is_contained(self) -> bool:
        """Nothing that the command does outlasts it, so it can run again."""
        return not (self.unprotected or self.online)

    @property
    def local_gpus(self) -> int:
        """Those that a process sees. A job of more than PyTorch can drive has nodes of eight."""
        return self.gpus if self.gpus <= _MOST_LOCAL_GPUS else _GPUS_A_NODE

    @property
    def card(self) -> Gpu:
        return without_limit(self.gpu) if self.limitless else self.gpu


class Launch(NamedTuple):
    status: int
    has_failed: bool
    interruption: int | None
    """The signal that told allocsim to end."""
    problem: str | None
    traces: list[bytes]
    """One for each process that used the GPU."""
    journal: Journal
    sandbox: SandboxReport
    seconds: float


def launch(options: LaunchOptions) -> Launch:
    card, start = options.card, time.monotonic()
    with (
        virtual_card(card, gpus=options.local_gpus, lag=options.lag) as settings,
        scratch_folder() as folder,
    ):
        shared = folder / "open"
        (traces := shared / "traces").mkdir(parents=True)
        run_config = _run_config(options, shared / "journal")
        environment = {
            **sandboxed_environment(os.environ, shared, options.online),
            **settings,
            **recording_environment(traces / "trace.pickle", shared, options.max_events),
            **_with_nvidia_smi(shared / "bin"),
            **_rank_variables(options),
            **_forget_last_run(options),
            **({} if options.conf is None else dict.fromkeys(VARIABLES, options.conf)),
            "ALLOCSIM_VIRTUAL_SECONDS": str(_plain_seconds(options)),
            RANK_VARIABLE: str(options.rank),
            virtual.VARIABLE: json.dumps(run_config._asdict()),
        }
        environment.pop("CUDA_VISIBLE_DEVICES", None)  # It speaks of this machine's cards.
        _check_backend(environment)
        own_folders = [shared, options.messages, Path(settings[PROCESS_TABLE]).parent]
        sandbox = None if options.unprotected else Sandbox(folder, own_folders, options.online)
        words = options.notebook.command if options.notebook else options.command
        words = sandbox.around([*_put_edits(options, shared), *words]) if sandbox else words
        ended = run_in_foreground(
            words, environment, options.stdout, options.stderr, options.cancel
        )
        status, signal = ended.status, ended.interruption

        has_no_space = is_full(folder)
        journal = _read_journal(Path(run_config.journal))
        report = sandbox.finish(journal.kept) if sandbox else SandboxReport()
        problem, paths = next(iter(journal.problems), None), sorted(traces.glob("trace*"))
        every_log = read_logs(shared)
        logs = without_framework(every_log, shared)
        plain = list(logs.values())
        if any(map(was_stopped, plain)):
            journal.stop_reasons.append("time_limit")
        refusals = (refusal(rows, pid in logs and (not paths)) for pid, rows in every_log.items())
        problem = problem or next(filter(None, (*map(unwatched_torch, plain), *refusals)), None)
        if "waiting" in journal.stop_reasons:
            problem = _WAITING.format(options.rank, journal.missed[-1].sender)
        is_cut_short = problem or (status and not journal.stop_reasons) or not paths
        if is_cut_short and (has_no_space or report.ran_out_of_space):
            problem = _NO_SPACE.format(folder.parent)
        status = 2 if problem else 0 if journal.stop_reasons else status
        # An interrupted script may end as if all were well, or with some other exception, on
        # which C++ aborts.
        status = 128 + signal if signal and status in (0, 1, 128 + SIGABRT) else status
        journal.on_gpu += [pid for pid, rows in logs.items() if allocates(rows)]
        crashes = _crashes(journal, report)
        has_failed = bool(status or journal.failed or crashes)
        for path in paths if has_failed else ():
            mark_incomplete(path)
        contents = [path.read_bytes() for path in paths] + [
            virtual_trace(rows, has_failed, options.gpu, options.gpus, options.rank)
            for rows in plain
            if allocates(rows)
        ]
        seconds = time.monotonic() - start
        had_crashed = any(moment < ended.interrupted_at for moment in crashes)
        has_failed &= had_crashed or not (signal and contents and not problem)
        return Launch(status, has_failed, signal, problem, contents, journal, report, seconds)


def _with_nvidia_smi(folder: Path) -> dict[str, str]:
    folder.mkdir()
    script = Path(__file__).with_name("nvidia_smi.py")
    program = shlex.join([sys.executable, "-E", "-P", str(script)])
    (folder / "nvidia-smi").write_text(f'#!/bin/sh\nexec {program} "$@"\n', "utf-8")
    (folder / "nvidia-smi").chmod(0o755)
    return first_in("PATH", str(folder))


def _forget_last_run(options: LaunchOptions) -> dict[str, str]:
    """Clears what the rank left for the others, and tells the sandbox where to leave its files."""
    rank_messages.clear(options.messages, options.rank)
    if not options.has_peers:
        rank_messages.inputs_file(options.messages, options.rank).unlink(missing_ok=True)
    folder = rank_files.new_folder(options.messages, options.rank)
    return {rank_files.VARIABLE: str(folder) if options.ranks > 1 else ""}


def _plain_seconds(options: LaunchOptions) -> float:
    """For a program whose steps can't be seen, or 0 for no limit."""
    usual = _USUAL_SECONDS if options.steps != 0 else 0
    return options.deadline or (usual if options.time_limit is None else options.time_limit)


def _crashes(journal: Journal, report: SandboxReport) -> list[float]:
    """When each was. Once the run has gone far enough, its processes may end in any way."""
    end = min(journal.stopped_at, default=math.inf)
    failed = (each for each in report.lifetimes if each.has_failed and each.pid in journal.on_gpu)
    seen = (each.end for each in failed if each.end < end)
    return [*journal.crashed_at, *seen]


def _run_config(options: LaunchOptions, journal: Path) -> RunConfig:
    is_default = options.steps is None and options.time_limit is None
    # Only a run that can be repeated may leave out what then turns out to matter.
    may_leave_out = options.steps is None and options.is_contained
    return RunConfig(
        journal=str(journal),
        card=options.gpu.name,
        compute_capability=options.gpu.compute_capability or 0,
        steps=options.steps,
        time_limit=options.time_limit,
        deadline=options.deadline or (_LONGEST_RUN if is_default else options.time_limit),
        skips=options.skips and may_leave_out,
        real_calls=list(options.real_calls),
        shortens=options.shortens and may_leave_out,
        max_events=options.max_events,
        gpus=options.gpus,
        ranks=options.ranks,
        rank=options.rank,
        messages=str(options.messages),
        has_peers=options.has_peers,
        lag=options.lag,
        online=options.online,
        allowed=list(options.allow),
        total=options.gpu.total or 0,
        is_limitless=options.limitless,
        python=sys.executable,
        surveys=options.surveys,
        notebook=_write_notebook(options, journal.with_name("notebook.py")),
    )


def _write_notebook(options: LaunchOptions, script: Path) -> tuple[str, str, list[int]] | None:
    if options.notebook is None:
        return None
    text, starts = options.notebook.script(options.edited)
    script.write_text(text, "utf-8")
    return str(script), options.notebook.path, starts


def _put_edits(options: LaunchOptions, folder: Path) -> Iterator[str]:
    """Words that write the edited files inside the sandbox, and then run the rest."""
    cells = options.notebook.cells if options.notebook else {}
    for number, (file, text) in enumerate(options.edited.items()):
        if file not in cells:
            with tokenize.open(file) as original:
                (copy := folder / f"edited{number}").write_text(text, original.encoding)
            yield from ("/bin/sh", "-c", 'cp -f "$0" "$1" && shift && exec "$@"', str(copy), file)


def _check_backend(environment: Mapping[str, str]) -> None:
    backends = set()
    for name in VARIABLES:
        with suppress(InputError):  # The user's torch has the last word.
            backends.add(parse_conf(environment.get(name, ""), NEXT).backend)
    if backends - {"native"}:
        raise InputError(
            "PyTorch records nothing with that backend. Run without it and with -o TRACE, and "
            "replay with --conf backend:cudaMallocAsync"
        )


def _rank_variables(options: LaunchOptions) -> Mapping[str, str]:
    """What torchrun would set, unless the command is a launcher that does so itself."""
    launchers = {"torchrun", "torch.distributed.run", "accelerate", "deepspeed", "vllm"}
    if options.ranks == 1 or launchers & {Path(word).name for word in options.command[:3]}:
        return {}
    return {
        "RANK": str(options.rank),
        "WORLD_SIZE": str(options.gpus),
        "LOCAL_RANK": str(options.rank % options.local_gpus),
        "LOCAL_WORLD_SIZE": str(options.local_gpus),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
    }


def _read_journal(path: Path) -> Journal:
    journal = Journal()
    # A full disk may have cut the last line short.
    for line in path.read_text("utf-8").split("\n")[:-1] if path.exists() else ():
        for name, items in vars(msgspec.convert(json.loads(line), Journal)).items():
            getattr(journal, name).extend(items)
    return journal
