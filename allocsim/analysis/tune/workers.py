"""Running a task for each trace, on an executor, with progress and a prompt end to an interrupt."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import (
    FIRST_COMPLETED,
    CancelledError,
    Executor,
    Future,
    ThreadPoolExecutor,
    wait,
)
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from allocsim.analysis.tune.tasks import NotSharedError, Task, TraceFile
from allocsim.errors import InputError
from allocsim.trace.readers import load

Progress = Callable[[str, int, int], None]
"""Takes what is under way, how much of it is done, and how much there is."""

Answer = TypeVar("Answer")

_MOST_SENT_AT_ONCE = 4
_USUAL_REPLAYS = 400


def local_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    def __init__(self, executor: Executor, progress: Progress, is_own: bool) -> None:
        self._executor, self._progress, self._is_own = executor, progress, is_own
        self._stopped = threading.Event()
        self._replays = 0
        self._counts_replays = False

    def stop(self) -> None:
        self._stopped.set()

    def _tick(self) -> None:
        if self._stopped.is_set():
            raise CancelledError
        self._replays += 1
        if self._counts_replays:
            self._progress("settings", self._replays, max(_USUAL_REPLAYS, self._replays + 20))

    def run(
        self,
        title: str,
        method: Callable[..., Answer],
        calls: Mapping[int, tuple[Any, ...]],
    ) -> dict[int, Answer | InputError]:
        """Runs the calls, each with its task as first argument.

        An InputError is returned, not raised.
        """
        self._counts_replays = len(calls) == 1
        answers: dict[int, Answer | InputError] = {}
        running = {self._submit(method, *call): key for key, call in calls.items()}
        unshared: list[int] = []
        try:
            while running or unshared:
                self._progress(title, len(answers), len(calls)) if len(calls) > 1 else None
                # Workers that lack the files get them from here, a few at a time.
                while unshared and len(running) < _MOST_SENT_AT_ONCE:
                    task, *rest = calls[key := unshared.pop()]
                    try:
                        running[self._submit(method, _with_trace(task), *rest)] = key
                    except InputError as error:
                        answers[key] = error
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    key = running.pop(future)
                    try:
                        answers[key] = future.result()
                    except NotSharedError:
                        unshared.append(key)
                    except InputError as error:
                        answers[key] = InputError(str(error))  # Its traceback holds the trace.
        finally:
            for future in running:
                future.cancel()
        return dict(sorted(answers.items()))

    def _submit(self, method: Callable[..., Answer], task: Task, *rest: Any) -> Future[Answer]:
        task = replace(task, tick=self._tick) if self._is_own else task
        return self._executor.submit(method, task, *rest)


def _with_trace(task: Task) -> Task:
    assert isinstance(task.source, TraceFile)
    return replace(task, source=load(task.source.path))


@contextmanager
def workers_on(executor: Executor | None, progress: Progress) -> Iterator[Workers]:
    if executor is not None:
        yield Workers(executor, progress, is_own=False)
        return
    with ThreadPoolExecutor(local_cores()) as threads:
        workers = Workers(threads, progress, is_own=True)
        try:
            yield workers
        finally:
            workers.stop()
