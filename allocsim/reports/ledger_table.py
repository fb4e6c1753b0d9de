"""The ledger as a table."""

from collections.abc import Iterator, Mapping

from allocsim._util.sizes import MiB
from allocsim.models.allocators import Model
from allocsim.models.ledger import Ledger, Range, rows_of
from allocsim.reports.terminal import table


def ledger_table(
    columns: Mapping[str, Ledger], context: Range | None, model: Model
) -> Iterator[str]:
    """One column of MiB for each ledger. Estimates are whole and marked with a tilde."""
    ledgers = list(columns.values())
    decimals = 1 if ledgers[0].committed >= 100 * MiB else 3
    rows = [["  MiB", *columns, ""]]
    for sign, name in rows_of(*ledgers):
        sign = sign if rows[1:] else " "
        amounts = [_exact(getattr(ledger, name), decimals) for ledger in ledgers]
        rows.append([f"{sign} {name}", *amounts, str(model.meaning_of(name) or "")])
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
