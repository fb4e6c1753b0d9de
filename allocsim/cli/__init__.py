"""Replay GPU allocation traces through exact models of PyTorch's allocator and
the CUDA driver, with no GPU.

Example:
  allocsim replay snapshot.pickle --gpu a100-80gb

The exit status is 0 for an answer, 1 when the job does not fit, verify finds
a difference or diff passes its limit, and 2 for input that can't be used.
"""

import argparse
import io
import signal
import sys
from typing import NoReturn

from allocsim._util.text import printable
from allocsim.cli import (
    diff,
    estimate,
    explain,
    fit,
    gpus,
    probe,
    record,
    replay,
    run,
    tune,
    verify,
)
from allocsim.errors import InputError, Interrupted

# A command is a module with add_arguments() and run(). Its docstring is its help. What only its
# run() needs is imported there, so that no command waits for another's modules.
_COMMANDS = (replay, verify, tune, explain, diff, run, estimate, record, probe, fit, gpus)
_ENDING = ("SIGINT", "SIGTERM", "SIGHUP")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see '{self.prog} --help'")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version  # Slow to import.

        print(f"allocsim {version('allocsim')}")
        parser.exit()


def _parser() -> _Parser:
    verbatim = argparse.RawDescriptionHelpFormatter
    parser = _Parser("allocsim", description=__doc__, formatter_class=verbatim, allow_abbrev=False)
    parser.add_argument("--version", action=_Version, nargs=0, help="show allocsim's version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        text = module.__doc__ or ""
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=text.partition("\n")[0],
            description=text,
            formatter_class=verbatim,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object, in bytes")
        command.set_defaults(run=module.run)
    return parser


def _interrupt(number: int, _: object) -> NoReturn:
    raise Interrupted(number)


def main() -> None:
    # Otherwise `| head` would end the command with a traceback, and the status of "does not fit".
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for number in signal.Signals:
        if number.name in _ENDING and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = _parser().parse_args(sys.argv[1:] or ["--help"])
        sys.exit(arguments.run(arguments))
    except (InputError, OSError) as error:
        print(f"allocsim: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except MemoryError:
        print("allocsim: this machine has too little memory for that input", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt as stop:
        sys.exit(128 + (stop.number if isinstance(stop, Interrupted) else signal.SIGINT))
