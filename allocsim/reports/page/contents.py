"""What the page says for each kind of result."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import singledispatch
from pathlib import Path

from allocsim._util.notes import phrase, sentences
from allocsim.analysis.account import Account, AccountLine, lines_of
from allocsim.analysis.diff import Diff, SiteChange
from allocsim.analysis.explain import Explanation, Finding
from allocsim.analysis.replay import Result
from allocsim.analysis.tune import Tuning
from allocsim.analysis.verify import Verification
from allocsim.calibration.fit import Fit
from allocsim.calibration.readings import Readings
from allocsim.launch.estimate import Estimate, RoughEstimate
from allocsim.launch.record import Recorded
from allocsim.launch.virtual import Run
from allocsim.reports import diff, estimate, explain, fit, probe, record, replay, run, tune, verify
from allocsim.reports.page.content import Answer, Content, Item, Row, Step, Table
from allocsim.reports.page.explorer import Link
from allocsim.reports.page.search_tables import card_tables, fix_answers, tried_tables
from allocsim.reports.page.tuning_tables import tuning_tables
from allocsim.reports.terminal import prose

_LONGEST_LIST, _FINDINGS_IN_FULL = 200, 9
_TWO_RUNS = (
    "The charts and the ledger show the run on this card, which ends where it failed. What the job "
    "needs, and the table by part, come from a second run with no limit."
)

Lists = list[tuple[str, Sequence[Item]]]


@singledispatch
def content_of(result: object, everything: bool = False) -> Content:
    """Only the results whose commands have ``--all`` take ``everything``."""
    raise TypeError(f"there is no page for {type(result).__name__}")


def _items(texts: Iterable[object]) -> list[Item]:
    return [Item(str(text)) for text in texts][:_LONGEST_LIST]


def _details(result: Result) -> Lists:
    """The holders are left to the explorer."""
    found, device = result.inspection, result.worst
    at = device.oom_or_peak_index or 0
    pins = [Item(explain.about_pin(p), Link(p.stack, at, p.block_numbers)) for p in found.pins]

    def last_made_by(stack: int) -> Link:
        lives = device.lifetimes
        made = lives.first[(lives.alloc_events["stack"] == stack) & (lives.first < lives.end)]
        return Link(stack, int(made.max(initial=0)))

    growth = [Item(explain.about_growth(site), last_made_by(site.stack)) for site in found.growth]
    when = f"at {phrase('moment.oom' if device.oom else 'moment.peak_reserved')}"
    return [
        (f"{explain.PINS}, {when}", pins[:_LONGEST_LIST]),
        (explain.growth_title(found), growth[:_LONGEST_LIST]),
        (f"{explain.IDLE} {when}", _items(explain.about_idle(found))),
    ]


def _by_part(
    parts: Iterable[tuple[str, int, str]], total: str, size: int, has_no_limit: bool
) -> Account:
    lines = (AccountLine("+", name, n, phrase("ledger.text", text=text)) for name, n, text in parts)
    return Account(
        phrase("ledger.by_part", has_no_limit=has_no_limit), (*lines, AccountLine("=", total, size))
    )


def _answer_of(result: Result) -> Answer:
    device = result.worst
    return Answer(
        prose(result.summary),
        not result.fits,
        lead=[replay.circumstances(result, device), *replay.measurements(device)],
        steps=[Step(prose(result.advice))],
        assumptions=device.assumptions,
    )


@content_of.register
def _of_replay(result: Result) -> Content:
    others = [replay.in_brief(other) for other in result.devices if other is not result.worst]
    return Content(
        "replay",
        [_answer_of(result)],
        list(replay.report(result)),
        subject=result.trace.name,
        result=result,
        lists=[*_details(result), ("Other GPUs", _items(others))],
    )


@content_of.register
def _of_run(done: Run) -> Content:
    if done.result is None or done.fits is None:
        return _as_text("run", run.report(done), is_bad=True)
    total = "tensors" if done.need else "reserved"
    account = _by_part(run.shown_parts(done), total, sum(done.parts.values()), bool(done.need))
    if budget := run.budget(done):
        account = Account(phrase("serving.heading"), tuple(budget))
    answer = _answer_of(done.result)
    answer = replace(
        answer,
        verdict=run.verdict(done),
        lead=[*answer.lead, *run.about_processes(done), *[_TWO_RUNS] * bool(done.need)],
        steps=[Step(prose(done.advice))],
        accounts=[account],
    )
    return Content(
        "run",
        [answer, *fix_answers(done.fix)],
        list(run.report(done)),
        tables=[
            *card_tables(done.choice),
            *tried_tables([e.alternative for e in done.fix.tried] if done.fix else ()),
        ],
        subject=done.result.trace.name,
        result=done.result,
        lists=[
            *_details(done.result),
            ("Other ranks" if done.ranks[1:] else "Other GPUs", _items(run.other_gpus(done))),
            ("Not reached", _items(done.not_reached)),
            ("Changed for this run", _items(done.changes)),
        ],
    )


@content_of.register
def _of_estimate(found: Estimate) -> Content:
    sizes = estimate.shown_parts(found).items()
    parts = [(name, size, estimate.MEANINGS.get(name, "")) for name, size in sizes]
    about_limit = ["The figures and charts are of a run without a limit."] * (not found.fits)
    answer = Answer(
        estimate.verdict(found),
        not found.fits,
        lead=[*estimate.about_host(found), estimate.circumstances(found), *about_limit],
        accounts=[_by_part(parts, "reserved", found.device.peak.reserved, not found.fits)],
        assumptions=found.device.assumptions,
    )
    result = replace(found.whole.result, devices=(found.unlimited_device,))
    report = list(estimate.report(found))
    tables = [*card_tables(found.choice), *tried_tables(found.alternatives)]
    return Content("estimate", [answer], report, found.whole.architecture, tables, result)


@content_of.register
def _of_tuning(tuning: Tuning, everything: bool = False) -> Content:
    result = None if tuning.conf is None else tuning.best_replay
    answer = Answer(
        tune.verdict(tuning),
        not tuning.fits,
        lead=[f"The charts show {result.model.describe()}."] if result else [],
        steps=[Step("", tuning.shell_line), *map(Step, tune.cautions(tuning))],
        assumptions=tuning.worst.assumptions if result else (),
    )
    unread = (f"{Path(path).name}: {why}" for path, why in tuning.unreadable.items())
    return Content(
        "tune",
        [answer],
        list(tune.report(tuning, everything)),
        subject=result.trace.name if result else "",
        tables=list(tuning_tables(tuning)),
        result=result,
        lists=[("Not read", _items(unread))],
    )


@content_of.register
def _of_explanation(explanation: Explanation, everything: bool = False) -> Content:
    result, findings = explanation.replay, explanation.findings
    explored = result and lines_of(result.worst.oom_or_peak_ledger, result.worst.model)

    def answer(finding: Finding) -> Answer:
        return Answer(
            explain.headline(finding),
            finding.cause is not None,
            lead=[*([f"Cause: {finding.cause}."] * bool(finding.cause)), *finding.arithmetic],
            steps=[Step(w + ":" * bool(line), line) for w, line in explain.next_steps(finding)],
            accounts=[each for each in finding.accounts if each.lines and each.lines != explored],
            assumptions=finding.assumptions,
        )

    in_full, others = explain.split(explanation)
    is_failure = any(finding.cause for finding in in_full)
    extra = [f for f in others if f.accounts and not (f.inspection or (is_failure and f.cause))]
    in_full = findings if everything else [*in_full, *extra][:_FINDINGS_IN_FULL]
    also = (explain.headline(each) for each in findings if each not in in_full)
    inspected = [(f.figures.device, f.inspection) for f in in_full if f.inspection]
    of_other_gpus: Lists = [
        (f"GPU {device}: {title}", _items(items))
        for device, inspection in inspected[1:]
        for title, items in explain.details(inspection)
    ]
    return Content(
        "explain",
        list(map(answer, in_full)),
        list(explain.report(explanation, everything)),
        subject=result.trace.name if result else "",
        result=result,
        lists=[*(_details(result) if result else ()), *of_other_gpus, ("Also", _items(also))],
    )


@content_of.register
def _of_diff(found: Diff) -> Content:
    def table(title: str, sites: Sequence[SiteChange], are_linked: bool) -> Table:
        shown = diff.changed(sites)[:_LONGEST_LIST]
        rows = [
            Row(
                diff.site_cells(site),
                "bad" if site.growth > 0 else "good",
                Link(site.stack, found.positions[1], is_whole_site=True)
                if are_linked and site.after
                else None,
            )
            for site in shown
        ]
        return Table(title, ("line", *diff.SIZE_COLUMNS), rows, "<>>>")

    peaks = [Row(cells) for cells in diff.peak_rows(found)]
    tables = [
        Table("The peaks", ("", *diff.SIZE_COLUMNS), peaks, "<>>>"),
        table(diff.SITES, found.sites, are_linked=True),
        table(diff.LIBRARY_SITES, found.library_sites, are_linked=False),
    ]
    answer = Answer(
        prose(found.summary),
        None if found.allowed_growth is None else not found.passes,
        lead=["The charts show the run after the change."],
        assumptions=sentences(found.notes, "assumption"),
    )
    return Content(
        "diff",
        [answer],
        list(diff.report(found)),
        subject=" \u2192 ".join(filter(None, (found.before.trace.name, found.after.trace.name))),
        tables=[each for each in tables if each.rows],
        result=found.after,
    )


def _as_text(command: str, report: Iterable[str], is_bad: bool = False) -> Content:
    """A terminal's report as a page, with its first paragraph as the verdict."""
    lines = list(report)
    verdict = "\n".join(lines).strip().partition("\n\n")[0]
    return Content(command, [Answer(" ".join(verdict.split()), is_bad)], lines)


content_of.register(Verification, lambda v: _as_text("verify", verify.report(v), not v.exact))
content_of.register(Fit, lambda fitted: _as_text("fit", fit.report(fitted, None)))
content_of.register(Readings, lambda readings: _as_text("probe", probe.report(readings, None)))
content_of.register(Recorded, lambda r: _as_text("record", record.report(r), not r.traces))
content_of.register(
    RoughEstimate, lambda r: _as_text("estimate", estimate.rough_report(r), r.is_surely_too_big)
)
