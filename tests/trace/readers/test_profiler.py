"""Profiler traces, written here from a simulated run whose true state is known."""

import copy
import json
import random
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import allocsim
from allocsim import Op
from tests.support.damage import JUNK, places_in
from tests.support.notes import codes
from tests.support.programs import MiB, random_program


def event(size, address=None, totals=None, name="[memory]", kind=1, device=0):
    arguments = {"Bytes": size, "Device Type": kind, "Device Id": device}
    if address is not None:
        arguments["Addr"] = address
    if totals:
        arguments |= {"Total Allocated": totals[0], "Total Reserved": totals[1]}
    return {"ph": "i", "name": name, "args": arguments}


def chrome(*events, **more):
    timed = [{"ts": time, **each} for time, each in enumerate(events)]
    return json.dumps({"traceEvents": [{"ph": "X", "name": "aten::mm"}, *timed], **more})


def profiled(seed, **options):
    """The events of a random program, and the true ledger after each."""
    gpu, blocks, events, ledgers = allocsim.Simulator(**options), {}, [], []
    for op, *arguments in random_program(random.Random(seed), streams=False):
        before = gpu.allocated
        if op == "empty_cache":
            gpu.empty_cache()
            continue
        if op == "alloc":
            block = blocks[arguments[0]] = gpu.alloc(arguments[1])
        else:
            gpu.free(block := blocks.pop(arguments[0]))
        events.append(event(gpu.allocated - before, block.address, (gpu.allocated, gpu.reserved)))
        ledgers.append(gpu.ledger)
    return events, ledgers


@pytest.mark.parametrize("conf", ["", "expandable_segments:True"])
@pytest.mark.parametrize("window", [slice(None), slice(150, None)], ids=["whole", "late"])
@pytest.mark.parametrize("seed", range(6))
def test_the_totals_are_reproduced_and_a_what_if_comes_close(load, seed, window, conf):
    events, ledgers = (each[window] for each in profiled(seed, conf=conf))
    trace = load(chrome(*events))
    device = allocsim.replay(trace).worst
    in_file = device.timeline.requests["op"] <= Op.FREE
    in_file &= device.timeline.event >= 0
    assert device.timeline.allocated[in_file].tolist() == [ledger.allocated for ledger in ledgers]
    assert device.timeline.reserved[in_file].tolist() == [ledger.reserved for ledger in ledgers]
    assert min(device.ledger.to_dict().values()) >= 0
    assert "reader.gaps" not in codes(device.notes)
    what_if = allocsim.replay(trace, conf=conf).worst
    assert what_if.peak.allocated == pytest.approx(device.peak.allocated, rel=0.02)


@pytest.mark.parametrize("seed", range(6))
def test_segments_are_followed_from_the_addresses(load, seed):
    events, ledgers = profiled(seed)
    card = {"id": 0, "name": "Large", "totalGlobalMem": 1 << 40}
    trace = load(chrome(*events, deviceProperties=[card]))
    timeline = allocsim.replay(trace).worst.timeline
    assert allocsim.replay(trace, conf="").worst.peak.reserved == timeline.reserved.max()
    releasable = timeline.releasable[timeline.requests["op"] <= Op.FREE]
    assert releasable.tolist() == [ledger.releasable for ledger in ledgers]


def test_a_gap_keeps_the_peak(load):
    events, _ = profiled(1)
    trace = load(chrome(*events[:100], *events[200:]))
    device = allocsim.replay(trace, conf="").worst
    assert device.trace.peak_requested == pytest.approx(
        allocsim.replay(trace).worst.peak.allocated, rel=0.02
    )
    assert "reader.gaps" in codes(device.notes)


def test_events_are_put_in_time_order(load):
    content = json.loads(chrome(*profiled(2)[0]))
    in_order = allocsim.replay(load(json.dumps(content))).to_dict()
    content["traceEvents"].reverse()
    assert allocsim.replay(load(json.dumps(content))).to_dict() == in_order


def test_gpus_are_kept_apart_and_the_cpu_is_left_out(load):
    totals = (MiB, 2 * MiB)
    events = [event(MiB, 4096, totals, kind=6, device=d) for d in (0, 3)]
    card = {"id": 3, "name": "AMD Instinct", "totalGlobalMem": 1 << 30}
    trace = load(chrome(*events, event(MiB, 1, totals, kind=0, device=-1), deviceProperties=[card]))
    first, second = allocsim.replay(trace).devices
    assert [(d.device, d.peak.allocated) for d in (first, second)] == [(0, MiB), (3, MiB)]
    assert (first.capacity, second.capacity) == (None, 1 << 30)
    assert "reader.amd_card" in codes(second.notes)


def test_an_oom_is_reproduced(load):
    failure = event(90 * MiB, None, (MiB, 2 * MiB), name="[OutOfMemory]")
    trace = load(chrome(event(MiB, 4096, (MiB, 2 * MiB)), failure))
    oom = allocsim.replay(trace).worst.oom
    assert (oom.event, oom.requested) == (1, 90 * MiB)
    assert allocsim.replay(trace, capacity="92MiB").fits


def test_without_addresses_or_totals_the_assumptions_are_stated(load):
    device = allocsim.replay(
        load(chrome(event(1024), event(512), event(-4096), event(-1024)))
    ).worst
    assert device.timeline.allocated.tolist() == [4096, 5120, 5632, 1536, 512]
    assert {"reader.no_totals", "reader.no_addresses"} <= set(codes(device.notes))


@pytest.mark.parametrize(("totals", "is_told"), [(None, True), ((1024, 2 * MiB), False)])
def test_a_trace_that_may_lack_the_weights_fits_only_on_that_condition(load, totals, is_told):
    (verdict,) = allocsim.replay(load(chrome(event(1024, 4096, totals))), gpu="t4").summary
    assert verdict.figures["fits"].figures["conditions"].figures["lacks_start"] == is_told


@pytest.mark.parametrize(("gpu", "is_told"), [("t4", True), ("a10g", False)])
def test_so_does_flash_attention_on_a_card_that_lacks_it(load, gpu, is_told):
    name = "aten::_flash_attention_forward"
    call = {"ph": "X", "cat": "cpu_op", "name": name, "ts": 0, "dur": 9}
    trace = load(chrome(call, event(1024, 4096, (1024, 2 * MiB))))
    (verdict,) = allocsim.replay(trace, gpu=gpu).summary
    assert verdict.figures["fits"].figures["conditions"].figures["lacks_flash"] == is_told


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (chrome(), "profile_memory=True"),
        ('[{"ph": "X", "name": "mm"}]', "profile_memory=True"),
        (chrome(event(5, kind=0)), "none on a GPU"),
        (chrome(event("5")), "traceEvents[1]: Expected `int`, got `str` - at `$.args.Bytes`"),
        (chrome(event(2**60)), "'Bytes' is absurd"),
        (chrome(event(512))[:-9], "cut off"),
    ],
)
def test_refusals(refusal, content, cause):
    assert cause in refusal(content)


SMALL = json.loads(
    chrome(
        event(MiB, 4096, (2 * MiB, 4 * MiB)),
        event(-MiB, 4096, (MiB, 4 * MiB)),
        event(-MiB, 8192, (0, 2 * MiB)),
        deviceProperties=[{"id": 0, "name": "Tesla T4", "totalGlobalMem": 15 << 30}],
    )
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=400)
@given(st.sampled_from(list(places_in(SMALL))), JUNK)
def test_damage_gets_a_message_or_a_ledger_that_adds_up(load, place, junk):
    place.put(content := copy.deepcopy(SMALL), junk)
    with suppress(allocsim.InputError):
        trace = load(json.dumps(content))
        for options in ({}, {"conf": ""}):
            assert min(allocsim.replay(trace, **options).worst.ledger.to_dict().values()) >= 0


@pytest.mark.parametrize("seed", range(6))
def test_a_late_trace_calls_stranded_only_what_is(load, seed):
    events, ledgers = (each[150:] for each in profiled(seed))
    timeline = allocsim.replay(load(chrome(*events))).worst.timeline
    in_file = (timeline.requests["op"] <= Op.FREE) & (timeline.event >= 0)
    assert (timeline.stranded[in_file] <= [ledger.stranded for ledger in ledgers]).all()
    assert timeline.unclassified.any()


def test_a_block_is_named_by_the_calls_that_its_thread_was_in(load):
    def span(name, start, end, thread=1):
        return {"ph": "X", "name": name, "ts": start, "dur": end - start, "tid": thread}

    def block(size, total, time, thread=1):
        totals = (total * MiB, 64 * MiB)
        return event(size * MiB, total * 64 * MiB, totals) | {"ts": time, "tid": thread}

    events = [
        span("train.py(3): <module>", 0, 30),
        span("model.py(8): forward", 1, 10),
        span("torch/nn/modules/linear.py(124): forward", 2, 9),
        span("aten::linear", 3, 8),
        block(8, 24, 5),
        block(4, 28, 20),
        span("autograd::engine::evaluate_function: MmBackward0", 15, 29, thread=2),
        span("aten::mm", 21, 28, thread=2),
        block(2, 30, 25, thread=2),
        span("aten::zeros", 40, 50),
        span("aten::empty", 40, 45),
        block(1, 31, 41),
    ]
    holders = allocsim.replay(load(json.dumps({"traceEvents": events}))).inspection.holders
    assert [(each.size // MiB, each.site) for each in holders] == [
        (16, "unknown lines, before the trace"),
        (8, "model.py:8 in forward"),
        (4, "train.py:3 in <module>"),
        (2, "MmBackward0 (backward pass)"),
        (1, "aten::zeros"),
    ]


def test_no_setting_is_advised_that_only_beats_the_replay(load):
    # The job's old cache serves every request, and a replay must make new segments.
    events = []
    for size in (30, 50, 70):
        events += [event(size * MiB, 1 << 30, ((size + 25) * MiB, 100 * MiB))]
        events += [event(MiB * 4, 1 << 31, ((size + 29) * MiB, 100 * MiB))][: size == 30]
        events += [event(-size * MiB, 1 << 30, (29 * MiB, 100 * MiB))]
    tuning = allocsim.tune(load(chrome(*events)))
    assert tuning.worst.present.needs > 100 * MiB
    assert tuning.is_already_best
    assert "tune.fresh_start" in codes(tuning.worst.notes)


def test_an_old_release_gives_each_operator_its_stack(load):
    stack = {"Call stack": "torch/nn/functional.py(7): relu;net.py(46): forward;"}
    operator = {"ph": "X", "name": "aten::relu", "ts": 0, "dur": 9, "args": stack}
    (holder,) = allocsim.replay(load(chrome(operator, event(MiB, 512)))).inspection.holders
    assert holder.site == "net.py:46 in forward"
