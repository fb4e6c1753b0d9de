"""What ranks share through ``multiprocessing``, where only one of them runs."""

from __future__ import annotations

import multiprocessing
import threading
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from ...run_record import Journal
from .journal import write_journal
from .patching import patch
from .ranks import has_joined

_SECONDS_BETWEEN_LOOKS = 0.05


def follow_managers(managers: Any) -> None:
    """A rank that reads a shared dictionary or list finds nothing of the others there."""

    @patch(managers.BaseProxy, "_callmethod", "methodname")
    def call(original: Any, proxy: Any, methodname: str, *args: Any, **options: Any) -> Any:
        result = original(proxy, methodname, *args, **options)
        if result is not None and has_joined():
            _note_shared(f"a manager's {type(proxy).__name__}")
        return result


@cache
def _note_shared(name: str) -> None:
    write_journal(Journal(shared=[name]))


def repeat_results(queues: Any) -> None:
    """A parent that waits for a result from each rank gets this rank's again."""
    latest: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def get(original: Any, queue: Any, *args: Any, **options: Any) -> Any:
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or args or options or has_joined() or multiprocessing.parent_process():
            return original(queue, *args, **options)
        while queue in latest and not queue._reader.poll(_SECONDS_BETWEEN_LOOKS):
            if not multiprocessing.active_children() and queue.empty():
                return latest[queue]
        latest[queue] = original(queue)
        return latest[queue]

    for kind in (queues.Queue, queues.SimpleQueue):
        patch(kind, "get")(get)
