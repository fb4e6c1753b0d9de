"""Starts the command. It lies outside allocsim, so that it runs before that is imported."""

import gc
import os
import signal

_BLAS_THREADS = "OPENBLAS_NUM_THREADS"


def main() -> None:
    # Until the command handles it, Ctrl-C would print a traceback.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Imports leave no garbage, so the collector need not walk them, now or at the exit.
    gc.disable()
    # numpy would start a thread for each core, which spin and are never needed.
    is_users = _BLAS_THREADS in os.environ
    os.environ.setdefault(_BLAS_THREADS, "1")
    from allocsim import cli

    if not is_users:  # The user's own program must not inherit it.
        del os.environ[_BLAS_THREADS]
    gc.freeze()
    gc.enable()
    cli.main()
