"""A crash never reads as "fits"."""

import json
import signal
import subprocess
import sys
from contextlib import nullcontext

import pytest

import allocsim
from allocsim._inject.virtual.users_code import is_users
from tests.support.torch_python import PYTHON, needs_torch


def test_installed_packages_are_told_by_their_metadata(tmp_path):
    (about := tmp_path / "libs/trainer-1.0.dist-info").mkdir(parents=True)
    (about / "RECORD").write_text('trainer/loop.py,sha256=x,9\n"odd,name.py",,\n')
    theirs = ["libs/trainer/loop.py", "libs/odd,name.py", json.__file__, pytest.__file__]
    mine = ["libs/train.py", "libs/trainer/mine.py", "my-packages/train.py"]
    assert [name for name in theirs + mine if is_users(str(tmp_path / name))] == mine


@needs_torch
@pytest.mark.parametrize("hook", ["", "sys.excepthook = lambda *_: None"])
def test_a_crash_that_hangs_until_it_is_interrupted(folder, hook):
    program = f"""
import sys, threading, time, torch
x = torch.zeros(8, device=0)
{hook}
def hang():
    threading.main_thread().join()
    print("crashed", file=sys.stderr, flush=True)
    time.sleep(100)
threading.Thread(target=hang).start()
raise ValueError
"""
    command = [sys.executable, "-m", "allocsim", "run", "--json", "--gpu=t4", "--", PYTHON, "-c"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, program], **pipes) as process:
        assert "crashed\n" in iter(process.stderr.readline, "")
        process.send_signal(signal.SIGTERM)
        assert json.loads(process.communicate()[0])["fits"] is None


@needs_torch
@pytest.mark.parametrize(("error", "fits"), [("KeyError", None), ("ConnectionRefusedError", True)])
def test_a_thread_that_crashes(run_script, error, fits):
    program = f"""
        import threading, torch
        x = torch.zeros(8, device=0)
        def work():
            raise {error}
        threading.Thread(target=work).start()
    """
    assert run_script(program)[0].fits is fits


@needs_torch
@pytest.mark.parametrize(
    ("end", "fits"),
    [("os.kill(os.getpid(), 9)", None), ("sys.exit(1)", None), ("os.kill(os.getpid(), 15)", True)],
)
def test_a_shell_that_hides_the_status(folder, end, fits):
    (folder / "job.py").write_text(f"import os, sys, torch; x = torch.zeros(8, device=0); {end}")
    assert allocsim.run(["sh", "-c", f"{PYTHON} job.py | cat"], gpu="t4").fits is fits


@pytest.mark.parametrize(("stage", "has_failed"), [("stage.py", True), ("-c 'import no'", False)])
def test_a_stage_that_crashes_before_it_uses_the_gpu(folder, monkeypatch, stage, has_failed):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    (folder / "stage.py").write_text("import no")
    command = ["sh", "-c", f"{sys.executable} {stage}; true"]
    with nullcontext() if has_failed else pytest.raises(allocsim.InputError, match="no Python"):
        assert allocsim.run(command, gpu="t4").has_failed


@needs_torch
def test_a_crash_after_a_signal_that_is_no_interruption(folder):
    program = """
import signal, sys, threading, time, torch
x = torch.zeros(8, device=0)
def hang():
    threading.main_thread().join()
    print("crashed", file=sys.stderr, flush=True)
    time.sleep(100)
threading.Thread(target=hang).start()
signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
print("ready", file=sys.stderr, flush=True)
time.sleep(100)
"""
    command = [sys.executable, "-m", "allocsim", "run", "--json", "--gpu=t4", "--", PYTHON, "-c"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, program], **pipes) as process:
        for line, number in (("ready\n", signal.SIGUSR1), ("crashed\n", signal.SIGTERM)):
            assert line in iter(process.stderr.readline, "")
            process.send_signal(number)
        assert json.loads(process.communicate()[0])["fits"] is None


@needs_torch
def test_the_profiler_can_follow_a_module_and_a_traceback_has_only_the_jobs_frames(folder, capfd):
    (folder / "program.py").write_text(
        "import torch\n"
        "net = torch.nn.Sequential(torch.nn.Linear(8, 8)).cuda()\n"
        "with torch.profiler.profile(with_stack=True):\n"
        "    net(torch.ones(8, device=0))\n"
        "net(torch.ones(9, device=0))\n"
    )
    assert allocsim.run([PYTHON, "program.py"], gpu="t4").status == 1
    printed = capfd.readouterr().err
    assert ("line 5" in printed, "linear.py" in printed, "_inject" in printed) == (1, 1, 0)
