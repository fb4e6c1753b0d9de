import pytest

import allocsim
from tests.support import snapshots as make
from tests.support.recordings import CASES, case
from tests.support.snapshots import BASE, MiB, event, free, idle, segment, snapshot, used


@pytest.mark.parametrize("frames", [True, False])
@pytest.mark.parametrize("recorded", CASES, ids=repr)
def test_recordings_of_the_real_allocator(load, recorded, frames):
    data = recorded.snapshot if frames else make.without_frames(recorded.snapshot)
    (device,) = allocsim.verify(load(data)).devices
    count = sum(e["action"] == "alloc" for e in data["device_traces"][0])
    assert (device.allocations, device.matched, device.first_difference) == (count, count, None)


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("plain", {"conf": "expandable_segments:True"}),
        ("plain", {"conf": "max_split_size_mb:40"}),
        ("plain", {"conf": "roundup_power2_divisions:4"}),
        ("streams", {"conf": "large_segment_size_mb:32"}),
        ("plain", {"torch": "2.11"}),
        ("late", {"conf": "roundup_power2_divisions:4"}),
        ("expandable", {"conf": ""}),
        ("expandable", {"conf": "expandable_segments:True,large_segment_size_mb:32"}),
        ("expandable-late", {"conf": ""}),
        ("oversize", {"conf": ""}),
    ],
)
def test_the_wrong_rules_fail(load, name, wrong):
    (device,) = allocsim.verify(load(case(name).snapshot), **wrong).devices
    assert device.matched < device.allocations


def test_a_wrong_label_in_the_file_fails(load):
    data = case("plain").snapshot
    label = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:40", "max_split_size": 40 * MiB}
    assert not allocsim.verify(load(data | {"allocator_settings": label})).exact


def test_the_first_difference(load):
    trace = load(make.one_tensor())
    difference = allocsim.verify(trace, conf="expandable_segments:True").devices[0].first_difference
    assert (difference.event, difference.requested, difference.stack[0].name) == (1, 600, "step")
    assert (difference.model.action, difference.recorded.action) == ("map", "new_segment")


def test_one_stray_choice_is_one_difference(load):
    events = [event("segment_alloc", 0, 2 * MiB), event("alloc", 0, 512)]
    events += [event("alloc", 1024, 512), event("alloc", 512, 512)]
    data = snapshot([segment(0, *[used(512)] * 3, idle(2 * MiB - 1536))], events)
    (device,) = allocsim.verify(load(data)).devices
    assert (device.allocations, device.matched, device.differences) == (3, 2, 1)
    first = device.first_difference
    assert (first.model.address, first.recorded.address) == (BASE + 512, BASE + 1024)


def test_the_final_blocks_are_compared(load):
    data = make.one_tensor() | {"segments": [segment(0, used(2048, 600), idle(2 * MiB - 2048))]}
    first = allocsim.verify(load(data)).devices[0].first_difference
    assert (first.event, first.model.size, first.recorded.size) == (None, 1024, 2048)


@pytest.mark.parametrize(("extra", "exact"), [(MiB // 2, True), (MiB, True), (MiB + 512, False)])
def test_a_starting_block_may_hold_up_to_a_mebibyte_more_than_it_shows(load, extra, exact):
    offset = 4 * MiB + extra
    events = [event("alloc", offset, 2 * MiB), *free(0, 4 * MiB)]
    blocks = idle(offset), used(2 * MiB), idle(18 * MiB - offset)
    assert allocsim.verify(load(snapshot([segment(0, *blocks)], events))).exact == exact


@pytest.mark.parametrize(
    ("order", "exact"), [([1, 1, 1], True), ([0, 0, 0], True), ([0, 1, 0], False)]
)
def test_the_ages_of_starting_segments_are_inferred_and_must_be_consistent(load, order, exact):
    size = 30 * MiB
    events = [e for i in order for e in (event("alloc", i * size, size), *free(i * size, size))]
    segments = [segment(i * size, idle(size)) for i in range(2)]
    assert allocsim.verify(load(snapshot(segments, events))).exact == exact


def test_a_plain_trace_has_nothing_to_verify_against(load):
    with pytest.raises(allocsim.InputError, match="no recorded segments"):
        allocsim.verify(load("op,id,size\nalloc,a,1"))


def test_starting_segments_of_the_wrong_kind_fail(load):
    trace = load(snapshot([segment(0, used(30 * MiB))], [event("alloc", 0, 30 * MiB)]))
    assert allocsim.verify(trace).exact
    first = allocsim.verify(trace, conf="expandable_segments:True").devices[0].first_difference
    assert (first.event, first.recorded.action) == (-1, "start_ordinary")
