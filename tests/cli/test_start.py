"""What the command does before allocsim is imported."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs signals and /proc")


def test_an_interrupt_while_allocsim_loads_is_quiet():
    program = """
import os, signal, sys, allocsim_command
signal.signal(2, signal.default_int_handler)
sys.addaudithook(lambda event, _: event == "import" and os.kill(os.getpid(), 2))
allocsim_command.main()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True)
    assert (done.returncode, done.stderr) == (-2, b"")


@pytest.mark.parametrize("given", [{}, {"OPENBLAS_NUM_THREADS": "1"}])
def test_the_command_starts_no_blas_threads_and_leaves_the_environment_as_it_was(given):
    program = """
import os, allocsim_command
before = dict(os.environ)
try:
    allocsim_command.main()
finally:
    print(len(os.listdir("/proc/self/task")), before == dict(os.environ))
"""
    environment = {k: v for k, v in os.environ.items() if k != "OPENBLAS_NUM_THREADS"} | given
    command = [sys.executable, "-c", program, "--version"]
    assert subprocess.check_output(command, env=environment).split()[-2:] == [b"1", b"True"]
