"""Account for every byte up to nvidia-smi, as recorded or under other settings.

With no override, or with --gpu alone while the job fits the card, this
reproduces the recording. Anything else is a what-if, which stops at the first
OOM that the program doesn't catch.

Examples:
  allocsim replay snapshot.pickle --gpu a100-80gb
  allocsim replay snapshot.pickle --conf expandable_segments:True
  allocsim replay calls.csv --gpu k10 --allocator none --events

To capture a trace, use 'allocsim record', or put these round your work:
  torch.cuda.memory._record_memory_history(stacks="python")
  ...
  torch.cuda.memory._dump_snapshot("snapshot.pickle")
"""

from argparse import ArgumentParser, Namespace

from allocsim.analysis.replay import replay
from allocsim.cli import common
from allocsim.models.gpus import Machine
from allocsim.reports import events
from allocsim.reports.replay import report


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    common.add_machine_arguments(parser)
    common.add_trace_arguments(parser)
    add("--events", action="store_true", help="also print what each call cost")
    common.add_html_argument(parser)
    add("--snapshot", metavar="FILE", help="also save a what-if for PyTorch's own viewer")


def run(arguments: Namespace) -> int:
    # First, so that a mistyped card doesn't wait for a large file to load.
    gpu = Machine.choose(arguments.gpu, arguments.capacity).gpu
    common.check_outputs(arguments, [arguments.trace], "html", "snapshot")
    result = replay(
        common.load_with_progress(arguments.trace),
        gpu=gpu,
        capacity=arguments.capacity,
        conf=arguments.conf,
        torch=arguments.torch,
        allocator=arguments.allocator,
        device=arguments.device,
    )
    if arguments.snapshot:
        result.save_snapshot(arguments.snapshot)
    if arguments.html:
        result.save_html(arguments.html)
    if arguments.json:
        common.print_json(result.to_dict(events=arguments.events))
    else:
        common.print_lines(report(result))
        if arguments.events:
            common.print_lines(events.report(result.worst))
    return 0 if result.fits else 1
