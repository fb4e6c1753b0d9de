"""The real probe, through cuda-python, against the virtual GPU. This tests the method only."""

import json
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec

import pytest

import allocsim
from allocsim import _core
from allocsim.calibration.probe import sequences
from allocsim.models.gpus import Machine
from allocsim.trace import DeviceTrace, as_bytes
from tests.support.cards import bare_context, calls_on, card_with, hidden_card
from tests.support.commands import assert_one_screen, flowing
from tests.support.programs import MiB

NEIGHBOUR = """
import ctypes, random, time
cuda, rng, held = ctypes.CDLL("libcuda.so.1"), random.Random(0), []
print(flush=True)
while True:
    if held and rng.random() < len(held) / 8:
        cuda.cuMemFree_v2(held.pop(rng.randrange(len(held))))
    else:
        held.append(ctypes.c_size_t())
        cuda.cuMemAlloc_v2(ctypes.byref(held[-1]), ctypes.c_size_t(rng.randint(1, 40) << 20))
    time.sleep(0.0002)
"""
HOLDER = """
import ctypes, time
cuda = ctypes.CDLL("libcuda.so.1")
cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_size_t()), ctypes.c_size_t({size}))
print("ready", flush=True)
time.sleep({seconds})
"""


def costs_of(gpu):
    return {name: figure.value for name, figure in gpu.figures["context"].items()}


@contextmanager
def beside(program):
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        try:
            yield
        finally:
            process.kill()


def test_from_probe_to_prediction_through_the_driver_api(plug_in, command_line, tmp_path):
    plug_in(hidden := hidden_card(3))
    readings, profile = tmp_path / "readings.json", tmp_path / "card.toml"
    text = command_line("probe", "-o", readings)
    assert "through the driver API on a virtual T4, which is not hardware" in flowing(text)
    assert_one_screen(text.replace(str(tmp_path), ""))
    assert json.loads(readings.read_text())["format"] == 1

    text = command_line("fit", readings, "-o", profile)
    assert "say nothing of any card" in flowing(text)
    assert "It also predicts all" in flowing(text)
    fitted = allocsim.find_gpu(profile)
    assert calls_on(fitted, seed=1) == calls_on(hidden, seed=1)
    assert (fitted.total, costs_of(fitted)) == (hidden.total, costs_of(hidden))
    assert (
        fitted.figures["driver"]["pool_step"].value == hidden.figures["driver"]["pool_step"].value
    )
    assert "measured" not in {
        f.provenance for part in fitted.figures.values() for f in part.values()
    }


def test_through_cudamalloc_and_cupy(plug_in):
    plug_in(hidden := hidden_card(4), rerouted=True)
    stages = []
    readings = allocsim.probe(api="runtime", progress=lambda *stage: stages.append(stage))
    assert stages[-1] == ("the context's parts", 16, 17)
    for experiment in readings.experiments:
        assert (experiment.problem, experiment.was_disturbed) == (None, False), experiment.name
    assert readings.device.map_granularity == hidden.figures["driver"]["page"].value
    assert readings.experiments[-1].deltas[:3] == [
        readings.device.map_granularity * n for n in (1, 2, 3)
    ]

    result = allocsim.fit(readings)
    assert calls_on(result.profile, seed=2) == calls_on(hidden, seed=2)
    assert {name: accuracy.is_exact for name, accuracy in result.pools.items()} == {
        "async": True,
        "cupy": True,
    }
    assert costs_of(result.profile) == costs_of(hidden)
    assert (result.profile.capacity, result.undetermined.get("addresses")) == (
        hidden.capacity,
        None,
    )


def test_beside_a_noisy_neighbour(plug_in):
    plug_in(hidden := hidden_card(5))
    with beside(NEIGHBOUR):
        readings = allocsim.probe(api="driver")
    assert any(experiment.was_disturbed for experiment in readings.experiments)
    result = allocsim.fit(readings)
    assert calls_on(result.profile, seed=3) == calls_on(hidden, seed=3)
    assert costs_of(result.profile) == costs_of(hidden)


@pytest.mark.parametrize("seed", range(20))
def test_every_sequence_keeps_within_its_bounds(seed):
    gpu = hidden_card(seed)
    for design in sequences.experiments(8 * MiB):
        trace = allocsim.Trace((DeviceTrace(0, design.requests),))
        allocator = design.allocator.replace("virtual_memory", "none")
        device = allocsim.replay(trace, gpu=gpu, allocator=allocator).worst
        assert device.trace.peak_requested <= sequences.MOST_REQUESTED
        assert device.peak.committed <= sequences.MOST_COMMITTED, design.name


def test_cupys_sequence_has_no_ties():
    (design,) = (each for each in sequences.experiments(None) if each.allocator == "cupy")
    pool = _core.CupyPool(Machine().new_driver(), _core.UNLIMITED)
    assert _core.run_requests(pool, as_bytes(design.requests)).address_ties == 0


def test_a_card_that_is_nearly_full_is_left_alone(plug_in, command_line, tmp_path):
    plug_in()
    with beside(HOLDER.format(size=14 << 30, seconds=60)):
        assert "free, and the probe wants" in command_line("probe", "-o", tmp_path / "r", status=2)
    assert not list(tmp_path.iterdir())


def test_the_footprint_of_a_command_and_its_children(plug_in, command_line):
    plug_in(gpu := card_with())
    command = ("sh", "-c", '"$0" -c "$1" >/dev/null; true', sys.executable)
    with beside(HOLDER.format(size=1 << 30, seconds=60)):
        program = HOLDER.format(size=10 * MiB, seconds=1)
        answer = json.loads(command_line("probe", "--footprint", "--json", "--", *command, program))
    (found,) = answer["footprints"]
    assert (found["gpu"], found["method"]) == (bare_context(gpu) + 10 * MiB, "process")
    assert found["host"] > MiB


def test_a_command_that_never_uses_the_gpu_is_called_that(plug_in, command_line):
    plug_in()
    assert "true: it was not seen on this GPU" in command_line("probe", "--footprint", "--", "true")


@pytest.mark.skipif(not find_spec("cupy"), reason="CuPy has no build for this Python")
def test_the_footprint_of_each_installed_framework(plug_in, monkeypatch, tmp_path, command_line):
    """The framework here is a mock that allocates once, and CuPy can't reach the virtual GPU."""
    plug_in(gpu := card_with())
    (tmp_path / "torch.py").write_text(
        "__version__ = '0.1'\n"
        "class Matrix:\n"
        "    __matmul__ = cpu = lambda self, *_: self\n"
        "def ones(shape, device):\n"
        f"    exec({HOLDER.format(size=4 * MiB, seconds=0)!r})\n"
        "    return Matrix()\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    torch, cupy, *_ = json.loads(command_line("probe", "--footprint", "--json"))["footprints"]
    assert (torch["version"], torch["gpu"]) == ("0.1", bare_context(gpu) + 4 * MiB)
    assert (cupy["gpu"], "cudaError" in cupy["problem"], cupy["host"] > MiB) == (None, True, True)
