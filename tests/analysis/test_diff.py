"""diff, on programs whose change is known."""

import json
import pickle
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import allocsim
from allocsim.reports.diff import report
from tests.support.notes import codes
from tests.support.planted import MiB, Program
from tests.support.recordings import DATA

LINES = {10: 400, 20: 3, 21: 100, 22: 100, 23: 100, 30: 50}


def program_of(lines, filename="/ci/main/train.py"):
    program = Program(filename)
    for _ in range(2):
        program.free(*[program.alloc(line, size * MiB) for line, size in lines.items()])
    return program


def changes(found):
    return [
        (site.site, site.before // MiB, site.after // MiB) for site in found.sites if site.growth
    ]


@given(st.sampled_from(list(LINES)), st.lists(st.integers(0, 9), min_size=6, max_size=6))
def test_a_line_that_grew_is_named_however_the_lines_moved(grown, gaps):
    moved = {line: line + sum(gaps[: place + 1]) for place, line in enumerate(LINES)}
    after = {moved[line]: size + 7 * (line == grown) for line, size in LINES.items()}
    other = program_of(after, r"C:\Users\me\branch\train.py")
    found = allocsim.diff(program_of(LINES).trace(), other.trace())
    assert changes(found) == [(f"train.py:{moved[grown]}", LINES[grown], LINES[grown] + 7)]
    assert found.sites[0].site_before == f"train.py:{grown}"


def test_a_new_line_and_one_that_is_gone():
    after = {15: 400, 25: 3, 26: 100, 27: 100, 28: 64, 29: 100}
    found = allocsim.diff(program_of(LINES).trace(), program_of(after).trace())
    assert changes(found) == [("train.py:28", 0, 64), ("train.py:30", 50, 0)]
    assert (found.sites[0].site_before, found.sites[-1].is_gone) == (None, True)


def test_lines_keep_their_match_when_every_size_doubles():
    lines = {10: 50, 11: 100, 12: 200}
    after = {line + 3: 2 * size for line, size in lines.items()}
    found = allocsim.diff(program_of(lines).trace(), program_of(after).trace())
    assert [site.after / site.before for site in found.sites] == [2, 2, 2]


def test_of_two_moments_that_are_nearly_as_full_the_same_one_is_compared():
    def with_kept(size):
        program = Program()
        logits = program.alloc(1, 1000 * MiB)
        program.free(program.alloc(1, 1001 * MiB))
        program.alloc(3, size * MiB)
        program.free(program.alloc(2, 990 * MiB), logits)
        return program.trace()

    assert changes(allocsim.diff(with_kept(1), with_kept(200))) == [("train.py:3", 1, 200)]


def test_a_peak_that_moves_does_not_blame_the_lines_at_its_new_place():
    def with_extra(size):
        program = Program()
        program.alloc(1, 100 * MiB)
        program.free(program.alloc(2, 500 * MiB), program.alloc(3, size * MiB))
        program.free(program.alloc(9, 550 * MiB))
        return program.trace()

    found = allocsim.diff(with_extra(10), with_extra(90))
    assert changes(found) == [("train.py:3", 10, 90)]
    assert (found.growth, codes(found.notes)) == (40 * MiB, ["diff.peak_moved"])
    assert changes(allocsim.diff(with_extra(10), with_extra(5000))) == [("train.py:3", 10, 5000)]
    assert changes(allocsim.diff(with_extra(90), with_extra(10))) == [("train.py:3", 90, 10)]


@pytest.mark.parametrize(
    ("limit", "status"),
    [
        ("5%", 1),
        ("10 %", 0),
        ("9,9%", 1),
        ("0", 1),
        ("100MiB", 0),
        ("100 MB", 1),
        ("5", 2),
        ("-5%", 2),
    ],
)
def test_the_limit_sets_the_status(command_line, tmp_path, limit, status):
    paths = [program_of({1: size}).snapshot(tmp_path / str(size), conf="") for size in (1000, 1100)]
    printed = command_line("diff", *paths, f"--fail-above={limit}", "--json", status=status)
    if status != 2:
        found = json.loads(printed)
        assert found["peak"]["allocated"] == {"before": 1000 * MiB, "after": 1100 * MiB}
        assert found["sites"][0].items() >= {"site": "train.py:1", "after": 1100 * MiB}.items()


def test_a_run_that_an_oom_cut_short_does_not_pass(tmp_path):
    after = program_of(LINES | {20: 3000}).snapshot(tmp_path / "after", capacity="2GiB")
    found = allocsim.diff(program_of(LINES).trace(), after, fail_above="5%")
    assert (found.growth < 0, found.passes) == (True, False)


def test_a_snapshot_with_no_history_does_not_pass(tmp_path):
    path = program_of(LINES).snapshot(tmp_path / "after")
    snapshot = pickle.loads(path.read_bytes())
    snapshot["device_traces"] = [[]]
    path.write_bytes(pickle.dumps(snapshot))
    assert allocsim.diff(program_of(LINES).trace(), path, fail_above="5%").status == 3


def test_a_later_snapshot_that_alone_began_late_does_not_pass(tmp_path):
    path = program_of(LINES).snapshot(tmp_path / "after")
    snapshot = pickle.loads(path.read_bytes())
    del snapshot["device_traces"][0][:-4]
    path.write_bytes(pickle.dumps(snapshot))
    assert allocsim.diff(program_of(LINES).trace(), path, fail_above="5%").status == 3
    assert allocsim.diff(path, path, fail_above="5%").status == 0


def test_the_gpu_that_grew_most_is_compared():
    def on_two_gpus(second):
        traces = [program_of({1: size}).trace() for size in (1000, second)]
        devices = (replace(each.devices[0], device=n) for n, each in enumerate(traces))
        return replace(traces[0], devices=tuple(devices))

    found = allocsim.diff(on_two_gpus(4), on_two_gpus(400), fail_above="5%")
    assert (found.device, found.growth, found.passes) == (1, 396 * MiB, False)


def test_a_run_that_crashed_does_not_pass():
    after = allocsim.load(DATA / "released/cupy.json")
    before = replace(after, devices=(replace(after.devices[0], is_complete=True),))
    assert [allocsim.diff(before, each, fail_above=0).passes for each in (before, after)] == [
        True,
        False,
    ]


def test_traces_without_stacks_or_without_allocations(load):
    plain = load("op,id,size\nalloc,a,4MiB")
    assert changes(allocsim.diff(plain, load("op,id,size\nalloc,a,6MiB"))) == [
        ("no Python stack", 4, 6)
    ]
    assert allocsim.diff(plain, load("op,id,size\nsync")).growth == -4 * MiB


def test_half_precision_moves_neither_the_lines_nor_the_peak():
    def forward(sizes):
        program = Program()
        blocks = [program.alloc(line, size * MiB) for _ in range(4) for line, size in sizes.items()]
        program.free(*blocks)
        return program.trace()

    # Two lines now ask for what two others did, and one line is new.
    before = forward({22: 100, 78: 400, 79: 200, 126: 200, 127: 100})
    after = forward({22: 900, 23: 8, 78: 200, 79: 100, 126: 100, 127: 50})
    found = allocsim.diff(before, after)
    assert all(site.site_before in (site.site, None) for site in found.sites)
    assert (("train.py:78", 1600, 800) in changes(found), codes(found.notes)) == (True, [])
    first_row = next(line for line in report(allocsim.diff(after, before)) if " in step" in line)
    assert first_row.startswith("train.py:22")
