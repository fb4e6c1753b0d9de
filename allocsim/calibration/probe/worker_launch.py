"""Starting workers, and what every probe begins with."""

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from allocsim.calibration.readings import ProbedDevice, Readings
from allocsim.errors import InputError

Progress = Callable[[str, int, int], None]
"""Takes what is about to be measured, how many things are done, and how many there are."""

_LONGEST_SECONDS = 300
_EXTRA = ("cuda-bindings", "cuda-pathfinder", "nvidia-ml-py", "psutil")
_CUPY_PACKAGES = ("cupy", "cupy-cuda12x", "cupy-cuda13x")


class WorkerOutput(NamedTuple):
    results: list[dict[str, Any]]
    problem: str | None


def in_fresh_process(environment: Mapping[str, str] | None = None, **job: Any) -> WorkerOutput:
    with TemporaryDirectory(prefix="allocsim-probe-") as folder:
        results = Path(folder, "results")
        results.touch()
        try:
            # -P keeps a folder of the user's, such as ./cuda, from hiding a package.
            done = subprocess.run(
                [sys.executable, "-P", "-m", "allocsim.calibration.probe.worker", results],
                input=json.dumps(job),
                env={**os.environ, **(environment or {})},
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_LONGEST_SECONDS,
            )
            problem = _problem(done)
        except subprocess.TimeoutExpired:
            problem = f"it was stopped after {_LONGEST_SECONDS} seconds"
        return WorkerOutput(list(map(json.loads, results.read_text("utf-8").splitlines())), problem)


def _problem(done: subprocess.CompletedProcess[str]) -> str | None:
    if done.returncode == 0:
        return None
    if done.returncode < 0 or not done.stderr.strip():
        return f"its process ended with status {done.returncode}"
    return done.stderr.strip().splitlines()[-1][:300]


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


class ProbeTarget(NamedTuple):
    readings: Readings
    """With no measurement in them yet."""
    free: int
    bus_id: str | None


def describe_target(device: int, api: str | None) -> ProbeTarget:
    """Asks a worker about the GPU. Only workers start CUDA, so the caller can still fork."""
    missing = [package for package in _EXTRA if _version(package) is None]
    if missing:
        raise InputError(
            f"the probe needs allocsim's extra 'probe'; run: pip install {' '.join(missing)}"
        )
    # cuda-python's own runtime may be newer than the driver allows, while its driver API works.
    for chosen in [api] if api else ["runtime", "driver"]:
        report = in_fresh_process(job="describe", device=device, api=chosen)
        if report.problem is None:
            break
        if not report.results:
            raise InputError(report.problem)
    else:
        advice = (
            "try --api driver" if api == "runtime" else "is the card full, or in exclusive use?"
        )
        raise InputError(f"GPU {device} can't be probed: {report.problem}; {advice}")

    found = report.results[0] | report.results[1]
    if found["is_integrated"]:
        raise InputError("this GPU shares the host's memory, so its free figure can't be probed")
    packages = {name: _version(name) for name in ("allocsim", *_EXTRA[:3], *_CUPY_PACKAGES)}
    versions = {
        **found["versions"],
        **{name: version for name, version in packages.items() if version},
        "system": platform.system(),
    }
    readings = Readings(ProbedDevice(**found["device"]), versions, chosen, found["is_virtual"])
    return ProbeTarget(readings, found["free"], found["bus_id"])
