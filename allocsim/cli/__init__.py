"""The command line. Each command is one Python call and one report."""

import io
import signal
import sys

import typer

from allocsim.cli import gpus, replay, verify
from allocsim.errors import InputError
from allocsim.text import printable

app = typer.Typer(
    help="""Replay GPU allocation traces through exact models of PyTorch's allocator and the CUDA
    driver, with no GPU.

    \b
    Example:
      allocsim replay snapshot.pickle --gpu a100-80gb

    The exit status is 0 for an answer, 1 when the job does not fit or verify finds a difference,
    and 2 for input that can't be used.
    """,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (replay.replay, verify.verify, gpus.gpus):
    app.command()(command)


def main() -> None:
    # Otherwise `| head` would end the command with status 1, which means "does not fit".
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="allocsim")
    except InputError as error:
        print(f"allocsim: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
