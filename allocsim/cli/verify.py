"""Prove the model on your own snapshot or recording.

The model chooses every block and segment size, given only the driver's recorded
addresses. Each choice is compared with the recording's, and the first
difference is shown.

Example:
  allocsim verify snapshot.pickle
"""

from argparse import ArgumentParser, Namespace

from allocsim.analysis.verify import verify
from allocsim.cli import common
from allocsim.reports.verify import report


def add_arguments(parser: ArgumentParser) -> None:
    common.add_trace_arguments(parser)


def run(arguments: Namespace) -> int:
    trace = common.load_with_progress(arguments.trace)
    result = verify(
        trace,
        conf=arguments.conf,
        torch=arguments.torch,
        allocator=arguments.allocator,
        device=arguments.device,
    )
    common.print_answer(arguments, result.to_dict, report(result))
    return 0 if result.exact else 1
