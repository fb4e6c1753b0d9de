"""A what-if, saved as a snapshot."""

import pickle
import subprocess

import pytest

import allocsim
from tests.support.recordings import CASES, case
from tests.support.torch_python import PYTHON, needs_torch


@pytest.mark.parametrize("conf", ["max_split_size_mb:64", "expandable_segments:True"])
@pytest.mark.parametrize("recorded", CASES, ids=repr)
def test_it_reads_back_as_what_the_what_if_found(load, tmp_path, recorded, conf):
    what_if = allocsim.replay(load(recorded.snapshot), conf=conf, capacity=recorded.capacity)
    what_if.save_snapshot(path := tmp_path / "saved")
    saved, ours = allocsim.replay(path), what_if.worst
    assert (saved.model, saved.worst.peak, saved.fits) == (what_if.model, ours.peak, what_if.fits)
    if ours.trace.start.reserved == 0 and len(ours.trace.pools) == 1:
        assert allocsim.verify(path).exact
    events = pickle.loads(path.read_bytes())["device_traces"][0]
    assert max(event.get("addr", 0) for event in events) < 2**53


def test_what_is_no_what_if_is_refused(command_line, tmp_path):
    arguments = ("replay", "traces/training.pickle.gz", "--snapshot", tmp_path / "saved")
    assert "--conf or --capacity makes one" in command_line(*arguments, status=2)
    command_line(*arguments, "--conf", "")
    assert allocsim.verify(tmp_path / "saved").exact


@needs_torch
@pytest.mark.parametrize("view", ["stats", "trace"])
def test_pytorchs_viewer_opens_it(load, tmp_path, view):
    allocsim.replay(load(case("streams").snapshot), conf="").save_snapshot(tmp_path / "saved")
    viewer = [PYTHON, "-m", "torch.cuda._memory_viz"]
    assert subprocess.run(
        [*viewer, view, tmp_path / "saved"], capture_output=True, check=True
    ).stdout
