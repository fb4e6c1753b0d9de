"""What the page says for each kind of result."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from allocsim.analysis.explain import Account, AccountLine, Explanation
from allocsim.analysis.replay import DeviceResult, Result
from allocsim.analysis.replay.inspection import inspect
from allocsim.analysis.replay.summary import headline
from allocsim.analysis.tune import Tuning
from allocsim.launch.estimate import Estimate
from allocsim.launch.estimate.parts import PARTS
from allocsim.models.ledger import Ledger, meanings
from allocsim.reports import estimate, explain, replay, tune

_MOST_OTHERS = 200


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


Answer = Result | Tuning | Explanation | Estimate


def content_of(subject: Answer) -> Content:
    if isinstance(subject, Estimate):
        return _of_estimate(subject)
    if isinstance(subject, Result):
        return _of_replay(subject)
    return _of_tuning(subject) if isinstance(subject, Tuning) else _of_explanation(subject)


def _account(title: str, ledger: Ledger, device: DeviceResult) -> Account:
    is_torch = device.model.to_dict()["torch"] is not None
    lines = [
        AccountLine(
            sign, name, getattr(ledger, name), meaning if is_torch or "torch" not in meaning else ""
        )
        for sign, name, meaning in meanings(ledger)
    ]
    if context := device.machine.nvidia_smi(0):
        bounds = f"estimated: {context.low >> 20:,} to {context.high >> 20:,} MiB"
        lines.append(AccountLine("+", "context", context.expected, bounds, True))
        lines.append(
            AccountLine(
                "=", "nvidia_smi", ledger.committed + context.expected, "this process's row", True
            )
        )
    return Account(title, tuple(lines))


def _accounts(device: DeviceResult) -> list[Account]:
    at_oom = [_account("At the OOM", device.oom.ledger, device)] if device.oom else []
    return [*at_oom, _account("At the peak", device.ledger, device)]


def _of_replay(result: Result) -> Content:
    device = result.worst
    others = [replay.summary(other) for other in result.devices if other is not device]
    return Content(
        "replay",
        headline(result, device),
        not result.fits,
        lead=[replay.circumstances(result, device), *replay.measurements(device)],
        next_steps=list(filter(None, [" ".join(replay.advice(result, device))])),
        accounts=_accounts(device),
        result=result,
        lists=[*explain.details(inspect(result.trace, device)), ("Other GPUs", others)],
        assumptions=device.assumptions,
    )


def _of_estimate(found: Estimate) -> Content:
    parts = [
        AccountLine("+", name, size, PARTS[name]) for name, size in found.parts.items() if size
    ]
    whole = replace(found.device, verdict=found.whole.result.worst.verdict)
    about_limit = ["The figures and charts are of a run without a limit."] * (not found.fits)
    by_part = Account("By part", (*parts, AccountLine("=", "reserved", found.device.peak.reserved)))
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
        content.result = tuning.replay_best()
        content.accounts = _accounts(content.result.worst)
        content.lead = [f"The charts show {content.result.model.describe()}."]
        content.assumptions = tuning.worst.assumptions
    if len(tuning.devices) > 1 or tuning.unreadable:
        content.tables.append(PageTable("Ranks", tune.rank_rows(tuning, tuning.devices), "<>><><"))
    content.lists = [("Not read", [f"{path}: {why}" for path, why in tuning.unreadable.items()])]
    return content


def _of_explanation(explanation: Explanation) -> Content:
    first, *others = explanation.findings
    inspection = next((each.inspection for each in explanation.findings if each.inspection), None)
    steps = [step.partition(": export ") for step in first.next_steps]
    beside = [each for each in others if first.cause and each.cause is None and not each.inspection]
    return Content(
        "explain",
        explain.headline(first),
        first.cause is not None,
        lead=[*([f"Cause: {first.cause}."] * bool(first.cause)), *first.arithmetic],
        shell_line=next((f"export {setting}" for _, _, setting in steps if setting), None),
        next_steps=[words + "." * bool(setting) for words, _, setting in steps],
        accounts=[
            account for each in (first, *beside[:8]) for account in each.accounts if account.lines
        ],
        result=explanation.replay,
        lists=[
            *(explain.details(inspection) if inspection else ()),
            ("Also", list(map(explain.headline, others[:_MOST_OTHERS]))),
        ],
        assumptions=first.assumptions,
    )
