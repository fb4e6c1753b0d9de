"""The parts of a profile that the probe reads directly: the card and its context."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from allocsim._util.sizes import MiB, format_size
from allocsim.calibration.readings import Readings
from allocsim.models.gpus import Figure
from allocsim.models.gpus.profile import Figures

Measured = Callable[[Any, str], Figure]

# What libraries add in ordinary runs, by public OOM messages.
_USUAL_LIBRARIES, _MOST_LIBRARIES = 75 * MiB, 150 * MiB
_METHODS = {
    "process": "NVML's figure for the process",
    "card": "the change in NVML's figure for the card",
    "cuda": "all that cudaMemGetInfo lacked, other processes included",
}


def card_figures(readings: Readings, measured: Measured) -> Figures:
    values = asdict(readings.device) | {"cuda_total": readings.device.total}
    from_cuda = (
        "cuda_total",
        "compute_capability",
        "multiprocessors",
        "threads_per_multiprocessor",
    )
    sources = dict.fromkeys(from_cuda, "CUDA") | {"smi_total": "NVML", "driver_reserve": "NVML"}
    return {
        name: measured(values[name], source)
        for name, source in sources.items()
        if values[name] is not None
    }


def context_figures(readings: Readings, measured: Measured) -> Figures:
    sizes = {
        (context.loading, context.stage): (context.size, context.method)
        for context in readings.contexts
        if context.size is not None and context.problem is None
    }

    def figure(stage: str, words: str) -> Figure | None:
        if ("lazy", stage) not in sizes:
            return None
        size, method = sizes["lazy", stage]
        source = f"{words}: {_METHODS.get(method or '', 'by an unknown method')}"
        return Figure(size, "inferred", source) if method == "cuda" else measured(size, source)

    low = figure("bare", "the bare context")
    if low is None:
        return {}
    expected = figure("cudnn", "after cuBLAS and cuDNN") or figure("cublas", "after cuBLAS")
    if expected is None or expected.value < low.value:
        usual = "the bare context and 75 MiB of libraries, the middle of the usual range"
        expected = Figure(low.value + _USUAL_LIBRARIES, "inferred", usual)
    source = "the bare context and 150 MiB of libraries, or 75 MiB above the expected figure"
    if eager := [size for (loading, _), (size, _) in sizes.items() if loading == "eager"]:
        source += f"; with eager loading it was {format_size(max(eager))}"
    high = max(low.value + _MOST_LIBRARIES, expected.value + _USUAL_LIBRARIES)
    return {"low": low, "expected": expected, "high": Figure(high, "inferred", source)}
