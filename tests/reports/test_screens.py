"""A few whole screens, which cover the wording. UPDATE_SCREENS=1 saves them anew."""

import json
import os
from pathlib import Path

import pytest

from tests.analysis.explain.test_cards import SUMMARY, TABLE
from tests.analysis.explain.test_messages import modern
from tests.analysis.test_verdict import T4, leaking, on
from tests.support.jobs import Job, line
from tests.support.programs import MiB
from tests.support.recordings import case

SAMPLE = "traces/training.pickle.gz"
CUPY = "tests/data/released/cupy.json"


def catching():
    job = Job(T4.capacity)
    for size in (32000, 16000, 8000, 8000):
        job.alloc(size, line(1))
    return job.snapshot(devices=on(T4, nvidia_smi=8200 * MiB, context=200 * MiB))


# By name: the command, its status, and any content that goes in as the first argument.
SCREENS = {
    "replay-what-if": (["replay", SAMPLE, "--capacity", "7.6GiB"], 1, None),
    "replay-caught": (["replay"], 1, catching()),
    "replay-leak": (["replay", "--gpu", "t4"], 1, leaking(10).snapshot()),
    "verify-differs": (["verify", SAMPLE, "--conf", "max_split_size_mb:64"], 1, None),
    "verify-cupy": (["verify", CUPY], 0, None),
    "tune-helps": (["tune", SAMPLE, "--capacity", "8GiB"], 0, None),
    "tune-too-big": (["tune", SAMPLE, "--gpu", "k10"], 1, None),
    "tune-already-best": (["tune", SAMPLE, "--conf", "expandable_segments:True"], 0, None),
    "tune-cupy": (["tune", CUPY, "--conf", "CUPY_GPU_MEMORY_LIMIT=20000000"], 0, None),
    "explain-message": (["explain"], 0, modern()),
    "explain-cards": (["explain"], 0, SUMMARY + TABLE),
    "explain-trace": (["explain"], 0, json.dumps(case("oom").snapshot)),
}


@pytest.mark.parametrize("name", SCREENS)
def test_screen(command_line, save, name):
    (command, *options), status, content = SCREENS[name]
    printed = command_line(command, *([save(content)] if content else []), *options, status=status)
    saved = Path(__file__).with_name("screens") / f"{name}.txt"
    if os.environ.get("UPDATE_SCREENS"):
        saved.write_text(printed)
    assert printed == saved.read_text()
    assert max(map(len, printed.splitlines())) <= 80
