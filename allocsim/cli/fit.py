"""Turn readings of a GPU into a profile for --gpu. This needs no GPU.

The readings are the probe's, or a plain CSV with a 'delta' column: the bytes by
which cudaMemGetInfo's free figure fell at each call of your own program.

Examples:
  allocsim fit readings.json -o card.toml
  allocsim fit calls.csv --gpu k10 -o card.toml
"""

from argparse import ArgumentParser, Namespace

from allocsim._util.files import PROFILE, check_output
from allocsim.cli import common


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("readings", metavar="READINGS", help="the probe's file, or a CSV with a 'delta' column")
    add("-o", "--output", metavar="PROFILE", help="the file for the profile")
    add(
        "--gpu",
        metavar="NAME|FILE",
        help="a known card, to supply what the readings leave open, such as its size",
    )


def run(arguments: Namespace) -> int:
    from allocsim.calibration.fit import fit
    from allocsim.reports.fit import report

    if arguments.output:
        check_output(arguments.output, PROFILE, filter(None, (arguments.readings, arguments.gpu)))
    with common.progress_bar("Fitting"):
        result = fit(arguments.readings, gpu=arguments.gpu)
    if arguments.output:
        result.save(arguments.output)
    common.print_answer(arguments, result.to_dict, report(result, arguments.output))
    return 0
