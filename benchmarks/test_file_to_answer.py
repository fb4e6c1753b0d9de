"""The whole command against a bare pickle.load of the same file, each in a process of its own."""

from benchmarks.processes import PICKLE_LOAD, measure


def test_file_to_answer(benchmark, report, big_snapshot):
    ours, peers = [], []
    benchmark.pedantic(
        lambda: ours.append(measure("-m", "allocsim", "replay", big_snapshot, "--gpu", "h100")),
        setup=lambda: peers.append(measure("-c", PICKLE_LOAD, big_snapshot)),
        rounds=3,
    )
    (seconds, memory), (peer_seconds, peer_memory) = min(ours), min(peers)
    times, sizes = (
        f"{seconds:.2f} s against {peer_seconds:.2f} s",
        f"{memory:.0f} against {peer_memory:.0f} MiB",
    )
    report("time, over pickle.load's", seconds / peer_seconds, "at most 0.33", times)
    report("memory, over pickle.load's", memory / peer_memory, "at most 0.5", sizes)
