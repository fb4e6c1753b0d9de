"""What people wait for on the virtual GPU, each against a peer in the same run."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest

import allocsim
from allocsim.launch.virtual import virtual_card
from benchmarks.libraries.models import LLAMA_8B
from benchmarks.processes import ALLOCSIM

IMPORTS = "import torch, transformers; transformers.GPT2LMHeadModel"
ESTIMATES = {
    "the largest batch of GPT-2": ({"model_type": "gpt2"}, "--gpu t4 --max batch", 3),
    "Llama-3-8B": (
        LLAMA_8B,
        "--gpu a100-80gb --gpus 8 --shard zero2 --lora 16 --seq 8192 --checkpointing",
        2,
    ),
}
SHORT_SCRIPT = """
import sys, torch
net = torch.nn.Linear(8, 8, device=sys.argv[1])
optimizer = torch.optim.AdamW(net.parameters())
for _ in range(5):
    net(torch.ones(8, device=sys.argv[1])).sum().backward()
    optimizer.step()
"""
FILES = """
import os, sys, time, torch
torch.ones(1, device="cuda" if torch.cuda.is_available() else "cpu")
paths = [entry.path for entry in os.scandir(sys.argv[1])]
start = time.perf_counter()
list(map(os.stat, paths))
list(map(os.close, map(os.open, paths, [os.O_RDONLY] * len(paths))))
print(time.perf_counter() - start)
"""


def seconds(*command):
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


@pytest.mark.parametrize("name", ESTIMATES)
def test_estimate(report, torch_python, tmp_path, name):
    config, options, target = ESTIMATES[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = [ALLOCSIM, "estimate", tmp_path, "--python", torch_python]
    rounds = [
        (seconds(*command, *options.split()), seconds(torch_python, "-c", IMPORTS))
        for _ in range(2)
    ]
    ours, peer = map(min, zip(*rounds, strict=True))
    report(
        f"{name}, over the imports", ours / peer, f"at most {target}", f"{ours:.1f} s, {peer:.1f} s"
    )


def test_a_short_script(report, torch_python):
    script = [torch_python, "-c", SHORT_SCRIPT]
    command = [ALLOCSIM, "run", "--gpu", "t4", "--", *script]
    rounds = [(seconds(*command, "cuda"), seconds(*script, "cpu")) for _ in range(5)]
    ours, peer = map(min, zip(*rounds, strict=True))
    report("a short script, over its own time", ours / peer, "1", f"{ours:.1f} s, {peer:.1f} s")


def test_files_under_run(report, torch_python, tmp_path, capfd):
    for number in range(200_000):
        (tmp_path / str(number)).touch()
    command = [torch_python, "-c", FILES, str(tmp_path)]
    peer = float(subprocess.check_output(command))
    allocsim.run(command, gpu="t4", steps=0)
    ours = float(capfd.readouterr().out)
    report(
        "stat and open under run, times slower",
        ours / peer,
        "at most 4",
        f"{ours:.1f} s, {peer:.1f} s",
    )


@pytest.mark.parametrize("model", ["transformer", "llama"])
def test_a_training_step(report, torch_python, capfd, model):
    """The peer is PyTorch over the stand-in driver, with nothing recorded or followed."""
    command = [torch_python, str(Path(__file__).with_name("scripts") / "step_time.py"), model]

    def under_run(count, **options):
        allocsim.run([*command, count], gpu="h100", **options)
        return float(capfd.readouterr().out)

    def bare():
        with virtual_card(allocsim.find_gpu("h100")) as card:
            return float(subprocess.check_output([*command, "50"], env=os.environ | card))

    rounds = [(bare(), under_run("50", steps=0), under_run("500")) for _ in range(3)]
    peer, real, skipped = map(min, zip(*rounds, strict=True))
    for kind, time_taken, target in (("real", real, "at most 1.5"), ("skipped", skipped, "0.5 ms")):
        detail = f"{time_taken * 1e3:.2f} ms, {peer * 1e3:.2f} ms"
        report(
            f"A {kind} step of the {model}, over the bare step", time_taken / peer, target, detail
        )
