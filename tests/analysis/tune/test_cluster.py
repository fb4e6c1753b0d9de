"""`--scheduler`, against a real Dask cluster on this machine."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

import allocsim
from tests.support.training import as_csv, training_steps

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")
LOCAL = ("--host", "127.0.0.1", "--no-dashboard")


@pytest.fixture
def cluster(tmp_path):
    """A client, and two workers that nothing restarts."""
    file = tmp_path / "scheduler.json"
    with ExitStack() as stack:

        def start(role, *options):
            command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *LOCAL, *options]
            process = subprocess.Popen([*command, "--scheduler-file", file], cwd=tmp_path)
            stack.enter_context(process)
            stack.callback(process.kill)

        start("scheduler", "--port", "0", "--dashboard-address", "127.0.0.1:0")
        for _ in range(2):
            start("worker", "--no-nanny", "--nthreads", "1", "--dashboard-address", "127.0.0.1:0")
        client = stack.enter_context(distributed.Client(scheduler_file=str(file)))
        client.wait_for_workers(2, timeout=60)
        yield client


def test_a_worker_is_killed_in_mid_run(cluster, tmp_path):
    (folder := tmp_path / "ranks").mkdir()
    for rank in range(8):
        (folder / f"rank{rank}.csv").write_text(as_csv(training_steps(rank, steps=60)))
    pids = cluster.run(os.getpid)
    command = [sys.executable, "-m", "allocsim", "tune", folder, "--json"]
    with subprocess.Popen(
        [*command, "--scheduler", cluster.scheduler.address], stdout=subprocess.PIPE
    ) as tune:
        while not (busy := [worker for worker, tasks in cluster.processing().items() if tasks]):
            assert tune.poll() is None
            time.sleep(0.01)
        os.kill(pids[busy[0]], signal.SIGKILL)
        output = tune.communicate(timeout=120)[0]
    assert (tune.returncode, len(cluster.nthreads())) == (0, 1)
    assert json.loads(output) == json.loads(json.dumps(allocsim.tune(folder).to_dict()))


def test_an_address_where_no_scheduler_answers(command_line):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        message = command_line("tune", "traces/k10.csv", "--scheduler", address, status=2)
    assert "no Dask scheduler answers" in message
