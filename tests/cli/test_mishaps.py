"""An interrupt, a full disk or a slip of the hand leaves no partial file and no stray process."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from tests.support.torch_python import PYTHON, needs_torch

if sys.platform != "linux":
    pytest.skip("it needs process groups, and limits on files", allow_module_level=True)

import resource

import psutil

SAMPLE = "traces/training.pickle.gz"
WRITERS = [
    ["replay", SAMPLE, "--html"],
    ["replay", SAMPLE, "--conf", "max_split_size_mb:64", "--snapshot"],
    ["tune", SAMPLE, "--html"],
    ["explain", SAMPLE, "--html"],
    ["fit", "traces/k10.csv", "-o"],
]
each_writer = pytest.mark.parametrize("words", WRITERS, ids=lambda words: words[0] + words[-1])
SLEEPER = "import subprocess; subprocess.run(['sleep', '600'])"


def full_at(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@needs_torch
@pytest.mark.parametrize(("size", "message"), [(0, "temporary"), (4096, "ran out of space")])
def test_a_full_temporary_folder_is_no_verdict(command_line, size, message):
    script = "import torch; kept = [torch.empty(9, device='cuda') for _ in range(999)]"
    words = ["run", "--gpu", "t4", "--", PYTHON, "-c", script]
    assert message in command_line(*words, status=2, preexec_fn=full_at(size))


@each_writer
def test_a_full_disk_leaves_the_old_file(command_line, save, words):
    old = save("", "output.html")
    command_line(*words, old)
    content = old.read_bytes()
    assert "can't be written" in command_line(*words, old, status=2, preexec_fn=full_at(100))
    assert [path.read_bytes() for path in old.parent.iterdir()] == [content]


@each_writer
def test_no_output_replaces_the_input(command_line, tmp_path, pytestconfig, words):
    command, sample, *rest = words
    given = shutil.copy(pytestconfig.rootpath / sample, tmp_path / "input.html")
    (link := tmp_path / "link.html").symlink_to(given)
    assert "overwrite the input" in command_line(command, given, *rest, link, status=2)


@each_writer
def test_an_output_replaces_only_its_own_kind(command_line, save, words):
    script = save("import torch", "train.py")
    assert "overwrite a file that is no" in command_line(*words, script, status=2)
    for _ in range(2):
        command_line(*words, script.with_name("output.html"))


def started_with(folder):
    """The live processes that have this folder for their temporary files, or one within it."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TMPDIR", "").startswith(str(folder)):
                found.append(process)
    return found


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.killpg, signal.SIGHUP), (os.kill, signal.SIGTERM)],
    ids=["ctrl-c", "hang-up", "kill"],
)
@pytest.mark.parametrize(
    ("words", "processes"),
    [
        (["probe"], 2),
        (["probe", "--footprint", "--", sys.executable, "-c", SLEEPER], 3),
        (["run", "--gpu", "t4", "--", sys.executable, "-c", SLEEPER], 5),
        (["record", "--", "sleep", "600"], 3),
        pytest.param(
            ["estimate", "resnet18", "--gpu", "t4", "--python", PYTHON], 3, marks=needs_torch
        ),
    ],
    ids=["probe", "footprint", "run", "record", "estimate"],
)
def test_an_interrupt_leaves_nothing(plug_in, tmp_path, words, processes, send, number):
    if words[0] in ("probe", "record"):
        plug_in()
    with subprocess.Popen(
        [sys.executable, "-m", "allocsim", words[0], "-o", tmp_path / "output", *words[1:]],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        start_new_session=True,
        stdout=subprocess.DEVNULL,
    ) as command:
        try:
            wait_for(lambda: len(started_with(tmp_path)) >= processes, 60)
            time.sleep(0.5)
            send(command.pid, number)
            assert command.wait(60) == 128 + number
            wait_for(lambda: not started_with(tmp_path), 5)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(command.pid, signal.SIGKILL)
    assert list(tmp_path.iterdir()) == []
