"""Whole workloads that ran on PyTorch's real allocator, over a stand-in runtime.

Each JSON file in tests/data/paired has the real allocator's answers under 20 pairs of settings and
capacity. Every recording that it names must predict all of them.
"""

import json

import pytest

import allocsim
from tests.support.recordings import DATA

RECORDINGS = sorted(DATA.glob("paired/*.pickle.gz"))
PAIRS = [
    pytest.param(path.with_name(name), pairing, id=name)
    for path in sorted(DATA.glob("paired/*.json"))
    for pairing in [json.loads(path.read_text())]
    for name in pairing["recordings"]
]


def test_these_are_the_readmes_figures():
    assert sum(len(pair.values[1]["answers"]) for pair in PAIRS) == 360
    devices = [device for path in RECORDINGS for device in allocsim.verify(path).devices]
    assert sum(each.matched for each in devices) == sum(each.allocations for each in devices)
    assert (sum(each.matched for each in devices), sum(each.differences for each in devices)) == (
        112_959,
        0,
    )


@pytest.mark.parametrize(("path", "pairing"), PAIRS)
def test_every_what_if_is_exact(path, pairing):
    trace = allocsim.load(path)
    for real in pairing["answers"]:
        (device,) = allocsim.replay(trace, conf=real["conf"], capacity=real["capacity"]).devices
        ours = device.peak.allocated, device.peak.reserved, device.retries, device.oom is not None
        assert ours == tuple(real[key] for key in ("allocated", "reserved", "retries", "oom")), real


@pytest.mark.parametrize(("path", "pairing"), PAIRS)
def test_the_wrong_settings_fail(path, pairing):
    trace = allocsim.load(path)
    for conf in (
        "",
        "expandable_segments:True",
        "max_split_size_mb:64",
        "roundup_power2_divisions:4",
    ):
        is_right = conf == pairing["recordings"][path.name]["conf"]
        assert allocsim.verify(trace, conf=conf).exact == is_right, conf


@pytest.mark.parametrize(("path", "pairing"), PAIRS)
def test_tunes_winner_needs_no_more_than_the_best_known_answer(path, pairing):
    lowest = min(real["reserved"] for real in pairing["answers"] if not real["oom"])
    assert allocsim.tune(path).worst.candidates[0].needs <= 1.02 * lowest
