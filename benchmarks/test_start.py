"""A small replay against the import of NumPy, each in a process of its own."""

import pytest

from benchmarks.processes import ALLOCSIM, measure


@pytest.mark.parametrize("sample", ["training.pickle.gz", "k10.csv"])
def test_a_small_replay(benchmark, report, pytestconfig, sample):
    path = pytestconfig.rootpath / "traces" / sample
    ours, peers = [], []
    benchmark.pedantic(
        lambda: ours.append(measure(ALLOCSIM, "replay", path, "--gpu", "t4")[0]),
        setup=lambda: peers.append(measure("-c", "import numpy")[0]),
        rounds=20,
    )
    times = f"{min(ours):.3f} s against {min(peers):.3f} s"
    report(f"{sample}, over import numpy", min(ours) / min(peers), "at most 3", times)
