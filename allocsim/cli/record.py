"""Capture the trace of an unmodified PyTorch or CuPy program on a real GPU.

Each Python process that uses a GPU gets its own trace, with NVML's readings,
also if it runs out of memory or is interrupted. The command's output and exit
status are passed on.

Examples:
  allocsim record -o trace.pickle -- python train.py
  allocsim record -o trace.pickle -- torchrun --nproc-per-node 8 train.py
"""

import sys
from argparse import ArgumentParser, Namespace

from allocsim._inject.record import MAX_EVENTS
from allocsim._util.text import printable
from allocsim.cli import common

_NOTHING = (
    "nothing was recorded: no Python process allocated on a GPU through PyTorch or CuPy, or it was "
    "killed outright. Python must not run with -I, -E or -S, and PYTHONPATH must reach it."
)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-o",
        "--output",
        metavar="TRACE",
        default="trace.pickle",
        help="the file for the trace; several get their rank in the name (default: %(default)s)",
    )
    add(
        "--max-events",
        metavar="N",
        type=int,
        default=MAX_EVENTS,
        help=f"how many of each GPU's latest events to keep (default: {MAX_EVENTS:,})",
    )
    common.add_command_argument(parser)


def run(arguments: Namespace) -> int:
    from allocsim.launch.record import record_command

    recorded = record_command(
        common.command_of(arguments),
        arguments.output,
        max_events=arguments.max_events,
        stdout=common.child_output(arguments),
    )
    lines = [f"saved {path}" for path in recorded.traces]
    lines += [f"{path} will be saved when its process ends" for path in recorded.unfinished]
    for line in lines or [_NOTHING]:
        print(f"allocsim: {printable(line)}", file=sys.stderr)
    if arguments.json:
        common.print_json(recorded.to_dict())
    return recorded.status or (0 if lines else 2)
