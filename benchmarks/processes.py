"""Timing a whole process."""

import subprocess
import sys
from pathlib import Path

ALLOCSIM = Path(sys.executable).with_name("allocsim")
# The peer is spared the freeing of its objects, which would only flatter us.
PICKLE_LOAD = "import os, pickle, sys; data = pickle.load(open(sys.argv[1], 'rb')); os._exit(0)"


# A process starts with its parent's peak of memory, so the parent must be small.
_SMALL_PARENT = """
import os, sys, time
start = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
assert status == 0
print(time.perf_counter() - start, usage.ru_maxrss / 1024)
"""


def measure(*arguments):
    """The seconds and the peak MiB of one run."""
    command = [sys.executable, "-S", "-c", _SMALL_PARENT, sys.executable, *arguments]
    return tuple(map(float, subprocess.check_output(command).split()))
