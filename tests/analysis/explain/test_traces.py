from dataclasses import replace

import pytest

import allocsim
from allocsim.reports.explain import report
from tests.support import planted
from tests.support.jobs import Job
from tests.support.notes import codes, figures
from tests.support.planted import MiB
from tests.support.recordings import CASES


def explained(program, tmp_path, gpu=None, **options):
    return allocsim.explain(program.snapshot(tmp_path / "trace", **options), gpu=gpu).findings[0]


@pytest.mark.parametrize("leak", [0, 30 * MiB])
def test_a_loop_that_may_go_on_growing_fits_only_as_far_as_it_was_recorded(tmp_path, leak):
    trace = allocsim.load(planted.training(leak=leak).snapshot(tmp_path / "trace"))
    trace = replace(trace, devices=(replace(trace.devices[0], is_complete=False),))
    how_far = allocsim.replay(trace, gpu="k10").summary[0].figures["fits"].figures["how_far"]
    assert (how_far and how_far.code) == ("verdict.recorded_part" if leak else None)


def test_a_planted_leak_is_named_with_the_steps_that_are_left(tmp_path):
    finding = explained(planted.training(leak=30 * MiB), tmp_path, gpu="k10")
    assert figures(finding.notes, "trace.grows") == {
        "per_step": 30 * MiB,
        "site": "train.py:22 in step",
        "is_firm": False,  # Nothing shows that loop to be the job's steps.
    }
    (growth,) = finding.inspection.growth
    assert (growth.per_step, finding.inspection.steps) == (30 * MiB, 10)

    def fits(steps):
        path = planted.training(10 + steps, leak=30 * MiB).snapshot(tmp_path / "longer")
        return allocsim.replay(path, capacity=allocsim.find_gpu("k10").capacity).fits

    left = finding.inspection.steps_left
    assert (fits(left - 2), fits(left + 1)) == (True, False)
    assert (finding.cause, figures(finding.notes, "trace.find_leak")["within"]) == (None, None)


def test_a_healthy_program_has_no_growth_and_its_holders_are_its_own_lines(tmp_path):
    finding = explained(planted.training(), tmp_path)
    assert (finding.cause, finding.inspection.growth) == (None, ())
    sites = [holder.site for holder in finding.inspection.holders]
    assert sites[:3] == ["train.py:10 in step", "train.py:21 in step", "cuBLAS workspaces"]
    assert finding.inspection.cublas_workspaces == 8_519_680


def test_a_planted_pin_is_named_with_the_setting_that_helps(tmp_path):
    finding = explained(planted.pinning(), tmp_path, capacity="1500MiB")
    assert finding.cause == "fragmentation"
    (pin,) = finding.inspection.pins
    assert (pin.site, pin.size, pin.stranded) == ("train.py:31 in step", 2 * MiB, 1022 * MiB)
    assert finding.inspection.survives_empty_cache == 1024 * MiB
    conf = figures(finding.notes, "trace.setting_gets_past")["shell_line"].partition("=")[2]
    assert allocsim.replay(tmp_path / "trace", conf=conf).fits


@pytest.mark.parametrize(
    ("options", "gpu", "cause"),
    [
        ({"capacity": "1025MiB"}, None, "too_big"),
        ({"capacity": "1025MiB"}, "t4", None),
        ({"capacity": "400MiB"}, None, "absurd_request"),
        (
            {"capacity": "4100MiB", "conf": "per_process_memory_fraction:0.25"},
            None,
            "memory_fraction",
        ),
    ],
)
def test_other_causes(tmp_path, options, gpu, cause):
    assert explained(planted.pinning(), tmp_path, gpu, **options).cause == cause


def test_a_first_failure_by_a_little_is_no_near_miss_if_more_follows(load):
    last = allocsim.find_gpu("t4").capacity - 14000 * MiB - 1024
    rows = f"alloc,a,{14000 * MiB - 2048}\nalloc,b,{last}\nalloc,c,12GiB"
    (finding,) = allocsim.explain(load(f"op,id,size\n{rows}"), gpu="t4").findings
    assert (finding.cause, "trace.too_big_later" in codes(finding.notes)) == ("too_big", True)


def test_idle_memory_by_stream(tmp_path):
    program = planted.Program()
    program.free(program.alloc(1, 40 * MiB), program.alloc(2, 60 * MiB, stream=1))
    program.alloc(3, 200 * MiB)
    assert explained(program, tmp_path).inspection.idle_by_stream == {
        "1": 60 * MiB,
        "0": 40 * MiB,
    }


@pytest.mark.parametrize("recorded", CASES, ids=repr)
def test_the_parts_add_up_to_the_ledger(load, recorded):
    explanation = allocsim.explain(load(recorded.snapshot))
    device, inspection = explanation.replay.worst, explanation.findings[0].inspection
    ledger = device.oom.ledger if device.oom else device.ledger
    assert sum(holder.size for holder in inspection.holders) == ledger.requested
    idle = ledger.stranded + ledger.held_by_pools + ledger.releasable
    assert sum(inspection.idle_by_stream.values()) == sum(inspection.idle_by_pool.values()) == idle
    assert max(len(line) for line in report(explanation) if "export" not in line) <= 80


@pytest.mark.parametrize("last", ["forward", "backward"])
def test_activations_that_no_backward_pass_uses(load, last):
    job = Job()
    for name in [*["forward"] * 60, last]:
        job.alloc(10, [{"filename": "net.py", "line": 3, "name": name}])
    notes = allocsim.explain(load(job.snapshot())).findings[0].notes
    assert ("trace.no_backward" in codes(notes)) == (last == "forward")
