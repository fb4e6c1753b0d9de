"""What `record` adds to a snapshot, and its file for CuPy."""

import copy
import json
import pickle
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import allocsim
from allocsim import Op
from allocsim.reports.replay import report
from allocsim.reports.tune import report as tune_report
from tests.support import snapshots as make
from tests.support.cards import UNUSABLE
from tests.support.damage import JUNK, places_in
from tests.support.notes import codes, figures
from tests.support.planted import training
from tests.support.snapshots import MiB

CARD = {"device": 0, "name": "NVIDIA H100 80GB HBM3", "total": 81000 * MiB}


def notes(**device):
    return {
        "format": 1,
        "version": "2.13.0+cu130",
        "conf": "",
        "sees_every_empty_cache": True,
        "devices": [CARD | device],
    }


def recorded(**device):
    """Two tensors. The first one's segment is released before the second is made."""
    events = [
        *(make.event("segment_alloc", 0, 30 * MiB), make.event("alloc", 0, 30 * MiB)),
        *make.free(0, 30 * MiB),
        make.event("segment_free", 0, 30 * MiB, frames=make.frames("empty_cache")),
        *(make.event("segment_alloc", 0, 40 * MiB), make.event("alloc", 0, 40 * MiB)),
    ]
    segments = [make.segment(0, make.used(40 * MiB))]
    return make.snapshot(segments, events) | {"allocsim": notes(**device)}


CUPY = {
    "allocsim": notes(reserved_at_start=0, free_at_failure=5),
    "cupy_events": [
        [
            ["alloc", 4096, 600, 0, 1024, 1024],
            ["free", 4096, 1024, 0, 0, 1024],
            ["empty_cache", 0, 0, 0, 0, 0],
            ["oom", 0, 600, 7, 0, 0],
        ]
    ],
}


def test_each_empty_cache_is_made_once_and_in_its_place(load):
    trace = load(recorded(empty_cache=[1, 2, 6, 7]))
    empty = Op.EMPTY_CACHE
    expected = [empty, Op.ALLOC, empty, Op.FREE, empty, Op.ALLOC, empty]
    assert trace.devices[0].requests["op"].tolist() == expected
    assert allocsim.verify(trace).exact
    assert allocsim.replay(trace, conf="").worst.assumptions == ()


def test_the_release_and_the_card_come_from_the_file(load):
    result = allocsim.replay(load(recorded(nvidia_smi=700 * MiB, context=660 * MiB, room=9 << 30)))
    answer = result.to_dict()
    (device,) = answer["devices"]
    assert (answer["gpu"], answer["torch"]) == ("H100", "2.13")
    assert device["capacity"] == (9 << 30) - UNUSABLE
    row = 660 * MiB + result.worst.peak.committed
    assert device["nvidia_smi"] == {"low": row, "expected": row, "high": row}
    assert (device["measured_nvidia_smi"], sum(device["context"].values())) == (
        700 * MiB,
        660 * MiB,
    )
    assert result.worst.trace.card.context == 660 * MiB


@pytest.mark.parametrize("card", [{"name": "Another"}, {"total": 10 << 30}])
def test_a_card_or_a_slice_with_no_profile_gets_its_measured_context(load, card):
    result = allocsim.replay(load(recorded(context=60 * MiB, **card)))
    assert result.worst.nvidia_smi == allocsim.Range(*[100 * MiB] * 3)
    assert allocsim.replay(load(recorded(**card))).worst.nvidia_smi is None


def test_what_is_asked_for_outranks_the_recorded_card(load):
    trace = load(recorded())
    assert allocsim.replay(trace, gpu="t4").gpu.name == "T4"
    assert allocsim.replay(trace, capacity="1GiB").gpu is None


def test_a_newer_format_is_called_that(refusal):
    assert "newer allocsim" in refusal(recorded() | {"allocsim": {"format": 2}})


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=400)
@given(st.data(), st.sampled_from([recorded(empty_cache=[2], room=1 << 30, context=5), CUPY]), JUNK)
def test_damage_gets_a_message_or_a_ledger_that_adds_up(load, data, sample, junk):
    content = copy.deepcopy(sample)
    places = [place for place in places_in(content) if place[0] in ("allocsim", "cupy_events")]
    data.draw(st.sampled_from(places)).put(content, junk)
    with suppress(allocsim.InputError):
        trace = load(json.dumps(content) if sample is CUPY else pickle.dumps(content))
        for options in ({}, {"conf": ""}):
            result = allocsim.replay(trace, **options)
            assert min(result.worst.ledger.to_dict().values()) >= 0
            assert list(report(result))


@pytest.mark.parametrize(("gpu", "is_told"), [("t4", True), ("a10g", False), (None, False)])
def test_a_card_with_other_kernels_is_an_assumption(load, gpu, is_told):
    result = allocsim.replay(load(recorded()), gpu=gpu)
    assert ("replay.other_kernels" in codes(result.worst.notes)) == is_told
    assert ("neither bf16" in str(result.summary[0])) == is_told
    tuned = " ".join(tune_report(allocsim.tune(load(recorded()), gpu=gpu)))
    assert ("neither bf16" in tuned.partition(". ")[0]) == is_told


@pytest.mark.parametrize(("gpu", "is_told"), [("t4", True), ("a10g", False)])
def test_a_snapshot_that_names_no_card_may_be_from_a_newer_one(load, gpu, is_told):
    snapshot = recorded()
    del snapshot["allocsim"]
    assert ("neither bf16" in str(allocsim.replay(load(snapshot), gpu=gpu).summary[0])) == is_told


def test_tune_says_what_replay_does_of_growth_and_of_a_late_start(load):
    whole = training(leak=64 * MiB).trace()
    program = replace(whole, devices=(replace(whole.devices[0], is_complete=False),))
    assert "It grows by 64" in " ".join(tune_report(allocsim.tune(program, gpu="a10g")))
    snapshot = recorded()
    snapshot["segments"].append(make.segment(1 << 40, make.used(40 * MiB)))
    tuned = " ".join(tune_report(allocsim.tune(load(snapshot), gpu="a10g")))
    assert "holds only in the part that was recorded" in tuned


def test_so_is_an_older_card_in_tunes_table(load):
    assert figures(allocsim.tune(load(recorded())).worst.notes, "replay.other_kernels")["is_older"]
