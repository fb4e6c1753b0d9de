"""The ledger as a table."""

from collections.abc import Iterator, Mapping

from allocsim.ledger import Ledger, Range
from allocsim.reports.layout import table
from allocsim.sizes import MiB

_LINES = (
    (" ", "requested", "live tensors, as asked for"),
    ("+", "rounding", "rounding and unsplit remainders"),
    ("=", "allocated", "torch.cuda.memory_allocated()"),
    ("+", "awaiting_streams", "freed, but a stream may still use it"),
    ("+", "stranded", "free space that live blocks pin"),
    ("+", "held_by_pools", "unused segments of private pools"),
    ("+", "releasable", "what empty_cache() would hand back"),
    ("=", "reserved", "torch.cuda.memory_reserved()"),
    ("+", "driver_granularity", "the driver's chunks and pages"),
    ("=", "committed", "what cudaMemGetInfo loses"),
)


def ledger_table(
    columns: Mapping[str, Ledger], context: Range | None, torch: bool
) -> Iterator[str]:
    """One column of MiB for each ledger. Estimates are whole and marked with a tilde."""
    ledgers = list(columns.values())
    decimals = 1 if ledgers[0].committed >= 100 * MiB else 3
    rows = [["  MiB", *columns, ""]]
    for sign, name, meaning in _LINES:
        amounts = [_exact(getattr(ledger, name), decimals) for ledger in ledgers]
        rows.append(
            [f"{sign} {name}", *amounts, meaning if torch or "torch" not in meaning else ""]
        )
    if context:
        totals = [context.plus(ledger.committed) for ledger in ledgers]
        contexts = [_about(context, decimals)] * len(ledgers)
        rows.append(["+ context", *contexts, f"estimated: {_bounds(context)}"])
        rows.append(
            [
                "= nvidia_smi",
                *(_about(t, decimals) for t in totals),
                f"estimated: {_bounds(totals[0])}",
            ]
        )
    return table(rows, "<" + ">" * len(ledgers) + "<")


def _exact(size: int, decimals: int) -> str:
    least = 10**-decimals
    return f"<{least}" if 0 < size / MiB < least / 2 else f"{size / MiB:,.{decimals}f}"


def _about(estimate: Range, decimals: int) -> str:
    return f"~{estimate.expected / MiB:,.0f}" + " " * (decimals + 1)


def _bounds(estimate: Range) -> str:
    return f"{estimate.low / MiB:,.0f} to {estimate.high / MiB:,.0f}"
