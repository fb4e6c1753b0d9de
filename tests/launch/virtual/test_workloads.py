"""Ordinary programs run unmodified, with peaks that make sense."""

import pytest

import allocsim
from tests.support.notes import codes, figures
from tests.support.programs import MiB
from tests.support.torch_python import needs_torch

pytestmark = needs_torch

MLP = 8 * (2048 + 1) * 2048 * 4
# With AdamW: weights, gradients, two moments, and the step's one temporary of each.
TRAINED = 5


def mebibytes(count):
    """A peak as torch 2.14.1 and transformers 5.27 give it. A release may move it a little."""
    return pytest.approx(count * MiB, rel=0.05)


@pytest.fixture
def peak_of(run_script):
    def run(name, steps=3, **options):
        done, printed = run_script("workloads.py", name, steps=steps, **options)
        assert (done.status, done.fits, done.virtual_run.steps) == (0, True, steps)
        assert done.steps_left is None
        assert allocsim.verify(done.result.trace).exact
        return done.result.worst.peak.allocated, done, printed

    return run


def test_mixed_precision(peak_of):
    peak, done, printed = peak_of("amp", gpu="t4")
    assert TRAINED * MLP < peak < TRAINED * MLP + 64 * MiB
    assert printed == ["loss 1.0"] * 2
    assert codes(done.result.worst.notes) == ["virtual.stopped"]


def test_the_trainer_with_padding_workers_and_saving(peak_of, folder):
    (checkpoint := folder / "out/checkpoint-0").mkdir(parents=True)
    (checkpoint / "model.safetensors").write_text("real")
    peak, done, _ = peak_of("trainer")
    assert peak == mebibytes(85)
    assert [path.read_text() for path in folder.glob("out/*/*")] == ["real"]
    assert {(kind, path.rpartition("/")[2]) for kind, path in done.diverted} >= {
        ("removed", "checkpoint-0"),
        ("created", "checkpoint-2"),
    }


def test_lora_with_checkpointing(peak_of):
    peak, done, _ = peak_of("lora", gpu="h100")
    assert peak == mebibytes(98)
    assert not any(done.virtual_run.invented.values())


def test_greedy_sampled_and_beam_search_reach_full_length(peak_of):
    peak, done, printed = peak_of("generate", steps=0)
    assert printed == ["2 44"] * 3
    assert peak == mebibytes(13.4)
    assert "virtual.chosen" in codes(done.result.worst.notes)


def test_every_expert_trains(peak_of):
    peak, _, printed = peak_of("experts")
    assert printed == ["8 True"] * 2
    assert peak == mebibytes(157)


@pytest.mark.parametrize(("name", "size"), [("resnet", 872), ("lstm", 852)])
def test_cudnn(peak_of, name, size):
    peak, done, _ = peak_of(name)
    assert peak == mebibytes(size)
    if name == "resnet":  # Its workspaces are too small to matter.
        assert "virtual.workspaces" not in codes(done.result.worst.notes)
        return
    bounds = figures(done.result.worst.notes, "virtual.workspaces")
    assert bounds["low"] <= done.result.worst.peak.reserved <= bounds["high"]


def test_ddp_under_torchrun(peak_of):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "4"]
    peak, done, printed = peak_of("ddp", gpus=4, rank=3, launcher=torchrun)
    assert (TRAINED + 1) * MLP < peak < (TRAINED + 1) * MLP + 64 * MiB
    assert printed == ["20 4 {'rank'}"]
    parts = done.result.to_dict()["devices"][0]["context"]
    assert (parts["nccl"], parts["streams"]) == ((587 + 102) * MiB, 70 * MiB)


@pytest.mark.parametrize("name", ["fsdp1", "fsdp2"])
def test_fsdp(peak_of, name):
    peak, _, _ = peak_of(name, gpus=8, rank=7)
    assert peak == mebibytes(189)


def test_torch_compile_leaves_no_timings_behind(peak_of, monkeypatch, tmp_path):
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "cache"))
    peak, done, _ = peak_of("compiled")
    assert codes(done.result.worst.notes) == ["virtual.stopped"]
    assert TRAINED * MLP < peak < TRAINED * MLP + 64 * MiB
    assert not (tmp_path / "cache").exists()


def test_cuda_graphs(peak_of):
    peak, done, _ = peak_of("graphs")
    assert TRAINED * MLP < peak < (TRAINED + 1) * MLP + 64 * MiB
    assert len(done.result.worst.trace.pools) == 2
