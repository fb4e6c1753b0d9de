"""Saves the trace at exit, on an uncaught exception and on SIGTERM, and keeps the exit status."""

from __future__ import annotations

import atexit
import ctypes
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

# Schedulers and launchers end a process with these, which by default skip atexit.
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class ExitHandlers:
    def __init__(self, on_exit: Callable[[bool], None]) -> None:
        """The function is told whether the program came to its end by itself."""
        self._on_exit = on_exit
        self._exit = os._exit
        self._wakeup: socket.socket | None = None
        self._forking = threading.local()
        atexit.register(self._at_exit)
        os._exit = self._exit_at_once  # multiprocessing ends a forked process with this.
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._hold_signals,
                after_in_parent=self._let_signals_in,
                after_in_child=self._in_child,
            )

    def close(self) -> None:
        atexit.unregister(self._at_exit)
        os._exit = self._exit
        self._release_signals()

    def catch_signals(self) -> None:
        """Handles the signals for which the program has no handler. Call it on the main thread."""
        if self._wakeup or threading.current_thread() is not threading.main_thread():
            return
        for number in _SIGNALS:
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, self._on_signal)
        # A handler must wait for the main thread, which a failed peer may leave stuck in CUDA.
        reader, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        if (taken := signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)
        threading.Thread(target=self._listen, args=[reader], name="allocsim", daemon=True).start()

    def _release_signals(self) -> None:
        if self._wakeup is None:
            return
        for number in filter(self._is_ours, _SIGNALS):
            signal.signal(number, signal.SIG_DFL)
        if (taken := signal.set_wakeup_fd(-1)) != self._wakeup.fileno():
            signal.set_wakeup_fd(taken)
        self._wakeup.close()
        self._wakeup = None

    def _is_ours(self, number: int) -> bool:
        return bool(signal.getsignal(number) == self._on_signal)

    def _listen(self, reader: socket.socket) -> None:
        with reader:
            while numbers := reader.recv(64):
                for number in numbers:
                    self._on_signal(number, None)

    def _on_signal(self, number: int, _: Any) -> None:
        # A program's own handler may call the one before it, and expect to go on.
        if not self._is_ours(number):
            return
        self._on_exit(False)
        if sys.platform == "win32":
            self._exit(128 + number)
        ctypes.CDLL(None).signal(number, None)  # Python's own works on the main thread only.
        os.kill(os.getpid(), number)

    # Until a forked child has let go of the socket, its signals would reach the parent's thread.
    def _hold_signals(self) -> None:
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)

    def _let_signals_in(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def _in_child(self) -> None:
        self._release_signals()
        self._let_signals_in()

    def _exit_at_once(self, status: int) -> NoReturn:
        self._on_exit(status == 0)
        self._exit(status)

    def _at_exit(self) -> None:
        self._on_exit(not hasattr(sys, "last_value"))
        # Python is to exit by SIGINT, and forgets that if anything runs exec(), as imports may.
        if getattr(sys, "last_type", None) is KeyboardInterrupt and not hasattr(sys, "ps1"):
            with suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")
