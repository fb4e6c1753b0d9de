"""The rows that were measured on real cards, and what the virtual GPU predicts for them."""

import csv
import json
import re
import statistics
import subprocess
import sys
import tomllib
from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from os import environ
from pathlib import Path

import allocsim

HERE = Path(__file__).resolve().parent
_CONFIG = tomllib.loads((HERE / "sources.toml").read_text())
SOURCES, ENVIRONMENTS = _CONFIG["sources"], _CONFIG["environments"]
_CONTEXT_BOUNDS = 5, 25


@dataclass(frozen=True)
class Row:
    source: str
    kind: str
    gpu: str
    job: str
    """As JSON: the function of the source's module, and its arguments."""
    metric: str
    """`allocated` or `reserved` at their peak, NVML's figure for the process, for the card or its
    rise during the job, the `context` at its end, or whether the job `fits`."""
    measured: int
    use: str
    """`fit` if a constant of allocsim was set by this row, and otherwise `test`."""
    place: str


def read_rows():
    with (HERE / "measurements.tsv").open(newline="") as file:
        table = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        return [Row(**{**row, "measured": int(row["measured"])}) for row in table]


def _process_of(row):
    """Jobs share a process only if they load the same libraries. A compiled one has its own."""
    job = json.loads(row.job)
    is_alone = job.get("compiled") or SOURCES[row.source].get("one_job_a_process")
    return row.source, row.gpu, job["job"], row.job if is_alone else ""


def environment_of(row):
    source = SOURCES[row.source]
    return source.get("environment_on", {}).get(row.gpu, source["environment"])


def by_process(rows):
    return [list(group) for _, group in groupby(sorted(rows, key=_process_of), _process_of)]


def predict(rows, python, trace=None):
    """Runs the rows of one process, and gives each one's prediction."""
    source, gpu = SOURCES[rows[0].source], rows[0].gpu
    gpu = HERE / gpu if gpu.endswith(".toml") else gpu
    jobs = list(dict.fromkeys(row.job for row in rows))
    options = ["--gpu", gpu, "--gpus", str(source.get("gpus", 1)), "--steps", "0"]
    options += ["--rank", "0", *(["-o", trace] if trace else [])]
    worker = [python, HERE / "jobs/worker.py", source["module"], f"[{','.join(jobs)}]"]
    done = subprocess.run(
        [Path(sys.executable).with_name("allocsim"), "run", *options, "--", *worker],
        env=environ | source.get("variables", {}),
        capture_output=True,
        text=True,
    )
    printed = re.search("^readings=(.*)", done.stdout, re.MULTILINE)
    assert printed, done.stderr[-3000:]
    readings = dict(zip(jobs, json.loads(printed[1]), strict=True))

    def prediction(row):
        card, read = allocsim.find_gpu(gpu), readings[row.job]
        if row.metric == "nvml_card":  # It also counts what the driver keeps from CUDA.
            return read["cuda_used"] + card.figures["card"]["smi_total"].value - card.total
        if row.metric in ("nvml_process", "context"):
            process = read["cuda_used"] - card.figures["driver"]["unlisted"].value
            return process - (read["reserved"] if row.metric == "context" else 0)
        return int(read.get(row.metric, 0))

    return {row: prediction(row) for row in rows}


def errors_of(predictions):
    """In per cent, for the rows that are amounts."""
    amounts = (row for row in predictions if row.metric not in ("fits", "context"))
    return {row: 100 * (predictions[row] / row.measured - 1) for row in amounts}


def context_errors(predictions):
    """In MiB."""
    rows = (row for row in predictions if row.metric == "context")
    return {row: (predictions[row] - row.measured) / (1 << 20) for row in rows}


def median_and_worst(errors):
    return statistics.median(map(abs, errors)), max(errors, key=abs)


def passed_bounds(predictions):
    """Says which of the bounds on each source these predictions break."""
    errors = errors_of(predictions)
    for name in dict.fromkeys(row.source for row in errors):
        median, worst = median_and_worst([errors[row] for row in errors if row.source == name])
        most_median, most = SOURCES[name]["bounds"]
        if median > most_median or abs(worst) > most:
            yield f"{name} has a median of {median:.2f}% and a worst of {worst:+.1f}%"
    if contexts := context_errors(predictions):
        median, worst = median_and_worst(list(contexts.values()))
        if median > _CONTEXT_BOUNDS[0] or abs(worst) > _CONTEXT_BOUNDS[1]:
            yield f"the context has a median of {median:.1f} MiB and a worst of {worst:+.1f} MiB"
    false_fits = Counter(row.source for row in predictions if predictions[row] and not row.measured)
    for name, count in false_fits.items():
        if count > SOURCES[name].get("false_fits", 0):
            yield f"{name} has {count} jobs that are said to fit, and did not"
    for row, predicted in predictions.items():
        if row.source == "liger-convolution" and abs(predicted - row.measured) > 1 << 20:
            yield f"{row.job} is more than 1 MiB off"
