import copy
import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import allocsim
from allocsim.calibration.readings import (
    Context,
    Experiment,
    ProbeCall,
    ProbedDevice,
    Readings,
    Repetition,
)
from tests.support.cards import bare_context
from tests.support.damage import JUNK, places_in

STEPS = [ProbeCall("alloc", 0, 600), ProbeCall("alloc", 1, 600), ProbeCall("free", 0, 600)]


def run_costing(*deltas, gap=0):
    free, before, after = 1 << 30, [], []
    for delta in deltas:
        before.append(free)
        after.append(free - delta)
        free -= delta + gap
    return Repetition([4096, 5120, 0], before, after, [], [])


CLEAN, NOISY = run_costing(2 << 20, 0, 0), run_costing(2 << 20, 7, 0)
SAMPLE = Readings(
    ProbedDevice("Card", 1 << 31, "9.0", 1, 1),
    {"driver": "1"},
    "runtime",
    False,
    [Experiment("some", "none", STEPS, [CLEAN, CLEAN])],
    [Context("lazy", "bare", 1 << 20, "process")],
    [],
)


@pytest.mark.parametrize(
    ("runs", "deltas"),
    [
        ([CLEAN], [None] * 3),
        ([CLEAN] * 2, [2 << 20, 0, 0]),
        ([CLEAN, run_costing(2 << 20, 0, 0, gap=5)], [None] * 3),
        ([CLEAN, NOISY, CLEAN], [2 << 20, None, 0]),
        ([CLEAN, NOISY, CLEAN, CLEAN], [2 << 20, 0, 0]),
        ([CLEAN, NOISY] * 4, [2 << 20, None, 0]),
    ],
)
def test_a_reading_counts_once_enough_runs_agree(runs, deltas):
    assert Experiment("some", "none", STEPS, runs).deltas == deltas


@pytest.mark.parametrize("name", ["readings.json", "readings.json.gz"])
def test_the_file_keeps_everything(tmp_path, name):
    SAMPLE.save(tmp_path / name)
    assert Readings.from_dict(json_form()) == SAMPLE
    profile = allocsim.fit(tmp_path / name).profile
    assert (profile.total, bare_context(profile)) == (1 << 31, 1 << 20)
    assert profile.figures["context"]["base"].provenance == "measured"


def json_form():
    return json.loads(json.dumps(SAMPLE.to_dict()))


def test_replay_says_what_readings_are(refusal):
    assert "'allocsim fit' makes a profile" in refusal(json.dumps(SAMPLE.to_dict()))


@given(st.sampled_from(list(places_in(json_form()))), JUNK)
def test_damage_gets_a_message(place, junk):
    content = copy.deepcopy(json_form())
    place.put(content, junk)
    with suppress(allocsim.InputError):
        for experiment in Readings.from_dict(content).experiments:
            assert len(experiment.deltas) in (0, len(experiment.requests))
