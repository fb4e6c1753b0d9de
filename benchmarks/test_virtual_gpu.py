"""The virtual GPU's speed, and how near it comes to runs that others measured on real cards."""

import json
import os
import re
import statistics
import subprocess
from pathlib import Path

import pytest

import allocsim
from allocsim.launch.virtual import virtual_card

SCRIPTS = Path(__file__).with_name("scripts")

# Peak allocated and reserved, on torch 2.11, from highwaterlabs/torch-preflight.
T4 = {
    "gpt2 4 128": (2_705_153_536, 3_042_967_552),
    "gpt2 8 256": (5_736_883_712, 6_092_226_560),
    "resnet50 16": (1_119_203_840, 1_195_376_640),
}
# NVML's rise and xMem's prediction, probably on torch 2.6, from Stone-ResearchLife/xMem.
RTX_3060 = {
    "convnext_tiny 200 AdamW": (3_468_689_408, 3_680_501_760),
    "convnext_tiny 600 SGD": (9_437_184_000, 9_567_207_424),
    "mnasnet1_0 200 Adam": (2_246_049_792, 1_929_379_840),
    "mobilenet_v3_large 500 AdamW": (4_580_179_968, 4_500_488_192),
}


@pytest.fixture
def run_script(torch_python, capfd):
    def run(script, *arguments, gpu="a100-80gb"):
        done = allocsim.run([torch_python, str(SCRIPTS / script), *arguments], gpu=gpu, steps=0)
        printed = capfd.readouterr()
        assert done.fits, printed.err
        return done, printed.out

    return run


@pytest.mark.parametrize("job", T4)
def test_t4(run_script, report, job):
    ours = json.loads(run_script("measured.py", "t4", *job.split(), gpu="t4")[1])
    for name, found, real in zip(("allocated", "reserved"), ours, T4[job], strict=True):
        report(f"T4, {job}, % off in {name}", 100 * (found / real - 1), "within 1", f"{found:,} B")


def test_rtx_3060(run_script, report):
    errors = {"reserved": [], "with the context": [], "xMem": []}
    for job, (real, xmem) in RTX_3060.items():
        device = run_script("measured.py", "rtx-3060", *job.split(), gpu="rtx-3060")[0].result.worst
        for name, found in zip(
            errors, (device.peak.reserved, device.nvidia_smi.expected, xmem), strict=True
        ):
            errors[name].append(100 * (found / real - 1))
    for name, each in errors.items():
        listed = ", ".join(f"{error:+.1f}" for error in each)
        report(
            f"RTX 3060, median % off, {name}", statistics.median(map(abs, each)), "xMem's", listed
        )


def test_three_steps_of_an_8b_model(run_script, report):
    seconds, memory = map(float, run_script("steps.py", "8b", "virtual")[1].split())
    report("An 8B model built and stepped three times, seconds", seconds, "under 15", "LoRA")
    report("The host's memory for it, GB", memory / 1e9, "under 2", "before the trace is saved")


def test_a_small_model_against_memtracker(run_script, report, torch_python):
    ours = float(run_script("steps.py", "small", "virtual")[1].split()[0])
    # Fake CUDA tensors still need a card for their backward pass. This one tracks nothing.
    with virtual_card(allocsim.find_gpu("a100-80gb")) as card:
        command = [torch_python, SCRIPTS / "steps.py", "small", "tracker"]
        peer = float(subprocess.check_output(command, env=os.environ | card).split()[0])
    report(
        "Steps, as fast as MemTracker's", peer / ours, "10 or more", f"{ours:.2f} s, {peer:.2f} s"
    )


@pytest.mark.parametrize("job", T4)
def test_estimate_and_its_peers(report, torch_python, tmp_path, job):
    model, batch, *tokens = job.split()
    if tokens:
        (model := tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    options = {"batch": int(batch), "seq": int(tokens[0]) if tokens else None, "fused": False}
    ours = allocsim.estimate(model, gpu="t4", mixed="bf16", python=torch_python, **options)
    with virtual_card(allocsim.find_gpu("t4")) as card:
        command = [torch_python, SCRIPTS / "peers.py", *job.split()]
        answers = json.loads(subprocess.check_output(command, env=os.environ | card))
    answers["the formula"] = allocsim.rough_estimate(ours.whole.parameters, batch=int(batch)).total
    answers["estimate"] = ours.device.peak.allocated
    allocated, reserved = T4[job]
    for name, found in answers.items():
        report(
            f"{job}, % off allocated, {name}", 100 * (found / allocated - 1), "none", f"{found:,} B"
        )
    found = ours.device.peak.reserved
    report(f"{job}, % off reserved, estimate", 100 * (found / reserved - 1), "none", f"{found:,} B")


def test_skipping_ahead_against_the_whole_job(torch_python, report, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = SCRIPTS / "whole_jobs.py"
    for name in re.findall(r"@job\ndef (\w+)", script.read_text()):
        command = [torch_python, str(script), name]
        runs = [allocsim.run(command, gpu="a100-80gb", steps=steps) for steps in (None, 0)]
        detail = " of ".join(str(run.virtual_run.steps) for run in runs) + " steps"
        for figure, target in (("allocated", "within 1"), ("reserved", "within 5")):
            default, whole = (getattr(run.result.worst.peak, figure) for run in runs)
            report(f"{name}, % off in {figure}", 100 * (default / whole - 1), target, detail)
