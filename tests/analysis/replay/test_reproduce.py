"""With no override, a replay gives what the recording shows."""

from collections import Counter

import pytest

import allocsim
from tests.support import snapshots as make
from tests.support.agreement import assert_counters_agree
from tests.support.cards import UNUSABLE
from tests.support.notes import codes, figures
from tests.support.recordings import CASES, case
from tests.support.snapshots import MiB, event, idle, segment, snapshot, used

FROM_THE_START = [case for case in CASES if not case.name.endswith(("late", "wrapped"))]


@pytest.mark.parametrize("recorded", FROM_THE_START, ids=repr)
def test_the_real_allocators_counters(load, recorded):
    (device,) = allocsim.replay(load(recorded.snapshot)).devices
    # An empty_cache() that released nothing leaves no event, and a collection looks like a retry.
    unseen = ["num_sync_all_streams"] + ["num_alloc_retries"] * (recorded.name == "collected")
    assert_counters_agree(device.memory_stats, recorded.stats, but=unseen)
    assert device.peak.reserved == recorded.stats["reserved_bytes.all.peak"]
    assert not device.what_if


@pytest.mark.parametrize("recorded", CASES, ids=repr)
def test_it_ends_in_the_snapshots_state(load, recorded):
    timeline = allocsim.replay(load(recorded.snapshot)).devices[0].timeline
    assert timeline.reserved[-1] == recorded.stats["reserved_bytes.all.current"]
    assert timeline.allocated[-1] == recorded.stats["allocated_bytes.all.current"]


def lines_of(segments):
    """The ledger, summed block by block from PyTorch's own account of its segments."""
    lines = Counter()
    for each in segments:
        is_pinned = any(block["state"] != "inactive" for block in each["blocks"])
        page, address = 2 * MiB if each["segment_type"] == "small" else 20 * MiB, 0
        for block in each["blocks"]:
            size, end = block["size"], address + block["size"]
            if block["state"] == "active_allocated":
                lines.update(
                    requested=block["requested_size"], rounding=size - block["requested_size"]
                )
            elif block["state"] != "inactive":
                lines.update(awaiting_streams=size)
            else:
                whole_pages = max(end // page - -(-address // page), 0) * page
                unused = whole_pages if each["is_expandable"] else size * (not is_pinned)
                lines.update(stranded=size - unused, unused=unused)
            address = end
    return lines


@pytest.mark.parametrize("recorded", CASES, ids=repr)
def test_each_line_of_the_ledger_is_what_the_snapshots_blocks_come_to(load, recorded):
    timeline = allocsim.replay(load(recorded.snapshot)).devices[0].timeline
    names = ("requested", "rounding", "awaiting_streams", "stranded")
    lines = Counter({name: getattr(timeline, name)[-1] for name in names})
    lines["unused"] = timeline.releasable[-1] + timeline.held_by_pools[-1]
    assert lines == lines_of(recorded.snapshot["segments"])


def test_an_exact_answer_has_no_assumptions(load):
    assert allocsim.replay(load(case("tight").snapshot)).devices[0].assumptions == ()


def test_it_goes_on_past_an_oom_and_reports_the_last(load):
    events = case("oom").snapshot["device_traces"][0]
    first, *_, last = (index for index, e in enumerate(events) if e["action"] == "oom")
    (device,) = allocsim.replay(load(case("oom").snapshot)).devices
    assert device.to_dict()["oom"] == {"event": last, "requested": events[last]["size"]}
    assert device.verdict.caught[0].event == first
    assert device.timeline.event[-1] > last
    assert figures(device.notes, "replay.recorded_oom") == {"event": last}


@pytest.mark.parametrize("name", ["late", "wrapped", "expandable-late"])
def test_a_late_start_is_owned_up_to(load, name):
    (device,) = allocsim.replay(load(case(name).snapshot)).devices
    assert figures(device.notes, "replay.late_start") == {"reserved": device.trace.start.reserved}
    assert (device.timeline.event[0], device.timeline.reserved[0]) == (
        -1,
        device.trace.start.reserved,
    )


def test_segments_alone(load):
    (device,) = allocsim.replay(load(snapshot([segment(0, used(4 * MiB), idle(16 * MiB))]))).devices
    assert (device.ledger.allocated, device.ledger.stranded) == (4 * MiB, 16 * MiB)
    assert codes(device.notes) == ["replay.no_events"]


def test_gpus_stay_apart_and_the_one_that_failed_comes_first(load):
    segments = [segment(0, used(900 * MiB)), segment(1024 * MiB, used(30 * MiB), device=2)]
    trace = load(snapshot(segments, [], [], [make.oom(50 * MiB, 10 * MiB)]))
    result = allocsim.replay(trace)
    assert [(d.device, d.peak.reserved) for d in result.devices] == [(2, 30 * MiB), (0, 900 * MiB)]
    assert (result.fits, result.worst.oom.limit, result.worst.oom.is_too_big) == (
        False,
        40 * MiB - UNUSABLE,
        True,
    )
    assert allocsim.replay(trace, device=0).fits
    with pytest.raises(allocsim.InputError, match="it covers GPU 0, 2"):
        allocsim.replay(trace, device=1)


def test_a_card_adds_the_context_as_a_range(load):
    (device,) = allocsim.replay(load(make.one_tensor()), gpu="t4").devices
    assert not device.what_if
    assert device.nvidia_smi == device.machine.gpu.context.plus(2 * MiB)
    assert device.nvidia_smi.low < 107 * MiB < device.nvidia_smi.expected < device.nvidia_smi.high


@pytest.mark.parametrize(("mib", "what_if", "fits"), [(14920, False, True), (14970, True, False)])
def test_a_card_that_is_too_small_makes_it_a_what_if(load, mib, what_if, fits):
    events = [event("segment_alloc", 0, mib * MiB), event("alloc", 0, mib * MiB)]
    result = allocsim.replay(load(snapshot([segment(0, used(mib * MiB))], events)), gpu="t4")
    assert (result.worst.what_if, result.fits) == (what_if, fits)


def test_where_the_model_is_wrong_the_recording_is_followed(load):
    data = case("oversize").snapshot
    (right,) = allocsim.replay(load(data)).devices
    (wrong,) = allocsim.replay(
        load({k: v for k, v in data.items() if k != "allocator_settings"})
    ).devices
    assert wrong.peak.reserved == right.peak.reserved
    assert {"replay.settings_guessed", "torch.differs"} <= set(codes(wrong.notes))


def test_every_failed_request_is_marked(load):
    (device,) = allocsim.replay(load(case("oom").snapshot)).devices
    assert sum(cost.failed for cost in device.costs()) == case("oom").stats["num_ooms"] > 1
