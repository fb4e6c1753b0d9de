"""Starts the command. It lies outside allocsim, so that it runs before that is imported."""

import signal


def main() -> None:
    # Until the command handles it, Ctrl-C would print a traceback.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from allocsim import cli

    cli.main()
