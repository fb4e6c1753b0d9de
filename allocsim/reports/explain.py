"""An explanation: the verdict, the ledger as far as it is known, and the next step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from allocsim._util.sizes import MiB, format_size
from allocsim._util.text import count_of, printable
from allocsim.analysis.account import Account
from allocsim.analysis.explain import Explanation, Finding
from allocsim.analysis.replay.inspection import Inspection
from allocsim.reports.terminal import WIDTH, bullets, paragraph, table

_OTHERS_SHOWN, _ROWS_SHOWN = 8, 4


def report(explanation: Explanation, everything: bool = False) -> Iterator[str]:
    first, *others = explanation.findings
    yield from _finding(first, None if everything else _ROWS_SHOWN)
    # A card's state or a trace beside a message is worth seeing whole.
    whole = [
        f
        for f in others
        if everything
        or (first.cause and f.cause is None and not first.inspection)
        or (f.inspection and not first.inspection)
    ]
    for finding in whole[: None if everything else 1]:
        others.remove(finding)
        yield from ("", "-" * WIDTH, *_finding(finding, None if everything else _ROWS_SHOWN))
    more = [f"{len(others) - _OTHERS_SHOWN:,} more"] * (len(others) > _OTHERS_SHOWN)
    yield from bullets(
        "Also (--all shows each in full):", [*map(headline, others[:_OTHERS_SHOWN]), *more]
    )


def headline(finding: Finding) -> str:
    times = f" It came {finding.times_seen:,} times." if finding.times_seen > 1 else ""
    return finding.verdict + times


def next_steps(finding: Finding) -> Iterator[tuple[str, str | None]]:
    """Each step's words, and apart from them any line to paste, which must never be wrapped."""
    for note in finding.notes:
        if note.kind == "next_step":
            words = str(replace(note, figures={**note.figures, "shell_line": None}))
            yield words, note.figures.get("shell_line")


def _finding(finding: Finding, rows: int | None) -> Iterator[str]:
    yield from paragraph(headline(finding))
    if finding.cause:
        yield f"Cause: {finding.cause}"
    for line in finding.arithmetic:
        yield from paragraph(line, "  ")
    for account in finding.accounts:
        if account.heading.code == "ledger.of_mig_slice":
            used, total = (format_size(account.size_of(name) or 0) for name in ("used", "total"))
            yield f"  {account.title}: {used} of {total} in use"
        elif account.lines:
            yield from ("", *_account(account))
    if finding.inspection:
        for title, items in details(finding.inspection):
            yield from bullets(f"{title}:", items[:rows])
    if finding.next_steps:
        yield from ("", "Next:")
    for words, to_paste in next_steps(finding):
        yield from paragraph(words + ":" * bool(to_paste), "- ")
        yield from [f"  {printable(to_paste)}"] if to_paste else ()
    yield from bullets("Not exact:", finding.assumptions)


def _account(account: Account) -> Iterator[str]:
    decimals = 0 if all(line.size % MiB == 0 for line in account.lines) else 1
    rows = [[f"  {account.title}", "MiB", ""]]
    for index, line in enumerate(account.lines):
        amount = f"{line.size / MiB:,.{decimals}f}"
        if line.is_estimate:
            amount = f"~{line.size / MiB:,.0f}" + "  " * decimals
        rows.append([f"{line.sign if index else ' '} {line.name}", amount, printable(line.meaning)])
    return (
        line if len(line) <= WIDTH else line[: WIDTH - 3] + "..." for line in table(rows, "<><")
    )


def details(inspection: Inspection) -> Iterator[tuple[str, Sequence[str]]]:
    """Titled lists, of which the empty ones are left out."""
    sections = {
        "Live memory, by the line that allocated it": [
            f"{format_size(each.size)} in {count_of(each.blocks, 'block')}: {each.site}"
            for each in inspection.holders
        ],
        "Small blocks that pin large segments": [
            f"{format_size(pin.size)} from {pin.site} strands {format_size(pin.stranded)} "
            f"in {count_of(pin.segments, 'segment')}"
            for pin in inspection.pins
        ],
        f"Kept by each of {inspection.steps:,} steps": [
            f"{format_size(each.per_step)}: {each.site}" for each in inspection.growth
        ],
        "Idle memory": list(_idle(inspection)),
    }
    return ((title, items) for title, items in sections.items() if items)


def _idle(inspection: Inspection) -> Iterator[str]:
    for kind, sizes in (("stream", inspection.idle_by_stream), ("pool", inspection.idle_by_pool)):
        if len(sizes) > 1 or (kind == "pool" and sizes and "default" not in sizes):
            prefix = "stream " * (kind == "stream")
            parts = [f"{format_size(size)} ({prefix}{name})" for name, size in sizes.items()]
            yield (
                f"By {kind}: {', '.join(parts[:_ROWS_SHOWN])}{', ...' * (len(parts) > _ROWS_SHOWN)}"
            )
    if inspection.survives_empty_cache:
        workspaces = inspection.cublas_workspaces
        own = f", with {format_size(workspaces)} of cuBLAS workspaces that are never freed"
        yield (
            f"{inspection.empty_cache_call} would leave "
            f"{format_size(inspection.survives_empty_cache)} reserved{own * bool(workspaces)}."
        )
