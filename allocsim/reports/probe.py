"""What the probe measured, and what it could not."""

from collections.abc import Iterator

from allocsim._util.sizes import MiB
from allocsim._util.text import count_of, printable
from allocsim.calibration.readings import Readings
from allocsim.reports.gpus import figure_text
from allocsim.reports.terminal import bullets, paragraph, table

_STAGES = {"bare": "bare", "cublas": "after cuBLAS", "cudnn": "after cuDNN"}
_PARTS = {
    "code": "the first kernel",
    "printf": "printf",
    "assert": "assert",
    "malloc": "malloc",
    "stacks": "{} B more of stack",
    "streams": "{} streams",
    "graphs": "{} graphs",
    "graph_nodes": "{:,} nodes of a graph",
    "pinned": "pinned host memory",
    "cublas": "{} cuBLAS handles",
    "cudnn": "{} cuDNN handles",
    "cusolver": "a cuSOLVER handle",
    "lone_communicators": "an NCCL group",
}
_METHODS = {
    "card": "NVML has no figure for the process, so the change in the whole card's is shown.",
    "cuda": "NVML has no figures here, so the context includes other processes' memory.",
}


def report(readings: Readings, path: str | None) -> Iterator[str]:
    yield from paragraph(" ".join(_verdict(readings)))
    yield ""
    yield from _footprints(readings) if readings.footprints else _contexts(readings)
    if added := ", ".join(_parts(readings)):
        yield from ("", *paragraph(f"What each thing added, in MiB: {added}."))
    yield from bullets("Not measured:", _problems(readings))
    yield from bullets("Notes:", _notes(readings))
    if path and readings.experiments:
        yield from ("", f"Next: allocsim fit {printable(path)} -o card.toml")


def _verdict(readings: Readings) -> Iterator[str]:
    card = f"the {readings.device.name} (driver {readings.versions.get('driver', 'unknown')})"
    if readings.is_virtual:
        card = f"a virtual {readings.device.name}, which is not hardware"
    if readings.footprints:
        yield f"Footprints on {card}."
        return
    taken = sum(len(each.deltas) - each.flagged for each in readings.experiments)
    calls = "cudaMalloc" if readings.api == "runtime" else "the driver API"
    yield f"Took {count_of(taken, 'reading')} through {calls} on {card}."
    if granularity := readings.device.map_granularity:
        yield f"Virtual memory comes in pages of {figure_text('page', granularity)}."


def _mebibytes(size: int | None) -> str:
    return "-" if size is None else f"{size / MiB:,.0f}"


def _contexts(readings: Readings) -> Iterator[str]:
    sizes = {(context.loading, context.stage): context.size for context in readings.contexts}
    rows = [
        [f"{loading} loading", *(_mebibytes(sizes.get((loading, stage))) for stage in _STAGES)]
        for loading in ("lazy", "eager")
    ]
    return table([["context, MiB", *_STAGES.values()], *rows], "<>>>")


def _parts(readings: Readings) -> Iterator[str]:
    for part in readings.parts:
        if part.size is not None and part.name in _PARTS:
            yield f"{_PARTS[part.name].format(part.count)} {_mebibytes(part.size)}"


def _footprints(readings: Readings) -> Iterator[str]:
    rows = [
        [
            printable(f"{each.name} {each.version or ''}"),
            _mebibytes(each.host),
            _mebibytes(each.gpu),
        ]
        for each in readings.footprints
    ]
    is_command = readings.footprints[0].version is None and len(rows) == 1
    titles = ["host peak", "GPU peak"] if is_command else ["host, imported", "GPU, after a product"]
    return table([["MiB", *titles], *rows], "<>>")


def _problems(readings: Readings) -> Iterator[str]:
    for experiment in readings.experiments:
        if experiment.problem:
            yield f"{experiment.name}: {experiment.problem}"
    for context in readings.contexts:
        if context.problem:
            yield f"{context.loading} context, {_STAGES[context.stage]}: {context.problem}"
    missed: dict[str, list[str]] = {}
    for part in readings.parts:
        if part.problem and part.name in _PARTS:
            missed.setdefault(part.problem, []).append(_PARTS[part.name].format(part.count))
    yield from (f"{', '.join(names)}: {problem}" for problem, names in missed.items())
    yield from (f"{each.name}: {each.problem}" for each in readings.footprints if each.problem)


def _notes(readings: Readings) -> Iterator[str]:
    if disturbed := [each for each in readings.experiments if each.was_disturbed]:
        flagged = sum(each.flagged for each in disturbed)
        outcome = "until the runs agreed"
        if flagged:
            outcome = (
                f"and {count_of(flagged, 'reading')} still disagreed, which fit will leave out"
            )
        yield (
            f"Another process seems to have disturbed {count_of(len(disturbed), 'experiment')}. "
            f"Each was repeated, {outcome}."
        )
    methods = {each.method for each in readings.contexts} | {e.method for e in readings.footprints}
    yield from (words for method, words in _METHODS.items() if method in methods)
