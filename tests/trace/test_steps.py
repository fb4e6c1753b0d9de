import random

import pytest

import allocsim
from allocsim.trace import steps as finder
from tests.support import snapshots as make
from tests.support.programs import random_program
from tests.support.training import as_csv, training_steps


def find_steps(trace):
    return finder.find_steps(trace.devices[0], trace.stacks)


@pytest.mark.parametrize("steps", [3, 8, 30])
@pytest.mark.parametrize("seed", range(4))
def test_steps_are_found_from_sizes_alone(load, seed, steps):
    program = training_steps(seed, steps)
    starts = [index for index, step in enumerate(program) if step[2] == 4096]
    assert find_steps(load(as_csv(program))).tolist() == starts


def test_steps_are_found_from_call_sites(pytestconfig):
    trace = allocsim.load(pytestconfig.rootpath / "traces/training.pickle.gz")
    assert len(find_steps(trace)) == 10


@pytest.mark.parametrize("seed", range(10))
def test_a_program_without_steps_has_none(load, seed):
    assert len(find_steps(load(as_csv(random_program(random.Random(seed)))))) == 0


@pytest.mark.parametrize(("caller", "count"), [("forward", 0), ("train", 12)])
def test_a_models_layers_are_not_steps(load, caller, count):
    frames = make.frames("linear", caller, "<module>")
    period = [make.event("alloc", 0, 512, frames=frames), *make.free(0, 512)]
    events = [make.event("segment_alloc", 0, 2 * make.MiB), *period * 12]
    trace = load(make.snapshot([make.segment(0, make.idle(2 * make.MiB))], events))
    assert len(find_steps(trace)) == count
