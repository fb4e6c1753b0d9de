"""Recording a whole process, and saving its traces however it ends."""

from __future__ import annotations

import atexit
import importlib.util
import json
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from ..files import write_atomically
from ..nvml import Nvml
from .base import warn
from .session import Session, rank

VARIABLE = "ALLOCSIM_RECORD"
"""Holds ``folder``, ``max_events``, and the path of ``pynvml``, as JSON."""

# Schedulers and launchers end a process with these, which by default skip atexit.
_ENDING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def record_this_process() -> None:
    if VARIABLE in os.environ:
        _Process(**json.loads(os.environ[VARIABLE]))


class _Process:
    def __init__(self, folder: str, max_events: int, pynvml: str) -> None:
        self._folder, self._pynvml = Path(folder), pynvml
        self._pid: int | None = None
        self._saving = threading.RLock()
        self._session = Session(max_events, self._make_nvml, self._on_start, self._save)
        self._exit = os._exit
        self._wakeup: tuple[socket.socket, socket.socket] | None = None
        atexit.register(self._save_at_exit)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _make_nvml(self) -> Nvml:
        spec = importlib.util.spec_from_file_location("_allocsim.pynvml", self._pynvml)
        assert spec is not None and spec.loader is not None  # noqa: PT018
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return Nvml(module)

    def _on_start(self) -> None:
        if self._pid is not None:
            return
        self._pid = os.getpid()
        # multiprocessing ends a forked process with this.
        os._exit = self._save_and_exit
        if threading.current_thread() is not threading.main_thread():
            return
        for number in _ENDING:
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, self._save_and_die)
        self._listen_for_signals()

    def _listen_for_signals(self) -> None:
        """A handler must wait for the main thread, which a failed peer may leave stuck in CUDA."""
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        if (taken := signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)
            reader.close()
            writer.close()
            return
        self._wakeup = reader, writer

        def listen() -> None:
            while numbers := reader.recv(64):
                if any(number in _ENDING for number in numbers):
                    self._save()

        threading.Thread(target=listen, name="allocsim", daemon=True).start()

    def _after_fork(self) -> None:
        """A child can't use its parent's CUDA, so it has nothing to save."""
        if self._wakeup:
            signal.set_wakeup_fd(-1)
        for number in _ENDING:
            if signal.getsignal(number) == self._save_and_die:
                signal.signal(number, signal.SIG_DFL)

    def _save_at_exit(self) -> None:
        self._save()
        # Python is to exit by SIGINT, and forgets that if anything runs exec(), as imports may.
        if getattr(sys, "last_type", None) is KeyboardInterrupt and not hasattr(sys, "ps1"):
            with suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")

    def _save_and_exit(self, status: int) -> NoReturn:
        self._save()
        self._exit(status)

    def _save_and_die(self, number: int, _: Any) -> None:
        self._save()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def _save(self) -> None:
        if self._pid != os.getpid():
            return
        with self._saving:
            try:
                self._write()
            except KeyboardInterrupt:
                # A launcher often repeats the terminal's interrupt. One more gives up.
                warn("still saving the trace")
                with suppress(KeyboardInterrupt):
                    self._write()

    def _write(self) -> None:
        try:
            for framework, content in self._session.contents().items():
                write_atomically(self._folder / f"{self._pid}.{framework}.{rank()}", content)
        except Exception as error:  # The program matters more than its recording.
            warn(f"the trace can't be saved: {error}")
