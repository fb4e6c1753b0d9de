import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

from allocsim import cli, known_gpus
from tests.support import snapshots as make
from tests.support.checker import LINES
from tests.support.commands import assert_one_screen

COMMANDS = [module.__name__.rpartition(".")[2] for module in cli._COMMANDS]
SAMPLE = "traces/training.pickle.gz"


@pytest.fixture
def allocsim(command_line):
    return command_line


def test_the_json_has_the_fixed_names(allocsim):
    (device,) = json.loads(allocsim("replay", SAMPLE, "--gpu", "l4", "--json"))["devices"]
    assert list(device["peak"]) == ["allocated", "reserved", "committed"]
    assert list(device["nvidia_smi"]) == ["low", "expected", "high"]
    assert tuple(device["ledger"]) == LINES
    assert sum(device["ledger"].values()) == device["peak"]["committed"]
    assert (device["device"], device["retries"], device["oom"], device["assumptions"]) == (
        0,
        0,
        None,
        [],
    )
    assert device["memory_stats"]["reserved_bytes.all.peak"] == device["peak"]["reserved"]


@pytest.mark.parametrize(
    ("options", "status", "notes"),
    [
        ([], 0, {"verdict.peak", "advice.name_the_card"}),
        (["--gpu", "rtx-4080"], 0, {"verdict.fits", "advice.shrink_idle"}),
        (["--capacity", "7.6GiB"], 1, {"verdict.oom", "advice.try_setting"}),
        (["--gpu", "k10"], 1, {"verdict.oom", "advice.no_setting_helps"}),
    ],
)
def test_verdicts(allocsim, options, status, notes):
    answer = json.loads(allocsim("replay", SAMPLE, *options, "--json", status=status))
    assert notes <= {note["code"] for note in answer["notes"]}
    assert_one_screen(allocsim("replay", SAMPLE, *options, status=status))


def test_what_is_already_on_is_never_advised(allocsim):
    options = ("--conf", "expandable_segments:True", "--capacity", "7.55GiB")
    assert "--conf" not in allocsim("replay", SAMPLE, *options, status=1)


def test_events(allocsim):
    command = ("replay", "traces/k10.csv", "--gpu", "k10", "--allocator", "none", "--events")
    assert allocsim(*command).count("  same\n") == 10
    events = json.loads(allocsim(*command, "--json"))["devices"][0]["events"]
    assert [event["delta"] for event in events][:4] == [1703936, 1048576, 1048576, 0]


def test_verify(allocsim):

    wrong = ("verify", SAMPLE, "--conf", "max_split_size_mb:64")
    (device,) = json.loads(allocsim(*wrong, "--json", status=1))["devices"]
    assert device["matched"] < device["allocations"] == 3595


def test_gpus(allocsim):
    assert max(map(len, allocsim("gpus").splitlines())) <= 80
    assert "cuda_total: 81,079 MiB (measured)" in allocsim("gpus", "h100")
    assert len(json.loads(allocsim("gpus", "--json"))["gpus"]) == len(known_gpus())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["replay", "absent"], "absent: can't be read"),
        (["replay", "pyproject.toml", "--json"], "neither a PyTorch memory snapshot"),
        (["replay", SAMPLE, "--conf", "max_split_size_mb:1"], "bad setting max_split_size_mb"),
        (["verify", SAMPLE, "--conf", "backend:cudaMallocAsync"], "which records none"),
        (["replay", SAMPLE, "--capacity", "lots"], "capacity: 'lots' is not a size"),
        (["replay", SAMPLE, "--capacity", "0"], "capacity: it must be above 0"),
        (["replay", SAMPLE, "--gpu", "a100"], "ambiguous"),
        (["replay", SAMPLE, "--torch", "1.9"], "allocsim: there are rules for torch 1.13 to 2.16"),
        (["replay", SAMPLE, "--allocator", "mine"], "there are torch, cupy, async,"),
        (["replay", SAMPLE, "--allocator", "none", "--torch", "2.14"], "mean nothing"),
        (["replay", SAMPLE, "--device", "x"], "--device: invalid int value"),
        (["replay"], "required: TRACE; see 'allocsim replay --help'"),
        (["verify", "traces/k10.csv"], "no recorded segments"),
    ],
)
def test_bad_input_gets_one_message(allocsim, arguments, cause):
    (message,) = allocsim(*arguments, status=2).splitlines()
    assert cause in message


def test_a_files_text_cannot_drive_the_terminal(allocsim, save):
    trap = "\x1b[2J\u202e"
    data = make.one_tensor()
    data["device_traces"][0][1]["frames"] = make.frames(trap)
    outputs = [
        allocsim("replay", save(f"op,id,size\nalloc,a{trap},1".encode("utf-8-sig")), "--events"),
        allocsim("verify", save(data), "--conf", "expandable_segments:True", status=1),
        allocsim("replay", save(make.snapshot([], [{"action": trap}])), status=2),
    ]
    for text in outputs:
        assert "\\x1b[2J\\u202e" in text


def test_a_terminal_that_knows_only_ascii(allocsim, save):
    path = save("op,id,size\nalloc,größe,1".encode("utf-8-sig"))
    text = allocsim("replay", path, "--events", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert "gr\\xf6\\xdfe" in text


def test_a_trace_from_a_pipe(allocsim, pytestconfig):
    content = (pytestconfig.rootpath / SAMPLE).read_bytes()
    assert allocsim("replay", "/dev/stdin", input=content) == allocsim("replay", SAMPLE)


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_help_has_an_example(allocsim, command):
    assert "Example" in allocsim(*command, "--help")


def test_an_empty_snapshot_says_nothing_of_a_job(allocsim, save):
    path = save(make.snapshot([]))
    for command in ("replay", "explain"):
        assert "says nothing of the job" in " ".join(allocsim(command, path, "--gpu", "t4").split())


def test_a_what_if_on_segments_alone_is_not_told_as_history(allocsim, save):
    path = save(make.snapshot([make.segment(0, make.used(30 << 20), make.idle(30 << 20))]))
    for options, status, code in (
        ([], 0, "verdict.moment"),
        (["--capacity", "40MiB"], 0, "verdict.moment_replayed"),
        (["--capacity", "20MiB"], 1, "verdict.start_too_big"),
    ):
        answer = json.loads(allocsim("replay", path, *options, "--json", status=status))
        assert answer["notes"][0]["code"] == code


@pytest.mark.skipif(sys.platform != "linux", reason="writes to /dev/full")
@pytest.mark.parametrize(("ending", "status"), [("| true", 141), ("> /dev/full", 2), (">&-", 0)])
def test_failed_output_never_looks_like_a_verdict(pytestconfig, ending, status):
    command = f'set -o pipefail; "$0" -m allocsim replay {SAMPLE} --events {ending}'
    done = subprocess.run(
        ["bash", "-c", command, sys.executable], cwd=pytestconfig.rootpath, capture_output=True
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (status, status == 2)


def test_a_page_never_replaces_a_trace_and_is_no_rank(command_line, tmp_path):
    for rank in "01":
        (tmp_path / f"rank{rank}.csv").write_text("op,id,size\nalloc,a,1\n")
    assert "no page" in command_line("tune", "--html", *sorted(tmp_path.iterdir()), status=2)
    for _ in range(2):
        command_line("tune", tmp_path, "--html", tmp_path / "report.html")


@pytest.mark.parametrize(
    "words", [["explain", "--allocated", "8000"], ["replay", "x", "--capacity", "24"]]
)
def test_a_size_that_lost_its_unit(command_line, words):
    assert "write its unit" in command_line(*words, status=2)


def test_the_version(allocsim):
    assert allocsim("--version") == f"allocsim {version('allocsim')}\n"


def test_a_trace_from_standard_input(allocsim, pytestconfig):
    content = (pytestconfig.rootpath / SAMPLE).read_bytes()
    assert allocsim("replay", "-", input=content) == allocsim("replay", SAMPLE)


@pytest.mark.skipif(not shutil.which("bash"), reason="it takes bash")
def test_ranks_from_pipes(pytestconfig):
    line = f'"$0" -m allocsim tune --json <(cat {SAMPLE}) <(zcat {SAMPLE})'
    printed = subprocess.check_output(
        ["bash", "-c", line, sys.executable], cwd=pytestconfig.rootpath
    )
    first, second = json.loads(printed)["devices"]
    assert first["candidates"] == second["candidates"]
