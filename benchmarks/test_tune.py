"""A whole tune against a bare pickle.load of the same file, and its memory as the work grows."""

from benchmarks.processes import ALLOCSIM, PICKLE_LOAD, measure

TUNE = (ALLOCSIM, "tune", "--json")
FEW_CANDIDATES = ("--without", "max_split,roundup,large_segment,garbage")


def test_time(benchmark, report, big_snapshot):
    ours, peers = [], []
    benchmark.pedantic(
        lambda: ours.append(measure(*TUNE, big_snapshot)[0]),
        setup=lambda: peers.append(measure("-c", PICKLE_LOAD, big_snapshot)[0]),
        rounds=3,
    )
    times = f"{min(ours):.1f} s against {min(peers):.1f} s"
    report("a tune's time, over pickle.load's", min(ours) / min(peers), "at most 1.5", times)


def test_memory(report, big_snapshot, tmp_path):
    def compare(what, more, fewer):
        high, low = (measure(*TUNE, *arguments)[1] for arguments in (more, fewer))
        report(
            f"a tune's memory with {what}",
            high / low,
            "about 1",
            f"{high:.0f} against {low:.0f} MiB",
        )

    compare("all settings, over one", [big_snapshot], [big_snapshot, *FEW_CANDIDATES])
    ranks = [tmp_path / f"rank{rank}" for rank in range(16)]
    for rank in ranks:
        rank.symlink_to(big_snapshot)
    compare("16 ranks, over 4", [*ranks, *FEW_CANDIDATES], [*ranks[:4], *FEW_CANDIDATES])
