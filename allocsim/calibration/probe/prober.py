"""The whole probe: each experiment until its readings agree, and then the context."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, get_args

from allocsim._inject.nvml import Nvml
from allocsim._util.sizes import GiB, format_size
from allocsim.calibration.probe import sequences
from allocsim.calibration.probe.cuda_api import APIS
from allocsim.calibration.probe.worker_launch import (
    Progress,
    WorkerOutput,
    describe_target,
    in_fresh_process,
)
from allocsim.calibration.readings import Context, Experiment, Part, PartName, Readings, Repetition
from allocsim.errors import InputError

_MOST_RUNS = 8
_STAGES = ("bare", "cublas", "cudnn")
# The probe takes at most a quarter of what is free. An eager context has been seen at 1.5 GiB.
_LEAST_FREE = 4 * sequences.MOST_COMMITTED
_LEAST_FREE_FOR_EAGER = 6 * GiB


def probe(*, device: int = 0, api: str | None = None, progress: Progress | None = None) -> Readings:
    """Measure how a GPU's driver commits memory. This changes no setting of the card.

    Args:
        device: The GPU's number, as CUDA counts.
        api: ``"runtime"`` or ``"driver"``. Left out, the runtime if it starts.
        progress: Called before each measurement with its name, the number done and the total.
    """
    if api is not None and api not in APIS:
        raise InputError(f"the API is one of {', '.join(APIS)}")
    announce = progress or (lambda *_: None)
    announce("the card", 0, 1)
    readings, free, _ = describe_target(device, api)
    if free < _LEAST_FREE:
        raise InputError(
            f"GPU {device} has {format_size(free)} free, and the probe wants "
            f"{format_size(_LEAST_FREE)}; stop a program that uses it, or choose another --device"
        )

    Nvml()  # While it is open, the driver needn't start anew for each worker.
    designs = list(sequences.experiments(readings.device.map_granularity))
    total = len(designs) + 3
    experiments: list[Experiment] = []
    for design in designs:
        announce(design.name.replace("_", " "), len(experiments), total)
        experiments.append(_until_settled(design, device, readings.api))
    if not any(each.runs for each in experiments):
        raise InputError(f"no experiment could run: {experiments[0].problem}")

    contexts: list[Context] = []
    versions = dict(readings.versions)
    for done, loading in enumerate(("lazy", "eager"), start=len(designs)):
        announce(f"{loading} context", done, total)
        if loading == "eager" and free < _LEAST_FREE_FOR_EAGER:
            problem = f"it wants {format_size(_LEAST_FREE_FOR_EAGER)} free"
            contexts.append(Context(loading, "bare", problem=problem))
        else:
            contexts += _contexts(loading, device, readings.api, versions)
    announce("the context's parts", total - 1, total)
    parts = list(_parts(device, readings.api))
    return replace(
        readings, versions=versions, experiments=experiments, contexts=contexts, parts=parts
    )


def _until_settled(experiment: Experiment, device: int, api: str) -> Experiment:
    """Repeats an experiment until two runs agree, as another process can change free memory."""
    while len(experiment.runs) < _MOST_RUNS and (not experiment.runs or experiment.flagged):
        report = in_fresh_process(
            job="sequence",
            device=device,
            api=api,
            allocator=experiment.allocator,
            steps=experiment.steps,
        )
        if report.problem:
            return replace(experiment, problem=report.problem)
        experiment = replace(experiment, runs=[*experiment.runs, Repetition(**report.results[0])])
    return experiment


def _agreed(environment: dict[str, str], **job: Any) -> tuple[WorkerOutput, str | None]:
    """A figure for the whole card counts only once two runs agree on it. If none do, says so."""
    seen: list[list[int]] = []
    for _ in range(_MOST_RUNS // 2):
        output = in_fresh_process(environment, **job)
        sizes = [result["size"] for result in output.results]
        if sizes in seen or all(result["method"] == "process" for result in output.results):
            return output, None
        seen.append(sizes)
    return output, "another process disturbed it"


def _parts(device: int, api: str) -> Iterator[Part]:
    # NCCL listens on a socket, which need not be open to the network.
    environment = {"CUDA_MODULE_LOADING": "LAZY", "NCCL_SOCKET_IFNAME": "lo"}
    (results, problem), flag = _agreed(environment, job="parts", device=device, api=api)
    yield from (Part(**{"problem": flag, **result}) for result in results)
    yield from (Part(name, 1, problem=problem) for name in get_args(PartName)[len(results) :])


def _contexts(loading: str, device: int, api: str, versions: dict[str, str]) -> Iterator[Context]:
    environment = {"CUDA_MODULE_LOADING": loading.upper()}
    (results, problem), flag = _agreed(environment, job="context", device=device, api=api)
    for stage, result in zip(_STAGES, results, strict=False):
        if "version" in result:
            versions[stage] = result.pop("version")
        yield Context(loading, stage, **result, problem=flag)
    if len(results) < len(_STAGES):
        yield Context(loading, _STAGES[len(results)], problem=problem)
