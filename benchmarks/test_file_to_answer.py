"""The whole command against a bare pickle.load of the same file, each in a process of its own."""

import os
import sys
import time

# The peer is spared the freeing of its objects, which would only flatter us.
PEER = "import os, pickle, sys; data = pickle.load(open(sys.argv[1], 'rb')); os._exit(0)"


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


def test_file_to_answer(benchmark, report, big_snapshot):
    ours, peers = [], []
    benchmark.pedantic(
        lambda: ours.append(measure("-m", "allocsim", "replay", big_snapshot, "--gpu", "h100")),
        setup=lambda: peers.append(measure("-c", PEER, big_snapshot)),
        rounds=3,
    )
    (seconds, memory), (peer_seconds, peer_memory) = min(ours), min(peers)
    times, sizes = (
        f"{seconds:.2f} s against {peer_seconds:.2f} s",
        f"{memory:.0f} against {peer_memory:.0f} MiB",
    )
    report("time, over pickle.load's", seconds / peer_seconds, "at most 0.33", times)
    report("memory, over pickle.load's", memory / peer_memory, "at most 0.5", sizes)
