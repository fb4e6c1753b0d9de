"""Checks against snapshots that are not part of the project.

Opt-in: ALLOCSIM_CORPUS names a folder. Its real/ holds snapshots from real GPUs. Its paired/ holds
recordings, and JSON files with the real allocator's answers under other settings.
Its profiler/, lifetimes/ and nvidia-smi/ hold files of those kinds, and oom_messages.jsonl holds
messages with their figures and model-labelled causes.
"""

import csv
import gzip
import json
import os
import re
from pathlib import Path

import pytest

import allocsim
from allocsim.reports.tune import report

CORPUS = Path(os.environ.get("ALLOCSIM_CORPUS", os.devnull))
SNAPSHOTS = sorted([*CORPUS.glob("real/*"), *CORPUS.glob("paired/*.pickle*")])
PAIRS = [
    pytest.param(path.with_name(name), pairing, id=name)
    for path in sorted(CORPUS.glob("paired/*.json"))
    for pairing in [json.loads(path.read_text())]
    for name in pairing["recordings"]
]


@pytest.mark.parametrize("path", SNAPSHOTS, ids=lambda path: path.name)
def test_every_allocation_is_matched(path):
    trace = allocsim.load(path)
    for device in allocsim.verify(trace).devices:
        assert (device.matched, device.first_difference) == (device.allocations, None)
    for device in allocsim.replay(trace).devices:
        assert device.peak.reserved == device.trace.recording.highest_reserved
        assert sum(device.ledger.to_dict().values()) == device.peak.committed


@pytest.mark.parametrize(("path", "pairing"), PAIRS)
def test_every_what_if_is_exact(path, pairing):
    trace = allocsim.load(path)
    for real in pairing["answers"]:
        (device,) = allocsim.replay(trace, conf=real["conf"], capacity=real["capacity"]).devices
        ours = device.peak.allocated, device.peak.reserved, device.retries, device.oom is not None
        assert ours == tuple(real[key] for key in ("allocated", "reserved", "retries", "oom")), real


@pytest.mark.parametrize(("path", "pairing"), PAIRS)
def test_the_wrong_settings_fail(path, pairing):
    trace = allocsim.load(path)
    for conf in (
        "",
        "expandable_segments:True",
        "max_split_size_mb:64",
        "roundup_power2_divisions:4",
    ):
        is_right = conf == pairing["recordings"][path.name]["conf"]
        assert allocsim.verify(trace, conf=conf).exact == is_right, conf


@pytest.mark.parametrize("path", sorted(CORPUS.glob("profiler/*")), ids=lambda path: path.name)
def test_profiler_traces_replay_to_their_totals(path):
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    on_gpu = [e["args"] for e in events if e.get("name") == "[memory]" and e["args"]["Device Type"]]
    trace = allocsim.load(path)
    as_recorded, what_if = allocsim.replay(trace).worst, allocsim.replay(trace, conf="").worst
    if "Total Allocated" not in on_gpu[0]:
        assert any("no totals" in line for line in as_recorded.assumptions)
        return
    allocated, reserved = (max(e[f"Total {x}"] for e in on_gpu) for x in ("Allocated", "Reserved"))
    assert (as_recorded.peak.allocated, as_recorded.peak.reserved) == (allocated, reserved)
    assert what_if.peak.allocated == pytest.approx(allocated, rel=0.02)


@pytest.mark.parametrize("path", sorted(CORPUS.glob("lifetimes/*")), ids=lambda path: path.name)
def test_lifetime_tables_keep_their_peak(path):
    rows = [list(map(int, row)) for row in list(csv.reader(path.read_text().splitlines()))[1:]]
    peak = max(sum(r[3] for r in rows if r[1] <= time < r[2]) for _, time, _, _ in rows)
    assert allocsim.replay(path).worst.timeline.requested.max() == peak


@pytest.mark.parametrize(("path", "pairing"), PAIRS)
def test_tunes_winner_needs_no_more_than_the_best_known_answer(path, pairing):
    lowest = min(real["reserved"] for real in pairing["answers"] if not real["oom"])
    assert allocsim.tune(path).worst.candidates[0].needs <= 1.02 * lowest


@pytest.mark.parametrize("path", list(CORPUS.glob("real/expandable-three-gpus-oom*")))
def test_no_setting_saves_a_job_that_is_too_big(path):
    assert next(report(allocsim.tune(path))).startswith("No setting would have saved GPU 1")


@pytest.mark.parametrize("path", list(CORPUS.glob("real/expandable-three-gpus-oom*")))
def test_explain_names_the_gpu_that_failed(path):
    verdict = allocsim.explain(path).findings[0].verdict
    assert verdict.startswith("GPU 1 failed a 4.9 GiB request with 78.3 GiB live. This is not frag")


@pytest.mark.parametrize("path", list(CORPUS.glob("oom_messages.jsonl")))
def test_public_error_messages(path):
    messages, agreed = list(map(json.loads, path.read_text("utf-8").splitlines())), 0
    for message in messages:
        found = allocsim.explain(message["text"]).to_dict()["findings"][0]
        assert {key: found[key] for key in message["expected"]} == pytest.approx(
            message["expected"], abs=2
        )
        agreed += found["cause"] in (message["cause"], *message["also_ok"])
    assert agreed >= 0.9 * len(messages)


@pytest.mark.parametrize("path", sorted(CORPUS.glob("nvidia-smi/*")), ids=lambda path: path.name)
def test_nvidia_smis_output_also_as_powershell_saves_it(path):
    text = path.read_text("utf-8")
    (card,) = allocsim.explain(path).cards
    assert allocsim.explain(text.replace("\n", "\r\n").encode("utf-16")).cards == [card]
    for size in (card.used, card.total, *(piece.used for piece in card.slices)):
        assert re.search(rf"\b{size >> 20} ?MiB", text)
    assert len(card.processes) == len(re.findall(r"<pid>|Process ID|\d +(?:C|G|C\+G) ", text))


def test_no_public_trace_is_taken_for_a_leak():
    paths = [path for kind in ("real", "profiler") for path in sorted((CORPUS / kind).iterdir())]
    verdicts = [allocsim.replay(path, gpu="b200").worst.verdict for path in paths]
    assert len(verdicts) > 25
    assert [each.leak for each in verdicts if each.leak] == []
