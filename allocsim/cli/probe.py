"""Measure how your GPU's driver commits memory, and the size of its context.

Each experiment runs in a fresh process, and is repeated if another process
disturbs it. The probe uses a small share of the free memory, and changes no
setting of the card. It needs the extra 'probe'.

Examples:
  allocsim probe -o readings.json
  allocsim probe --footprint
  allocsim probe --footprint -- ./my_program
"""

from argparse import ArgumentParser, Namespace

from allocsim._util.files import READINGS, check_output
from allocsim.cli import common
from allocsim.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="READINGS", help="the file for the raw readings")
    add("--device", metavar="N", type=int, default=0, help="the GPU, as CUDA counts (default: 0)")
    add(
        "--api",
        choices=("runtime", "driver"),
        help="cudaMalloc or cuMemAlloc; left out, the runtime if it starts",
    )
    add(
        "--footprint",
        action="store_true",
        help="instead, measure what each installed framework or a command needs at the least",
    )
    common.add_command_argument(parser)


def run(arguments: Namespace) -> int:
    from allocsim.calibration.probe import footprint, probe
    from allocsim.reports.probe import report

    command = common.command_of(arguments)
    if command and not arguments.footprint:
        raise InputError("a command is measured only with --footprint")
    if arguments.output:
        check_output(arguments.output, READINGS, command)
    elif not arguments.footprint:
        raise InputError("name the file for the readings, as in: allocsim probe -o readings.json")

    if command:
        readings = footprint(
            command, device=arguments.device, stdout=common.child_output(arguments)
        )
    else:
        with common.progress_bar("Measuring") as progress:
            if arguments.footprint:
                readings = footprint(device=arguments.device, progress=progress)
            else:
                readings = probe(device=arguments.device, api=arguments.api, progress=progress)
    if arguments.output:
        readings.save(arguments.output)
    common.print_answer(arguments, readings.summary, report(readings, arguments.output))
    return 0
