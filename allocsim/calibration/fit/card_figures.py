"""What a profile says of the card itself, which the probe reads directly."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from allocsim.calibration.readings import Readings
from allocsim.models.gpus import Figure
from allocsim.models.gpus.figure import Figures

Measured = Callable[[Any, str], Figure]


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
