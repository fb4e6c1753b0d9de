from typing import Annotated

import typer

from allocsim import replaying
from allocsim.allocators import MODELS
from allocsim.cli import common
from allocsim.gpus import Machine
from allocsim.reports import events as events_report
from allocsim.reports.replay import report


def replay(
    trace: common.TraceArgument,
    gpu: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help="A card from 'allocsim gpus', or a profile's file."),
    ] = None,
    capacity: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="The room for allocations, such as 24GiB, with no context charged against it.",
        ),
    ] = None,
    conf: common.ConfOption = None,
    torch: common.TorchOption = None,
    allocator: Annotated[
        str, typer.Option(metavar="|".join(MODELS), help="'none' replays plain cudaMalloc calls.")
    ] = "torch",
    device: common.DeviceOption = None,
    events: Annotated[
        bool, typer.Option("--events", help="Also print what each call cost.")
    ] = False,
    as_json: common.JsonOption = False,
) -> None:
    """Account for every byte up to nvidia-smi, as recorded or under other settings.

    With no override, or with --gpu alone while the job fits the card, this reproduces the
    recording. Anything else is a what-if, which stops at its first OOM.

    \b
    Examples:
      allocsim replay snapshot.pickle --gpu a100-80gb
      allocsim replay snapshot.pickle --conf expandable_segments:True --capacity 24GiB
      allocsim replay calls.csv --gpu k10 --allocator none --events

    \b
    To capture a snapshot, put these round your program's work:
      torch.cuda.memory._record_memory_history(stacks="python")
      ...
      torch.cuda.memory._dump_snapshot("snapshot.pickle")
    """
    Machine.choose(gpu, capacity)  # A mistyped card shouldn't wait for a large file to load.
    result = replaying.replay(
        common.load_with_progress(trace),
        gpu=gpu,
        capacity=capacity,
        conf=conf,
        torch=torch,
        allocator=allocator,
        device=device,
    )
    if as_json:
        common.print_json(result.to_dict(events=events))
    else:
        common.print_lines(report(result))
        if events:
            common.print_lines(events_report.report(result.worst))
    raise typer.Exit(0 if result.fits else 1)
