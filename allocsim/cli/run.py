"""Run an unmodified CUDA program with no GPU, and see whether it fits.

The script gets a virtual card, on which memory is real and nothing is computed.
Its changes to files are diverted, and uploads are off. It takes Linux, and a
CUDA build of torch or a program that links CUDA dynamically. The command's
output and exit status are passed on.

Examples:
  allocsim run --gpu h100 -- python train.py
  allocsim run --gpu t4 --fix -- python train.py
  allocsim run --gpu t4 --max batch -- python train.py --batch {batch}
  allocsim run --gpu any -- notebook.ipynb
  allocsim run --gpu a100-80gb --gpus 8 -o trace.pickle -- python fsdp.py
"""

import sys
from argparse import ArgumentParser, Namespace

from allocsim._inject.virtual import DEFAULT_LAG
from allocsim._util.text import printable
from allocsim.cli import common
from allocsim.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    common.add_virtual_arguments(parser)
    add("--max", metavar="NAME", help="find the largest number that fits in place of {NAME}")
    add("--fix", action="store_true", help="if it doesn't fit, find the edits with which it does")
    add(
        "--steps",
        metavar="N",
        type=int,
        help="stop after so many optimizer steps. By default the job runs to its end, and work "
        "that repeats is skipped. 0 means no limit: every step runs, and nothing is skipped",
    )
    add(
        "--time-limit",
        metavar="SECONDS",
        type=float,
        help="stop the steps after this long, and judge those that ran; 0 for no "
        "limit (default: about two minutes, and none with --steps)",
    )
    add(
        "--rank",
        metavar="N",
        type=int,
        help="run only this rank (default: every rank, if there are at most eight)",
    )
    add(
        "--one-process",
        action="store_true",
        help="give all the GPUs to one process, for device_map and DataParallel",
    )
    add(
        "--lag",
        metavar="N",
        type=int,
        default=DEFAULT_LAG,
        help="the delay of other CUDA streams, counted in kernel launches (default: %(default)s)",
    )
    add(
        "--unprotected",
        action="store_true",
        help="switch the sandbox off, so that the command changes real files and reaches other "
        "processes. allocsim then checks Python's HTTP requests, and no other network traffic",
    )
    add(
        "--allow",
        metavar="HOST",
        action="append",
        default=[],
        help="let the script download from this host all through the run, and not only before "
        "its first step; repeat it for more",
    )
    add("--online", action="store_true", help="let it reach any server, and not only download")
    common.add_command_argument(parser)


def run(arguments: Namespace) -> int:
    from allocsim.launch import virtual
    from allocsim.reports.run import report

    command = common.command_of(arguments)
    common.check_outputs(arguments, command, "output", "html")
    done = virtual.run(
        command,
        gpu=common.required_gpu(arguments),
        prices=arguments.prices,
        maximize=arguments.max,
        fix=arguments.fix,
        gpus=1 if arguments.gpus is None else arguments.gpus,
        one_process=arguments.one_process,
        rank=arguments.rank,
        steps=arguments.steps,
        time_limit=arguments.time_limit,
        output=arguments.output,
        conf=arguments.conf,
        lag=arguments.lag,
        unprotected=arguments.unprotected,
        online=arguments.online,
        allow=arguments.allow,
        stdout=common.child_output(arguments),
        progress=lambda words: print(f"allocsim: {printable(words)}", file=sys.stderr, flush=True),
    )
    if arguments.html and done.fits is not None:
        done.save_html(arguments.html)
    common.print_answer(arguments, done.to_dict, report(done))
    if done.problem:
        raise InputError(done.problem)
    return done.status
