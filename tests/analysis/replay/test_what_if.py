"""Under other settings, a replay gives what the real allocator would have."""

import dataclasses

import numpy as np
import pytest

import allocsim
from tests.support import snapshots as make
from tests.support.cards import UNUSABLE
from tests.support.notes import codes
from tests.support.recordings import CASES, case
from tests.support.snapshots import MiB, event, frames, free, segment, snapshot, used

WHAT_IFS = [(case, other) for case in CASES for other in case.what_ifs]


def says(device, code):
    return code in codes(device.notes)


@pytest.mark.parametrize(("recorded", "real"), WHAT_IFS, ids=lambda v: repr(v)[:24])
def test_against_the_real_allocator(load, recorded, real):
    trace = load(recorded.snapshot)
    (device,) = allocsim.replay(trace, conf=real["conf"], capacity=real["capacity"]).devices
    stats = real["stats"]
    assert (device.peak.allocated, device.peak.reserved, device.retries, bool(device.oom)) == (
        stats["allocated_bytes.all.peak"],
        stats["reserved_bytes.all.peak"],
        stats["num_alloc_retries"],
        real["oom"],
    )


def test_it_needs_nothing_but_the_requests(load):
    trace = load(case("streams").snapshot)
    bare = dataclasses.replace(trace.devices[0], recording=None)
    answers = [
        allocsim.replay(each, conf="max_split_size_mb:64").devices[0].memory_stats
        for each in (trace, dataclasses.replace(trace, devices=(bare,)))
    ]
    assert answers[0] == answers[1]


def release_between(first_mib, second_mib, stack, earlier=()):
    """A block is freed and its segment released, and then a new segment is allocated."""
    first, second = first_mib * MiB, second_mib * MiB
    events = [
        *earlier,
        *(
            event(action, 0, first, frames=stack and frames("a"))
            for action in ("segment_alloc", "alloc")
        ),
        *free(0, first, frames=stack and frames("b")),
        event("segment_free", 0, first, frames=stack),
        *(
            event(action, 0, second, frames=stack and frames("c"))
            for action in ("segment_alloc", "alloc")
        ),
    ]
    return snapshot([segment(0, used(second))], events)


HIGHER_EARLIER = release_between(200, 30, [])["device_traces"][0][:5]


@pytest.mark.parametrize(
    ("data", "retries", "emptied", "guessed"),
    [
        (release_between(30, 40, frames("empty_cache", "c")), 0, 1, False),
        (release_between(30, 40, frames("c")), 1, 0, False),
        (release_between(30, 40, []), 1, 0, True),
        (release_between(40, 30, []), 0, 1, False),
        (release_between(30, 40, [], earlier=HIGHER_EARLIER), 0, 2, False),
    ],
    ids=["by name", "the allocation's stack", "unknown", "would have served", "would have fitted"],
)
def test_the_cause_of_a_release(load, data, retries, emptied, guessed):
    (device,) = allocsim.replay(load(data)).devices
    assert (device.retries, device.trace.count(allocsim.Op.EMPTY_CACHE)) == (retries, emptied)
    assert says(device, "replay.release_guessed") == guessed


def test_a_retrys_releases_stay_out_of_it(load):
    trace = load(release_between(30, 40, frames("c")))
    assert allocsim.replay(trace).worst.peak.reserved == 40 * MiB
    assert allocsim.replay(trace, conf="").worst.peak.reserved == 70 * MiB
    assert allocsim.replay(trace, capacity="60MiB").worst.retries == 1


def test_it_stops_at_its_first_oom(load):
    trace = load("op,id,size\nalloc,a,30MiB\nalloc,b,31MiB\nalloc,c,1")
    (device,) = allocsim.replay(trace, capacity="60MiB").devices
    assert (device.oom.event, device.oom.requested, len(device.timeline)) == (1, 31 * MiB, 2)


@pytest.mark.parametrize(
    ("device_free", "capacity"), [(10, 40 * MiB - UNUSABLE), (1, 30 * MiB), (5000, 30 * MiB)]
)
def test_the_capacity_comes_from_a_recorded_oom(load, device_free, capacity):
    events = [event("segment_alloc", 0, 30 * MiB), event("alloc", 0, 30 * MiB)]
    data = snapshot([segment(0, used(30 * MiB))], [*events, make.oom(50 * MiB, device_free * MiB)])
    (device,) = allocsim.replay(load(data), conf="").devices
    assert (device.capacity, device.oom.event) == (capacity, 2)
    assert says(device, "replay.capacity_from_oom")
    assert says(device, "replay.limit_estimated") == (device_free == 5000)

    (ample,) = allocsim.replay(load(data), capacity="1GiB").devices
    assert (ample.oom, ample.peak.allocated) == (None, 80 * MiB)
    assert says(ample, "replay.recorded_oom")


@pytest.mark.parametrize("name", ["late", "wrapped", "expandable-late"])
def test_a_late_start_keeps_its_layout_under_its_own_settings(load, name):
    trace = load(case(name).snapshot)
    (same,) = allocsim.replay(trace, capacity="80GiB").devices
    assert same.peak == allocsim.replay(trace).worst.peak
    assert not says(same, "replay.start_rebuilt")

    (other,) = allocsim.replay(trace, conf="max_split_size_mb:64").devices
    assert says(other, "replay.start_rebuilt")
    assert other.timeline.requested.tolist() == same.timeline.requested.tolist()


def test_a_starting_state_that_does_not_fit(load):
    (device,) = allocsim.replay(load(case("late").snapshot), capacity="20MiB").devices
    assert (device.oom.event, len(device.timeline), list(device.costs())) == (-1, 1, [])


@pytest.mark.parametrize(("torch", "is_noted"), [("2.11", True), ("2.14", False)])
def test_ties_that_depend_on_addresses(load, torch, is_noted):
    trace = load("op,id,size\nalloc,a,30MiB\nalloc,b,30MiB\nfree,a\nfree,b\nalloc,c,30MiB")
    assert says(allocsim.replay(trace, torch=torch).worst, "replay.ties") == is_noted


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"conf": "per_process_memory_fraction:0.5"}, "replay.fraction_without_card"),
        ({"conf": "garbage_collection_threshold:0.5"}, "torch.collection_needs_fraction"),
        ({"gpu": "t4"}, "replay.context_decides"),
        ({"allocator": "none"}, "replay.driver_packing"),
    ],
)
def test_other_assumptions(load, options, code):
    assert says(
        allocsim.replay(load("op,id,size\nalloc,a,14900MiB\nalloc,b,1"), **options).worst, code
    )


def test_a_key_that_the_recordings_release_lacks(load):
    trace = load(case("plain", "2.6").snapshot)
    with pytest.raises(allocsim.InputError, match="has no setting large_segment_size_mb"):
        allocsim.replay(trace, conf="large_segment_size_mb:64")
    assert allocsim.replay(trace, conf="large_segment_size_mb:64", torch="2.11").fits


def test_an_oom_is_judged_by_the_whole_trace(load):
    trace = load("op,id,size\nalloc,a,11MiB\nalloc,b,11MiB\nalloc,c,15GiB\nfree,c\nalloc,d,1")
    oom = allocsim.replay(trace, capacity="23MiB").worst.oom
    assert (oom.event, oom.needed, oom.is_too_big) == (1, (15 * 1024 + 22) * MiB, True)
    assert allocsim.replay(trace, gpu="k10").worst.assumptions == ()


@pytest.mark.parametrize("name", ["plain", "late", "wrapped", "oom"])
def test_the_floor_is_the_peak_of_requested(load, name):
    (device,) = allocsim.replay(load(case(name).snapshot), capacity="80GiB").devices
    # The program did without the requests whose OOM it caught.
    is_caught = np.isin(
        device.timeline.event, device.trace.requests["event"][device.trace.ooms[:-1]]
    )
    assert device.trace.peak_requested == device.timeline.requested[~is_caught].max()
    assert device.peak.allocated == device.timeline.allocated.max()


def test_recorded_retries_are_not_carried_to_more_room_in_silence(load):
    trace = load(case("tight").snapshot)
    device = allocsim.replay(trace, gpu="h100").worst
    assert (device.what_if, device.retries) == (True, 0)
    assert says(allocsim.replay(trace, conf="").worst, "replay.no_limit")


def test_only_the_gpu_that_failed_has_a_known_capacity(load):
    segments = [segment(0, used(900 * MiB)), segment(1024 * MiB, used(30 * MiB), device=1)]
    failed, other = allocsim.replay(
        load(snapshot(segments, [], [make.oom(50 * MiB, 0)])), conf=""
    ).devices
    assert (failed.capacity, other.capacity) == (30 * MiB, None)
    assert says(other, "replay.no_limit_on_this_gpu")


def test_recorded_settings_that_cannot_be_read_can_be_replaced(load):
    label = {"allocator_settings": {"PYTORCH_CUDA_ALLOC_CONF": "from_the_future:1"}}
    trace = load(case("late").snapshot | label)
    with pytest.raises(allocsim.InputError, match="the recording's own settings"):
        allocsim.replay(trace)
    assert allocsim.replay(trace, conf="").fits
    assert allocsim.replay(trace, allocator="none").fits


def test_too_many_streams(load):
    trace = load("op,id,size,stream\n" + "".join(f"alloc,{n},1,s{n}\n" for n in range(20_001)))
    with pytest.raises(allocsim.InputError, match="20000 streams"):
        allocsim.replay(trace)


def test_too_many_holes(load):
    rows = [f"alloc,{n},20MiB" for n in range(20_010)] + [f"free,{n}" for n in range(0, 20_010, 2)]
    trace = load("\n".join(["op,id,size", *rows, "empty_cache", "alloc,a,40MiB"]))
    with pytest.raises(allocsim.InputError, match="10000 holes"):
        allocsim.replay(trace, conf="expandable_segments:True")
