"""One measurement, in a fresh process. It reads a job from standard input, and appends each result
to a file as it comes, so that a crash in a library loses nothing before it."""

import importlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from allocsim._inject import libcuda
from allocsim._inject.nvml import Nvml
from allocsim._util.sizes import format_size
from allocsim.calibration.probe import context_parts, libraries
from allocsim.calibration.probe.cuda_api import APIS, attribute, binding, call, map_granularity
from allocsim.calibration.probe.frameworks import FRAMEWORKS
from allocsim.calibration.probe.runners import run_steps
from allocsim.calibration.readings import ProbeCall
from allocsim.errors import InputError

Results = Iterator[dict[str, Any]]


class _MemoryReader:
    """Reads the memory in use. Create it before the CUDA context."""

    def __init__(self, device: int) -> None:
        self.nvml = Nvml()
        self._meter = self.nvml.meter(device)

    def read(self) -> dict[str, Any]:
        sample = self._meter.read() if self._meter else None
        if self._meter is None or sample is None:
            return {"size": None, "method": None, "nvml": None}
        method = "process" if sample.process else "card"
        return {"size": self._meter.share(sample), "method": method, "nvml": sample._asdict()}


def describe(device: int, api: str) -> Results:
    name, total = libcuda.name_and_total(device)
    yield {"bus_id": libcuda.bus_id(device)}
    gauge = _MemoryReader(device)
    free = APIS[api](device).free_memory()
    card = gauge.read()["nvml"] or {}
    major, minor = (attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    cuda = call(binding("driver").cuDriverGetVersion)
    yield {
        "device": {
            "name": name,
            "total": total,
            "compute_capability": f"{major}.{minor}",
            "multiprocessors": attribute(device, "MULTIPROCESSOR_COUNT"),
            "threads_per_multiprocessor": attribute(device, "MAX_THREADS_PER_MULTIPROCESSOR"),
            "smi_total": card.get("total"),
            "driver_reserve": card.get("driver_reserve"),
            "map_granularity": map_granularity(device),
        },
        "free": free,
        "is_integrated": bool(attribute(device, "INTEGRATED")),
        "is_virtual": gauge.nvml.is_virtual,
        "versions": {
            "driver": gauge.nvml.driver_version or "unknown",
            "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}",
        },
    }


def sequence(device: int, api: str, allocator: str, steps: list[list[Any]]) -> Results:
    gauge = _MemoryReader(device)
    cuda = APIS[api](device)
    before = gauge.read()["nvml"]
    columns = run_steps(cuda, allocator, [ProbeCall(*step) for step in steps])
    yield {**columns, "nvml": {"before": before, "after": gauge.read()["nvml"]}}


class _ContextReader:
    """Makes a context, and reads its size once the GPU is idle."""

    def __init__(self, device: int, api: str) -> None:
        self._gauge = _MemoryReader(device)
        self.cuda = APIS[api](device)

    def read(self, own_buffers: int = 0) -> dict[str, Any]:
        self.cuda.synchronize()
        reading = self._gauge.read()
        if reading["size"] is None:
            lacking = libcuda.name_and_total(self.cuda.device)[1] - self.cuda.free_memory()
            reading |= {"size": lacking, "method": "cuda"}
        return reading | {"size": max(reading["size"] - own_buffers, 0)}


def context(device: int, api: str) -> Results:
    reader = _ContextReader(device, api)
    yield (bare := reader.read())
    address = reader.cuda.malloc(3 * libraries.BUFFER)
    buffers = max(reader.read()["size"] - bare["size"], 0)
    for use in (libraries.use_cublas, libraries.use_cudnn):
        version = use(address)
        yield {**reader.read(buffers), "version": version}


def parts(device: int, api: str) -> Results:
    reader = _ContextReader(device, api)
    for name, count, make, least_free in context_parts.steps(reader.cuda):
        before = reader.read()
        found = {"name": name, "count": count, "size": None, "method": before["method"]}
        try:
            if reader.cuda.free_memory() < least_free:
                raise InputError(f"it wants {format_size(least_free)} free")
            make()
        except InputError as error:
            yield found | {"problem": str(error)}
        else:
            yield found | {"size": reader.read()["size"] - before["size"]}


def framework(device: int, name: str) -> Results:
    nvml = Nvml()
    module = importlib.import_module(name)
    host = importlib.import_module("psutil").Process().memory_info().rss
    yield {"version": str(module.__version__), "host": host}
    FRAMEWORKS[name].multiply(module, device)
    meter = nvml.meter(device)
    sample = meter.read() if meter else None
    if meter is None or sample is None:
        raise InputError("NVML gives no memory figures for this card")
    yield {"gpu": meter.share(sample), "method": "process" if sample.process else "card"}


_JOBS: dict[str, Callable[..., Results]] = {
    job.__name__: job for job in (describe, sequence, context, parts, framework)
}


def main() -> None:
    job = json.load(sys.stdin)
    with Path(sys.argv[1]).open("a", encoding="utf-8") as results:
        try:
            for result in _JOBS[job.pop("job")](**job):
                print(json.dumps(result), file=results, flush=True)
        except InputError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
