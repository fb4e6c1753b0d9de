"""What the page says for each kind of result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import singledispatch

from allocsim._util.notes import phrase
from allocsim.analysis.account import Account, AccountLine, lines_of
from allocsim.analysis.explain import Explanation
from allocsim.analysis.replay import DeviceResult, Result
from allocsim.analysis.replay.inspection import Inspection
from allocsim.analysis.tune import Tuning
from allocsim.analysis.verify import Verification
from allocsim.calibration.fit import Fit
from allocsim.calibration.readings import Readings
from allocsim.launch.estimate import Estimate, RoughEstimate
from allocsim.launch.record import Recorded
from allocsim.launch.virtual import Run
from allocsim.models.ledger import Ledger
from allocsim.reports import estimate, explain, fit, probe, record, replay, run, tune, verify
from allocsim.reports.terminal import prose

_LONGEST_LIST = 200


@dataclass(frozen=True)
class PageTable:
    title: str
    rows: Sequence[Sequence[str]]
    """The first is the header."""
    alignments: str
    note: str = ""
    marked: int | None = None
    """The row to bring out."""


@dataclass
class Content:
    command: str
    verdict: str
    is_bad: bool
    lead: Sequence[str] = ()
    shell_line: str | None = None
    next_steps: Sequence[str] = ()
    tables: list[PageTable] = field(default_factory=list)
    accounts: Sequence[Account] = ()
    result: Result | None = None
    """Its worst GPU is drawn."""
    lists: list[tuple[str, Sequence[str]]] = field(default_factory=list)
    assumptions: Sequence[str] = ()
    text: Sequence[str] = ()
    """The terminal's lines, for a result that has no page of its own."""


@singledispatch
def content_of(result: object) -> Content:
    raise TypeError(f"there is no page for {type(result).__name__}")


def _account(heading: str, ledger: Ledger, device: DeviceResult) -> Account:
    lines = lines_of(ledger, device.model)
    if context := device.machine.nvidia_smi(0):
        bounds = phrase("ledger.context_estimate", low=context.low, high=context.high)
        row = ledger.committed + context.expected
        lines += (
            AccountLine("+", "context", context.expected, bounds, True),
            AccountLine("=", "nvidia_smi", row, phrase("ledger.row"), True),
        )
    return Account(phrase(heading), lines)


def _accounts(device: DeviceResult) -> list[Account]:
    at_oom = [_account("ledger.at_oom", device.oom.ledger, device)] if device.oom else []
    return [*at_oom, _account("ledger.at_peak", device.ledger, device)]


def _details(inspection: Inspection) -> list[tuple[str, Sequence[str]]]:
    return [(title, items[:_LONGEST_LIST]) for title, items in explain.details(inspection)]


@content_of.register
def _of_replay(result: Result) -> Content:
    device = result.worst
    others = [replay.in_brief(other) for other in result.devices if other is not device]
    return Content(
        "replay",
        prose(result.summary),
        not result.fits,
        lead=[replay.circumstances(result, device), *replay.measurements(device)],
        next_steps=[prose(result.advice)] if result.advice else [],
        accounts=_accounts(device),
        result=result,
        lists=[*_details(result.inspection), ("Other GPUs", others)],
        assumptions=device.assumptions,
    )


@content_of.register
def _of_run(done: Run) -> Content:
    if done.result is None or done.fits is None:
        return _as_text("run", run.report(done), is_bad=True)
    content, shown = _of_replay(done.result), run.shown_parts(done)
    parts = (
        AccountLine("+", part, size, phrase("ledger.text", text=at)) for part, size, at in shown
    )
    total = AccountLine("=", "tensors" if done.need else "reserved", sum(done.parts.values()))
    first = Account(phrase("ledger.by_part"), (*parts, total))
    if budget := run.budget(done):
        first = Account(phrase("serving.heading"), tuple(budget))
    return replace(
        content,
        command="run",
        verdict=prose(done.summary),
        next_steps=[prose(done.advice)] if done.advice else [],
        accounts=[first, *content.accounts],
        lists=[
            *content.lists,
            ("Other ranks", run.other_gpus(done) if done.ranks[1:] else ()),
            ("Not reached", done.not_reached[:_LONGEST_LIST]),
            ("Changed for this run", list(map(str, done.changes))),
        ],
    )


@content_of.register
def _of_estimate(found: Estimate) -> Content:
    parts = [
        AccountLine("+", name, size, phrase("ledger.text", text=estimate.MEANINGS.get(name, "")))
        for name, size in estimate.shown_parts(found).items()
    ]
    whole = replace(found.device, verdict=found.whole.result.worst.verdict)
    about_limit = ["The figures and charts are of a run without a limit."] * (not found.fits)
    by_part = Account(
        phrase("ledger.by_part"), (*parts, AccountLine("=", "reserved", found.device.peak.reserved))
    )
    return Content(
        "estimate",
        estimate.verdict(found),
        not found.fits,
        lead=[estimate.circumstances(found), *about_limit],
        next_steps=list(map(estimate.outcome, found.alternatives)),
        accounts=[by_part, *_accounts(whole)],
        result=replace(found.whole.result, devices=(whole,)),
        assumptions=found.device.assumptions,
    )


@content_of.register
def _of_tuning(tuning: Tuning) -> Content:
    content = Content("tune", tune.verdict(tuning), not tuning.fits, shell_line=tuning.shell_line)
    content.next_steps = list(tune.cautions(tuning))
    if tuning.conf is not None:
        shown = tune.shown_candidates(tuning, everything=True)
        rows = tune.candidate_rows(tuning, shown)
        best = 1 + shown.index(tuning.worst.under(tuning.conf))
        note = tune.about_candidates(tuning)
        content.tables.append(
            PageTable("Candidates", [[r[-1], *r[:-1]] for r in rows], "<>>>>>", note, best)
        )
        content.tables.append(
            PageTable("Which card?", tune.card_rows(tuning, everything=True), "<<<")
        )
        content.result = tuning.best_replay
        content.accounts = _accounts(content.result.worst)
        content.lead = [f"The charts show {content.result.model.describe()}."]
        content.assumptions = tuning.worst.assumptions
    if len(tuning.devices) > 1 or tuning.unreadable:
        content.tables.append(PageTable("Ranks", tune.rank_rows(tuning, tuning.devices), "<>><><"))
    content.lists = [("Not read", [f"{path}: {why}" for path, why in tuning.unreadable.items()])]
    return content


@content_of.register
def _of_explanation(explanation: Explanation) -> Content:
    first, *others = explanation.findings
    inspection = next((each.inspection for each in explanation.findings if each.inspection), None)
    steps = list(explain.next_steps(first))
    beside = [each for each in others if first.cause and each.cause is None and not each.inspection]
    return Content(
        "explain",
        explain.headline(first),
        first.cause is not None,
        lead=[*([f"Cause: {first.cause}."] * bool(first.cause)), *first.arithmetic],
        shell_line=next((line for _, line in steps if line), None),
        next_steps=[words + "." * bool(line) for words, line in steps],
        accounts=[
            account for each in (first, *beside[:8]) for account in each.accounts if account.lines
        ],
        result=explanation.replay,
        lists=[
            *(_details(inspection) if inspection else ()),
            ("Also", list(map(explain.headline, others[:_LONGEST_LIST]))),
        ],
        assumptions=first.assumptions,
    )


def _as_text(command: str, report: Iterable[str], is_bad: bool = False) -> Content:
    """A terminal's report as a page, with its first paragraph as the verdict."""
    verdict, _, rest = "\n".join(report).strip().partition("\n\n")
    return Content(command, " ".join(verdict.split()), is_bad, text=rest.splitlines())


content_of.register(Verification, lambda v: _as_text("verify", verify.report(v), not v.exact))
content_of.register(Fit, lambda fitted: _as_text("fit", fit.report(fitted, None)))
content_of.register(Readings, lambda readings: _as_text("probe", probe.report(readings, None)))
content_of.register(Recorded, lambda r: _as_text("record", record.report(r), not r.traces))
content_of.register(
    RoughEstimate, lambda r: _as_text("estimate", estimate.rough_report(r), r.is_surely_too_big)
)
