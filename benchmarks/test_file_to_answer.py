"""The whole command against a bare pickle.load of the same file, each in a process of its own."""

from dataclasses import replace

import pytest

import allocsim
from benchmarks.processes import ALLOCSIM, PICKLE_LOAD, measure
from benchmarks.test_scaling import repeated


@pytest.fixture(params=["one million", "ten million"])
def snapshot(request, big_snapshot, tmp_path):
    if request.param == "one million":
        yield big_snapshot
        return
    trace = allocsim.load(big_snapshot)
    longer = replace(trace, devices=repeated(trace.devices[0].requests, 10).devices)
    allocsim.replay(longer, conf="").save_snapshot(path := tmp_path / "longer.pickle")
    yield path
    path.unlink()


def test_file_to_answer(benchmark, report, snapshot):
    ours, peers = [], []
    benchmark.pedantic(
        lambda: ours.append(measure(ALLOCSIM, "replay", snapshot, "--gpu", "h100")),
        setup=lambda: peers.append(measure("-c", PICKLE_LOAD, snapshot)),
        rounds=3,
    )
    (seconds, memory), (peer_seconds, peer_memory) = min(ours), min(peers)
    times, sizes = (
        f"{seconds:.2f} s against {peer_seconds:.2f} s",
        f"{memory:.0f} against {peer_memory:.0f} MiB",
    )
    file = f"{snapshot.stat().st_size / 1e6:,.0f} MB"
    report(f"time for {file}, over pickle.load's", seconds / peer_seconds, "at most 0.17", times)
    report(f"memory for {file}, over pickle.load's", memory / peer_memory, "at most 0.25", sizes)
