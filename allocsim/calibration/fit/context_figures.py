"""The costs in a profile's context, from the probe's readings."""

from collections.abc import Iterator
from dataclasses import replace

from allocsim._util.sizes import MiB
from allocsim.calibration.fit.card_figures import Measured
from allocsim.calibration.readings import Readings
from allocsim.models.gpus import Figure
from allocsim.models.gpus.context import UNITS
from allocsim.models.gpus.context_costs import costs_for_bare
from allocsim.models.gpus.figure import Figures

_METHODS = {
    "process": "NVML's figure for the process",
    "card": "the change in NVML's figure for the card",
    "cuda": "all that cudaMemGetInfo lacked, other processes included",
}
# These depend on a library's release or on the job's kernels, so they keep the usual bounds.
_VARYING = (
    *("code", "eager_cublas", "eager_cudnn", "cudnn"),
    *("graphs", "graph_nodes", "nccl_code", "lone_communicators"),
)
_BASE_VARIES_BY = 4 * MiB
_MOST_UNLISTED = 32 * MiB  # More is a display's, or that of a process which NVML doesn't list.


def context_figures(readings: Readings, measured: Measured) -> Figures:
    """Empty if the bare context was not read. What else was not read is inferred."""
    read = [each for each in readings.contexts if each.size is not None and each.problem is None]
    stages = {(each.loading, each.stage): each.size or 0 for each in read}
    bare = next((each for each in read if (each.loading, each.stage) == ("lazy", "bare")), None)
    if bare is None:
        return {}
    source = _METHODS.get(bare.method or "", "by an unknown method")

    def figure(size: int, words: str) -> Figure:
        made = measured(size, f"{words}: {source}")
        return replace(made, provenance="inferred") if bare.method == "cuda" else made

    device, size = readings.device, stages["lazy", "bare"]
    threads = device.multiprocessors * device.threads_per_multiprocessor
    costs = costs_for_bare(figure(size, "the bare context"), threads, device.capability)
    for name, cost in dict((*_from_stages(stages), *_from_parts(readings))).items():
        usual, costs[name] = costs[name].range, figure(cost, "what it added")
        if name in _VARYING:
            costs[name] = replace(costs[name], low=min(usual.low, cost), high=max(usual.high, cost))
    base = max(size - costs["stacks"].value, 0)
    low, high = max(base - _BASE_VARIES_BY, 0), base + _BASE_VARIES_BY
    return costs | {"base": replace(costs["base"], value=base, low=low, high=high)}


def _from_stages(stages: dict[tuple[str, str], int]) -> Iterator[tuple[str, int]]:
    """Each library's first use, with lazy loading and with eager."""
    for before, library in (("bare", "cublas"), ("cublas", "cudnn")):
        lazy, eager = (
            stages.get((loading, library), 0) - stages.get((loading, before), 0)
            for loading in ("lazy", "eager")
        )
        if lazy > 0:
            yield library, lazy
        if eager > lazy > 0:
            yield f"eager_{library}", eager - lazy


def _from_parts(readings: Readings) -> Iterator[tuple[str, int]]:
    each: dict[str, int] = {
        part.name: part.size * UNITS.get(part.name, 1) // part.count
        for part in readings.parts
        if part.size is not None and part.size >= 0 and part.problem is None
    }
    if "first_cublas" in each and "cublas" in each and "code" in each:
        each["code"] += max(each["first_cublas"] - each["cublas"], 0)
    if "first_lone_communicators" in each and "lone_communicators" in each:
        each["nccl_code"] = max(each["first_lone_communicators"] - each["lone_communicators"], 0)
    if "graphs" in each and "graph_nodes" in each:  # Many graphs of one node, and one of many.
        nodes = next(part for part in readings.parts if part.name == "graph_nodes")
        each["graph_nodes"] = max((nodes.size or 0) - each["graphs"], 0) // max(nodes.count - 1, 1)
        each["graphs"] = max(each["graphs"] - each["graph_nodes"], 0)
    if "cusolver" in each:  # It holds a handle of cuBLAS's.
        each["cusolver"] = max(each["cusolver"] - each.get("cublas", 0), 0)
    return ((name, cost) for name, cost in each.items() if not name.startswith("first_"))


def unlisted(readings: Readings) -> int | None:
    """How much more the card's figure rose than the process's row, if it was alone there."""
    for each in readings.contexts:
        match each.nvml:
            case {"used": int(used), "process": int(process), "other_processes": 0}:
                return used - process if 0 <= used - process <= _MOST_UNLISTED else None
    return None
