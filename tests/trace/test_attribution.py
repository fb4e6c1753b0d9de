import pytest

import allocsim
from allocsim.trace.attribution import holders_of, live_blocks
from tests.support.jobs import Job
from tests.support.programs import MiB
from tests.support.recordings import CASES


def at(file, line=5):
    return [{"filename": file, "line": line, "name": "forward"}]


def holders_after(trace, event):
    return holders_of(live_blocks(trace.devices[0], event), trace.stacks)


@pytest.mark.parametrize("recorded", [case for case in CASES if case.torch == "2.14"], ids=repr)
def test_at_any_event_the_holders_add_up_to_the_live_tensors(load, recorded):
    trace = load(recorded.snapshot)
    timeline = allocsim.replay(trace).worst.timeline
    is_alloc = timeline.requests["op"] == allocsim.Op.ALLOC
    for event, live in zip(timeline.event[is_alloc], timeline.requested[is_alloc], strict=True):
        assert sum(holder.size for holder in holders_after(trace, event)) == live


def test_files_of_one_name_are_told_apart(load):
    job = Job()
    for size, file in ((40, "/a/vision/model.py"), (30, "/a/text/model.py"), (20, "/a/loss.py")):
        job.alloc(size, at(file))
    job.alloc(10, [*at("site-packages/torch/functional.py"), *at("/a/loss.py")])
    assert [
        (h.site, h.size // MiB, h.blocks, h.file) for h in holders_after(load(job.snapshot()), 99)
    ] == [
        ("vision/model.py:5 in forward", 40, 1, "/a/vision/model.py"),
        ("text/model.py:5 in forward", 30, 1, "/a/text/model.py"),
        ("loss.py:5 in forward", 30, 2, "/a/loss.py"),
    ]


def test_every_site_is_listed(load):
    job = Job()
    for line in range(50):
        job.alloc(10, at("train.py", line))
    assert len(allocsim.replay(load(job.snapshot())).inspection.holders) == 50
