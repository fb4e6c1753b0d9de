"""Starting a command on the virtual GPU, and gathering what it leaves."""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from allocsim._inject import virtual
from allocsim._inject.record import MAX_EVENTS
from allocsim._inject.record.trace_names import labelled
from allocsim._inject.virtual.journal import RunConfig
from allocsim._util.files import TRACE, check_output, write_atomically
from allocsim._util.processes import run_in_foreground
from allocsim._util.scratch import is_full, scratch_folder
from allocsim._util.text import quote
from allocsim.errors import InputError
from allocsim.launch.record import mark_incomplete, recording_environment
from allocsim.launch.virtual.run_result import Run, replay_each
from allocsim.launch.virtual.sandbox import Sandbox, SandboxReport, sandboxed_environment
from allocsim.launch.virtual.virtual_gpu import PROCESS_TABLE, virtual_card, without_limit
from allocsim.models.allocators.torch.conf import VARIABLES, parse_conf
from allocsim.models.allocators.torch.release import NEWEST
from allocsim.models.gpus import GpuOrName, find_gpu
from allocsim.trace.readers import load

_MOST_GPUS = 1 << 16
_NO_TRACE = (
    "no Python process allocated on the GPU through PyTorch's own allocator. Check that the script "
    "chooses CUDA, and that Python runs without -I, -E or -S"
)
_NO_SPACE = (
    "the temporary folder {} ran out of space. All that the command writes or downloads goes "
    "there first; set TMPDIR to a folder with more room"
)


def run(
    command: Sequence[str],
    *,
    gpu: GpuOrName,
    gpus: int = 1,
    steps: int | None = None,
    output: str | os.PathLike[str] | None = None,
    conf: str | None = None,
    lag: int = virtual.DEFAULT_LAG,
    unprotected: bool = False,
    online: bool = False,
    limitless: bool = False,
    max_events: int = MAX_EVENTS,
    stdout: int | None = None,
    stderr: int | None = None,
) -> Run:
    """Run a PyTorch program against a card that isn't there, and tell whether it fits.

    Args:
        command: Such as ``["python", "train.py"]``. That Python needs a CUDA build of torch.
        gpu: A card's name, a profile or a profile's path.
        gpus: How many ranks the job has. Only the first one runs.
        steps: Stop after so many optimizer steps, or with 0 run to the end. Left out, it is 3,
            and more while memory grows.
        output: Where to save the trace.
        conf: The text of ``PYTORCH_CUDA_ALLOC_CONF``. Left out, this process's own.
        lag: How many kernel launches pass before a recorded event completes.
        unprotected: Let the command change real files. Only Python's HTTP clients are then checked.
        online: Let it reach any server, with any request.
        limitless: Lift the card's limit. The trace still names its true size.
        max_events: How many of the latest events the trace keeps.
        stdout, stderr: Descriptors for the command's output.
    """
    true_card = find_gpu(gpu)
    card = without_limit(true_card) if limitless else true_card
    _check(command, gpus, steps or 0, lag, output)
    with (
        virtual_card(card, gpus=gpus, lag=lag) as settings,
        scratch_folder() as folder,
    ):
        shared = folder / "open"
        (traces := shared / "traces").mkdir(parents=True)
        run_config = RunConfig(
            str(shared / "journal"),
            card.name,
            card.compute_capability or 0,
            steps,
            gpus,
            lag,
            online,
            true_card.total if limitless else None,
        )
        environment = {
            **sandboxed_environment(os.environ, shared, online),
            **settings,
            **recording_environment(traces / "trace.pickle", shared, max_events),
            **_ranks(gpus, command),
            **({} if conf is None else dict.fromkeys(VARIABLES, conf)),
            virtual.VARIABLE: json.dumps(run_config._asdict()),
        }
        _check_backend(environment)
        own_folders = [shared, Path(settings[PROCESS_TABLE]).parent]
        sandbox = None if unprotected else Sandbox(folder, own_folders, online)
        words = sandbox.around(command) if sandbox else command
        status = run_in_foreground(words, environment, stdout, stderr).status

        has_no_space = is_full(folder)
        journal = _read_journal(Path(run_config.journal))
        report = sandbox.finish(journal["kept"]) if sandbox else SandboxReport()
        problem = next(iter(journal["problem"]), None)
        is_cut_short = problem or (status and not journal["stopped"]) or not any(traces.iterdir())
        if is_cut_short and (has_no_space or report.ran_out_of_space):
            problem = _NO_SPACE.format(folder.parent)
        status = 2 if problem else 0 if journal["stopped"] else status
        has_failed, paths = bool(status or journal["failed"]), sorted(traces.glob("trace*"))
        for path in paths if has_failed else ():
            mark_incomplete(path)
        results = dict(zip(paths, replay_each(list(map(load, paths)), card), strict=True))
        order = sorted(results, key=lambda p: (results[p].fits, -results[p].worst.peak.committed))
        if not order and (problem or not status):
            refused = f". The run refused {', '.join(report.refusals)}; --online allows that"
            raise InputError(problem or _NO_TRACE + refused * bool(report.refusals))
        return Run(
            status=status or int(not results[order[0]].fits),
            result=results[order[0]] if order else None,
            problem=problem,
            diverted=report.changes,
            has_failed=has_failed,
            blocked=tuple(dict.fromkeys([*journal["blocked"], *report.refusals])),
            traces=_save(order, Path(output)) if output else (),
            processes=len(order),
        )


def _check(
    command: Sequence[str], gpus: int, steps: int, lag: int, output: str | os.PathLike[str] | None
) -> None:
    if not command:
        raise InputError("there is no command to run; put it after --")
    if shutil.which(command[0]) is None:
        raise InputError(f"{quote(command[0])} can't be run: there is no such program")
    if not 0 < gpus <= _MOST_GPUS:
        raise InputError(f"the number of GPUs must lie from 1 to {_MOST_GPUS:,}")
    if min(steps, lag) < 0:
        raise InputError("neither the steps nor the lag can be below 0")
    if output:
        check_output(output, TRACE, command)


def _check_backend(environment: Mapping[str, str]) -> None:
    backends = set()
    for name in VARIABLES:
        with suppress(InputError):  # The user's torch may be newer, and has the last word.
            backends.add(parse_conf(environment.get(name, ""), NEWEST).backend)
    if backends - {"native"}:
        raise InputError(
            "PyTorch records nothing with that backend. Run without it and with -o TRACE, and "
            "replay with --conf backend:cudaMallocAsync"
        )


def _ranks(gpus: int, command: Sequence[str]) -> Mapping[str, str]:
    """What torchrun would set, unless the command is a launcher that does so itself."""
    launchers = {"torchrun", "torch.distributed.run", "accelerate", "deepspeed"}
    if gpus == 1 or launchers & {Path(word).name for word in command[:3]}:
        return {}
    place = {"RANK": "0", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    return place | {"WORLD_SIZE": str(gpus), "LOCAL_WORLD_SIZE": str(gpus)}


def _read_journal(path: Path) -> dict[str, list[Any]]:
    journal: dict[str, list[Any]] = defaultdict(list)
    # A full disk may have cut the last line short.
    for line in path.read_text("utf-8").split("\n")[:-1] if path.exists() else ():
        kind, value = json.loads(line)
        journal[kind].append(value)
    return journal


def _save(traces: Sequence[Path], output: Path) -> tuple[Path, ...]:
    """Copies the traces to the output. The first, which the result is for, gets the plain name."""
    names = [labelled(output, [f"process{i + 1}"] * bool(i)) for i in range(len(traces))]
    for trace, name in zip(traces, names, strict=True):
        write_atomically(name, trace.read_bytes(), TRACE)
    return tuple(names)
