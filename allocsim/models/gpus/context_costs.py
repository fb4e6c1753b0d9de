"""The costs in a context that a profile leaves out, inferred from those of an H100."""

import tomllib
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from allocsim._util.sizes import KiB, MiB, parse_size, round_up
from allocsim.models.gpus.context import Context
from allocsim.models.gpus.figure import Figure, Figures
from allocsim.trace.overheads import DEFAULT_STACK

_REFERENCE_THREADS = 132 * 2048
_BY_THREADS = ("stacks", "printf", "assert")
_FIXED_BASE, _BASE_PER_THREAD, _BASE_ERROR = 28 * MiB, 0.87 * KiB, 18 * MiB
_HOPPER = 9.0


@cache
def _tables() -> dict[str, Figures]:
    def figure(source: str, **sizes: Any) -> Figure:
        parsed = {name: parse_size(size) for name, size in sizes.items()}
        return Figure(provenance="inferred", source=source, **parsed)

    content = tomllib.loads(Path(__file__).with_name("context.toml").read_text("utf-8"))
    return {
        name: {key: figure(**entry) for key, entry in table.items()}
        for name, table in content.items()
    }


def inferred_costs(threads: int, capability: float | None) -> dict[str, Figure]:
    """``threads`` is how many the card can run at once."""
    tables = _tables()
    costs = dict(tables["any"])
    if capability is None or capability >= _HOPPER:  # An unknown card gets the larger costs.
        costs |= tables["from_hopper"]
    if capability and (capability in (6.1, 7.5, 8.6, 8.9) or capability >= 12):
        costs |= tables["without_nvlink"]
    for name in _BY_THREADS:
        sizes = {key: getattr(costs[name], key) for key in ("value", "low", "high")}
        scaled = {
            key: size and round_up(size * threads // _REFERENCE_THREADS, KiB)
            for key, size in sizes.items()
        }
        costs[name] = replace(costs[name], **scaled)
    base = round_up(_FIXED_BASE + int(_BASE_PER_THREAD * threads), MiB)
    source = "28 MiB and 0.87 KiB for each thread, which fits nine public readings to within 17 MiB"
    return {
        "base": Figure(base, "inferred", source, base - _BASE_ERROR, base + _BASE_ERROR)
    } | costs


def costs_for_bare(
    bare: Figure, threads: int | None, capability: float | None
) -> dict[str, Figure]:
    """From a reading of the bare context, which is its base and its threads' stacks."""
    if threads is None or threads * DEFAULT_STACK > bare.value:
        threads = int(max(bare.value - _FIXED_BASE, 0) / (_BASE_PER_THREAD + DEFAULT_STACK))
    costs = inferred_costs(threads, capability)
    base = Figure(
        bare.value - costs["stacks"].value, bare.provenance, f"{bare.source}, less the stacks"
    )
    return costs | {"base": base}


def costs_for_range(own: Figures, threads: int | None, capability: float | None) -> Figures:
    """For a profile of format 1, which gives only ``low``, ``expected`` and ``high``.

    The first is the bare context. The others were mostly too low, so they count only where they
    exceed the parts of a usual job.
    """
    costs = costs_for_bare(replace(own["low"], source="the profile's low"), threads, capability)
    usual, other = Context(costs).total, costs["other"]
    more = max(own["expected"].value - usual.expected, 0)
    most = other.range.high + max(own["high"].value - usual.high, 0)
    if (more, most) != (other.value, other.high):
        source = "what the profile's expected and high exceed the other parts by"
        costs["other"] = Figure(more, "inferred", source, 0, max(more, most))
    return costs
