"""Timing a whole process."""

import os
import sys
import time

# The peer is spared the freeing of its objects, which would only flatter us.
PICKLE_LOAD = "import os, pickle, sys; data = pickle.load(open(sys.argv[1], 'rb')); os._exit(0)"


def measure(*arguments):
    """The seconds and the peak MiB of one run."""
    start = time.perf_counter()
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    child = os.posix_spawn(
        sys.executable, [sys.executable, *arguments], os.environ, file_actions=quiet
    )
    _, status, usage = os.wait4(child, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss / 1024
