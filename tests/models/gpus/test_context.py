"""The context's parts, against an H100's jobs and against public readings of other cards."""

import csv
import json
import statistics
from itertools import pairwise

import pytest

import allocsim
from allocsim.models.gpus.context import PARTS
from tests.support.commands import assert_one_screen
from tests.support.programs import MiB
from tests.support.recordings import DATA

HARDWARE = DATA / "hardware"
GPT2 = HARDWARE / "jobs/gpt2.pickle.gz"
# The MiB outside PyTorch's allocator in public OOM messages of ordinary jobs, each to about 10 MiB.
PUBLIC = {
    "t4": [99, 128, 137, 141],
    "v100-32gb": [389, 399],
    "a10": [224],
    "l4": [236],
    "l40": [507],
    "l40s": [419],
    "a100-40gb": [501],
    "a100-80gb": [409, 522],
    "h100-pcie": [601],
    "h100-nvl": [676],
    "rtx-3090": [307],
    "rtx-4090": [450, 471, 473, 495, 504],
    "rtx-5090": [595],
    "rtx-a4000": [210],
}


@pytest.mark.parametrize("card", PUBLIC)
def test_a_usual_jobs_range_holds_every_public_reading(card):
    context = allocsim.find_gpu(card).context
    assert context.low <= min(PUBLIC[card]) * MiB
    assert max(PUBLIC[card]) * MiB <= context.high


def test_a_snapshot_shows_enough_of_its_context():
    with (HARDWARE / "jobs.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if "+" not in row["job"]]
    errors = {}
    for row in rows:
        result = allocsim.replay(HARDWARE / f"jobs/{row['job']}.pickle.gz", gpu="h100")
        context, real = result.gpu.context, int(row["context"])
        assert context.low <= real <= context.high, row["job"]
        errors[row["job"]] = abs(context.expected - real) / MiB
    assert (len(errors), statistics.median(errors.values()) < 3) == (44, True)
    assert max(errors[job] for job in ("threaded_server", "prefetching", "compiled_graphs")) < 5


def test_the_json_has_every_part_and_they_add_up(command_line):
    (device,) = json.loads(command_line("replay", GPT2, "--gpu", "h100", "--json"))["devices"]
    assert list(device["context"]) == list(PARTS)
    outside = device["nvidia_smi"]["expected"] - device["peak"]["committed"]
    assert sum(device["context"].values()) == outside
    assert_one_screen(command_line("replay", GPT2, "--gpu", "h100"))


def test_a_recordings_own_reading_stands_on_its_card_and_not_on_another():
    trace = allocsim.load(HARDWARE / "h200-recording.pickle.gz")
    for options in ({}, {"gpu": "h200"}, {"conf": "expandable_segments:True"}):
        assert allocsim.replay(trace, **options).gpu.context == allocsim.Range(*[758 * MiB] * 3)
    on_t4 = allocsim.replay(trace, gpu="t4").gpu.context
    assert on_t4.low < on_t4.expected < 200 * MiB
    with_streams = allocsim.replay(trace, conf="backend:cudaMallocAsync").gpu.context
    assert with_streams.expected == pytest.approx(828 * MiB, abs=2 * MiB)


def test_a_profile_with_the_old_three_figures_holds_a_real_jobs_context(save):
    text = """format = 1
    name = "From my probe"
    card = { cuda_total = "81079 MiB", compute_capability = "9.0" }
    context = { low = "518 MiB", expected = "592 MiB", high = "668 MiB" }"""
    context = allocsim.find_gpu(save(text)).context
    assert context.expected == pytest.approx(758 * MiB, abs=5 * MiB)
    larger = allocsim.find_gpu(save(text.replace("592", "2000").replace("668", "3000"))).context
    assert (larger.expected, larger.high) == (2000 * MiB, 3000 * MiB)


def test_a_context_grows_with_a_cards_threads():
    cards = [allocsim.find_gpu(name) for name in ("t4", "l4", "rtx-3090", "rtx-4090", "b200")]
    assert all(a.context.expected < b.context.expected for a, b in pairwise(cards))


def test_explain_names_the_parts_of_a_gap():
    (finding,) = allocsim.explain(reserved="7706MiB", nvidia_smi="8464MiB", gpu="h100").findings
    lines = {line.name: line for line in finding.accounts[0].lines}
    parts = {p.name: p.size // MiB for line in lines.values() for p in line.parts}
    assert {
        "base": 254,
        "stacks": 264,
        "device_runtime": 90,
        "cublas": 128,
    }.items() <= parts.items()
    assert lines["unexplained"].size == 0
