"""The probe's readings, and their file. docs/probing.md describes the format."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from allocsim._util.files import READINGS, write_atomically
from allocsim.errors import InputError
from allocsim.trace import Op, Rows, row_dtype
from allocsim.trace.readers import fields

FORMAT = 1
ALLOCATORS = ("none", "async", "cupy", "virtual_memory")
_OPS = {"alloc": Op.ALLOC, "free": Op.FREE, "empty_cache": Op.EMPTY_CACHE, "sync": Op.SYNC}
_COLUMNS = ("addresses", "free_before", "free_after")


class ProbeCall(NamedTuple):
    op: str
    block: int = 0
    size: int = 0
    stream: int = 0


@dataclass(frozen=True)
class Repetition:
    """One pass through an experiment, in a fresh process. Each list has an entry for each step."""

    addresses: Sequence[int]
    free_before: Sequence[int]
    free_after: Sequence[int]
    pool_used: Sequence[int] = ()
    pool_reserved: Sequence[int] = ()
    nvml: Mapping[str, Any] = field(default_factory=dict)
    """Its figures ``before`` the first step and ``after`` the last."""

    @property
    def deltas(self) -> list[int]:
        return [was - now for was, now in zip(self.free_before, self.free_after, strict=True)]

    @property
    def moved_between_steps(self) -> bool:
        return list(self.free_before[1:]) != list(self.free_after[:-1])


@dataclass(frozen=True)
class Experiment:
    name: str
    allocator: str
    steps: Sequence[ProbeCall]
    runs: Sequence[Repetition] = ()
    problem: str | None = None
    """Why it could not run, or not run again."""

    @cached_property
    def was_disturbed(self) -> bool:
        """Free memory changed with no call of ours, or the same call had different costs."""
        moved = any(run.moved_between_steps for run in self.runs)
        return moved or any(run.deltas != self.runs[0].deltas for run in self.runs)

    @cached_property
    def deltas(self) -> list[int | None]:
        """What each step cost. None flags one on which the runs don't agree."""
        # A busy neighbour could well disturb one step twice alike, but hardly three times.
        needed = 3 if self.was_disturbed else 2
        agreed: list[int | None] = []
        for readings in zip(*(run.deltas for run in self.runs), strict=True):
            (value, votes), *others = Counter(readings).most_common(2)
            is_clear = votes >= needed and all(votes > 2 * count for _, count in others)
            agreed.append(value if is_clear else None)
        return agreed

    @property
    def flagged(self) -> int:
        return self.deltas.count(None)

    @property
    def requests(self) -> Rows:
        rows = [
            (_OPS[op].value, *rest, 0, 0, event) for event, (op, *rest) in enumerate(self.steps)
        ]
        return np.array(rows, row_dtype("request"))


@dataclass(frozen=True)
class ProbedDevice:
    name: str
    total: int
    compute_capability: str
    multiprocessors: int
    threads_per_multiprocessor: int
    smi_total: int | None = None
    driver_reserve: int | None = None
    map_granularity: int | None = None


@dataclass(frozen=True)
class Context:
    """What a process held after one stage, before it had allocated anything to speak of."""

    loading: str
    """``lazy`` or ``eager``."""
    stage: str
    """``bare``, ``cublas`` or ``cudnn``. Each includes those before it."""
    size: int | None = None
    method: str | None = None
    """NVML's figure for the ``process``, the ``card``'s change, or all that ``cuda`` lacks."""
    problem: str | None = None
    nvml: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Footprint:
    """What a framework or a command needs before it does any real work."""

    name: str
    version: str | None = None
    host: int | None = None
    gpu: int | None = None
    method: str | None = None
    problem: str | None = None


@dataclass(frozen=True)
class Readings:
    device: ProbedDevice
    versions: Mapping[str, str]
    api: str
    """``runtime`` or ``driver``."""
    is_virtual: bool
    """They come from the virtual GPU, and say nothing of any card."""
    experiments: Sequence[Experiment] = ()
    contexts: Sequence[Context] = ()
    footprints: Sequence[Footprint] = ()

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    def summary(self) -> dict[str, Any]:
        """What ``allocsim probe --json`` prints: all but the experiments' raw columns."""
        experiments = [
            {
                "name": each.name,
                "steps": len(each.steps),
                "runs": len(each.runs),
                "disturbed": each.was_disturbed,
                "flagged": each.flagged,
                "problem": each.problem,
            }
            for each in self.experiments
        ]
        return replace(self, experiments=()).to_dict() | {"experiments": experiments}

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, json.dumps(self.to_dict(), separators=(",", ":")).encode(), READINGS)

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "Readings":
        fields.check_format(content, FORMAT, "these readings")
        versions = fields.field(content, "versions", dict)
        return cls(
            device=fields.flat(ProbedDevice, content.get("device"), "device"),
            versions={name: fields.field(versions, name, str) for name in versions},
            api=fields.field(content, "api", str),
            is_virtual=fields.field(content, "is_virtual", bool),
            experiments=fields.each(content, "experiments", _experiment),
            contexts=fields.each(content, "contexts", lambda r: fields.flat(Context, r)),
            footprints=fields.each(content, "footprints", lambda r: fields.flat(Footprint, r)),
        )


def _experiment(record: Mapping[str, Any]) -> Experiment:
    allocator = fields.field(record, "allocator", str)
    if allocator not in ALLOCATORS:
        raise InputError(f"its allocator is none of {', '.join(ALLOCATORS)}")
    steps = _steps(fields.field(record, "steps", list))
    runs = fields.each(record, "runs", lambda run: _run(run, len(steps)))
    problem = fields.optional(record, "problem", str)
    return Experiment(fields.field(record, "name", str), allocator, steps, runs, problem)


def _steps(rows: list[Any]) -> list[ProbeCall]:
    steps = []
    live: set[int] = set()
    for index, row in enumerate(rows):
        with fields.within(f"steps[{index}]"):
            if not isinstance(row, list) or len(row) != 4 or str(row[0]) not in _OPS:
                raise InputError(f"a step is a list of {', '.join(ProbeCall._fields)}")
            block, stream = (fields.bounded(row[i], "a number", most=len(rows)) for i in (1, 3))
            step = ProbeCall(row[0], block, fields.bounded(row[2], "its size"), stream)
            if step.op in ("alloc", "free"):
                if (block in live) == (step.op == "alloc"):
                    raise InputError(f"its block is {'already' if block in live else 'not'} in use")
                live ^= {block}
            steps.append(step)
    return steps


def _run(record: Mapping[str, Any], steps: int) -> Repetition:
    def column(name: str) -> list[int]:
        values = fields.field(record, name, list)
        if len(values) != steps and (values or name in _COLUMNS):
            raise InputError(f"'{name}' has {len(values):,} entries for {steps:,} steps")
        return [fields.bounded(value, f"'{name}'", most=fields.HIGHEST_ADDRESS) for value in values]

    addresses, before, after, used, reserved = map(
        column, (*_COLUMNS, "pool_used", "pool_reserved")
    )
    return Repetition(addresses, before, after, used, reserved, fields.field(record, "nvml", dict))
