"""A tune: the verdict, a line to paste, the leading candidates, and the cards."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from allocsim._core import UNLIMITED
from allocsim._util.sizes import GiB, MiB, format_need, format_size, round_up
from allocsim._util.text import count_of, printable
from allocsim.analysis.replay.summary import why_not
from allocsim.analysis.tune import Candidate, DeviceTuning, Tuning
from allocsim.analysis.tune.cards import VERDICTS
from allocsim.analysis.tune.tuning import CardVerdict
from allocsim.analysis.verdict import Verdict
from allocsim.reports.terminal import bullets, paragraph, prose, table, width
from allocsim.trace.attribution import short_names

_BREAK = "\0"
_CARDS_SHOWN = 7
_SETTINGS_SHOWN, _CHANGES_SHOWN, _RANKS_SHOWN, _CAUGHT_SHOWN = 3, 2, 16, 3
_NARROWEST_COLUMN = 24


def report(tuning: Tuning, everything: bool = False) -> Iterator[str]:
    yield from paragraph(verdict(tuning))
    if tuning.shell_line:
        yield from ("", f"  {printable(tuning.shell_line)}")
    if tuning.conf is not None:
        yield from ("", *_candidates(tuning, everything))
    if len(tuning.devices) > 1 or tuning.unreadable:
        yield from ("", *_ranks(tuning, everything))
    if tuning.cards:
        yield from ("", *_cards(tuning, everything))
    yield from bullets("Beware:", cautions(tuning))
    yield from bullets("Not read:", (f"{path}: {why}" for path, why in tuning.unreadable.items()))
    if tuning.conf is not None:
        yield from bullets("Not exact:", tuning.worst.assumptions)


def verdict(tuning: Tuning) -> str:
    if tuning.conf is None:
        files = count_of(len(tuning.unreadable), "file")
        return f"No verdict for the whole job, as {files} could not be read."
    best = tuning.worst.under(tuning.conf)
    if not tuning.passes:
        return " ".join(_when_it_fails(tuning, best))
    judged = tuning.worst.verdict
    if judged and not judged.fits:
        return " ".join(_when_it_passes_and_does_not_fit(tuning, best, judged))
    words = (_about_pool if best.limit else _when_it_passes)(tuning, best)
    return " ".join((*words, *map(str, tuning.worst.limits)))


def cautions(tuning: Tuning) -> Iterator[str]:
    """Warnings are about the line to paste, so they are left out where there is none."""
    has_advice = tuning.passes and not tuning.is_already_best
    yield from (str(n) for n in tuning.notes if has_advice or n.severity == "info")
    if tuning.conf is not None and tuning.shell_line:
        best = tuning.worst.under(tuning.conf)
        if best.is_steady is False:
            near = "that capacity" if best.at_target else "what it needs"
            yield f"This setting fails at some capacities within a few per cent of {near}."


def subject(tuning: Tuning, device: DeviceTuning) -> str:
    return _name(tuning, device) or "the job"


def _name(tuning: Tuning, device: DeviceTuning) -> str:
    """As much of its file and number as tells a GPU from the others. Empty if it is alone."""
    files = {each.trace for each in tuning.devices} | set(tuning.unreadable)
    shares_file = sum(each.trace == device.trace for each in tuning.devices) > 1
    file = short_names(filter(None, files)).get(device.trace or "", "") if len(files) > 1 else ""
    gpu = f"GPU {device.device}" if shares_file or (device.device and not file) else ""
    return " ".join(filter(None, (file, gpu)))


def _place(tuning: Tuning) -> str:
    device = tuning.worst
    conditions = device.conditions if tuning.passes and device.conditions else ""
    if tuning.gpu and device.verdict and device.verdict.card:
        return f"the {tuning.gpu.name}{conditions}"
    return f"in {format_size(device.capacity or 0)}{conditions}"


def _when_it_passes_and_does_not_fit(
    tuning: Tuning, best: Candidate, judged: Verdict
) -> Iterator[str]:
    device = tuning.worst
    who, needs = subject(tuning, device), format_need(best.needs)
    setting = "This setting gets" if tuning.shell_line else "The present settings get"
    if judged.oom and best.trial.caught:
        sizes = ", ".join(format_size(oom.requested) for oom in judged.caught[:_CAUGHT_SHOWN])
        yield f"{setting} {who} past its last OOM, but it still counts as not fitting: it catches"
        yield f"{count_of(len(judged.caught), 'OOM')} before that ({sizes})."
    else:
        yield prose(why_not(judged, _name(tuning, device), what_if=True))
    yield f"As far as the trace goes, it needs {needs} with the best settings."


def _when_it_fails(tuning: Tuning, best: Candidate) -> Iterator[str]:
    device = tuning.worst
    who, capacity = subject(tuning, device), format_size(device.limit or 0)
    there_is = "there is" if device.limit == device.capacity else "the memory fraction leaves"
    outcome = (
        f"would have saved {who}"
        if device.has_recorded_oom
        else f"makes {who} fit {_place(tuning)}"
    )
    if device.is_too_big:
        what = (
            "its live tensors and the failed request" if device.has_recorded_oom else "its tensors"
        )
        yield f"No setting {outcome}: {what} come to {format_size(device.floor)}, and {there_is}"
        yield f"room for {capacity}. No allocator can go below that floor."
        return
    if any(each.trial.passed for each in device.candidates if each.is_unproven):
        yield f"No setting is shown to help {who}: its fragmentation arose before the recording"
        yield "began, and any fresh start hides it. Record from the start, and tune that."
        return
    yield f"No setting that was tried {outcome}. The best needs {format_need(best.needs)}, and"
    yield f"{there_is} room for {capacity}; the floor is {format_size(device.floor)}."
    if change := next((each for each in device.changes if each.trial.passed), None):
        yield f"A change to the program gets there: {label(change, device)}."


def _about_pool(tuning: Tuning, best: Candidate) -> Iterator[str]:
    device, size = tuning.worst, format_need(best.limit or 0)
    who, now = subject(tuning, device), device.present.limit
    everyone = "each GPU of the trace" if tuning.devices[1:] else who  # They share the one size.
    fit = f"fits {_place(tuning)}" if device.capacity else "passes"
    if device.has_recorded_oom:
        yield f"With a pool of {size}, {who} gets past the request that failed. The recording"
        yield "can't show what would follow, so it may need more."
    elif tuning.is_already_best:
        yield f"Nothing that was tried is clearly better than the present settings: {who} {fit}"
        yield f"with a pool of up to {size}."
    elif best.limit == device.capacity:
        yield f"With these settings {who} {fit}, although no pool of one region does."
    else:
        yield f"The smallest pool of one region with which {everyone} {fit} is {size}."
    if not tuning.is_already_best and now and now != UNLIMITED:
        yield f"The present settings allow {format_size(now)}."
    yield f"No pool can serve the trace in less than {format_size(device.floor)}."
    if not tuning.shell_line and (name := _by_card(tuning)):
        yield f"Set {name} to your card's fraction from the table below, or name it with --gpu."


def _when_it_passes(tuning: Tuning, best: Candidate) -> Iterator[str]:
    device = tuning.worst
    present = max(
        (each.present for each in tuning.devices), key=lambda c: (not c.trial.passed, c.needs)
    )
    who = subject(tuning, device)
    needs, before = format_need(best.needs), format_need(present.needs)
    retries = count_of(best.trial.retries, "retry") if best.trial.retries else "no retries"
    is_late = device.verdict is not None and device.verdict.coverage == "late"
    if device.has_recorded_oom:
        passes_now = tuning.is_already_best or (device.capacity and present.trial.passed)
        needs = before if passes_now else needs
        setting = "The present settings get" if passes_now else "This setting gets"
        capacity = f", in {format_size(device.capacity)}" if device.capacity else ""
        yield f"{setting} {who} past the request that failed{capacity}. The recording can't show"
        yield f"what would follow, so it may need more than the {needs} that it needs up to there."
        if passes_now and best.needs < present.needs and format_need(best.needs) != before:
            yield f"The setting below brings that down to {format_need(best.needs)}."
        elif passes_now and best.trial.retries < present.trial.retries:
            yield f"The setting below gets there with {retries}."
    elif tuning.is_already_best:
        yield "Nothing that was tried is clearly better than the present settings:"
        fit = f"fits {_place(tuning)} with {retries}, and " if device.capacity else ""
        yield f"{who} {fit}needs {needs}{' in a replay, which may be off' * is_late}."
    elif not present.can_pass:
        yield f"The present settings stop {who} on any card. With this setting it needs {needs}."
    elif device.capacity is None:
        now = "in a replay of the present settings" if is_late else "now"
        yield f"With this setting {who} needs {needs}, against {before} {now}."
    elif not present.trial.passed:
        yield f"This setting makes {who} fit {_place(tuning)}, with {retries}."
        yield f"It needs {needs}, against {before} now."
    else:
        now = count_of(present.trial.retries, "retry") if present.trial.retries else "no retries"
        yield f"The job already fits {_place(tuning)}, with {now}. With this setting {who} has"
        yield f"{retries} and needs {needs}, against {before} now."
    if device.verdict and device.verdict.is_tight and device.capacity:
        yield "It only just fits."
    yield f"No allocator can go below {format_size(device.floor)}."
    if device.verdict and device.verdict.coverage in ("first_steps", "partial", "late"):
        yield "The trace covers only a part of the job."


def label(candidate: Candidate, device: DeviceTuning) -> str:
    settings = candidate.conf or "default settings"
    limit = candidate.limit or UNLIMITED
    if candidate.conf and limit < UNLIMITED and not candidate.model.shell_line:
        settings = f"a pool of {format_need(limit)}"
    if candidate.change:
        is_present = candidate.conf == device.present.conf
        return candidate.change if is_present else f"{candidate.change}, with {settings}"
    return settings + (" (now)" if candidate.conf == device.present.conf else "")


def _unit(tuning: Tuning) -> tuple[str, int]:
    present = tuning.worst.present
    return (
        ("GiB", GiB)
        if (present.needs if present.can_pass else tuning.worst.floor) >= 4 * GiB
        else ("MiB", MiB)
    )


def _amount(size: int, tuning: Tuning) -> str:
    unit = _unit(tuning)[1]
    return "-" if size == UNLIMITED else f"{size / unit:,.{2 if unit == GiB else 0}f}"


def _need(size: int, tuning: Tuning) -> str:
    """Rounds up, so that the amount as printed is enough."""
    unit = _unit(tuning)[1]
    steps = 100 if unit == GiB else 1
    return _amount(size if size == UNLIMITED else round_up(size * steps, unit) // steps, tuning)


def shown_candidates(tuning: Tuning, everything: bool) -> list[Candidate]:
    device = tuning.worst
    shown = [*device.ranking, *([device.present] * (device.present not in device.ranking))]
    chosen = (device.present, device.under(tuning.conf or ""))
    few = (*device.candidates[:_SETTINGS_SHOWN], *device.changes[:_CHANGES_SHOWN], *chosen)
    return [each for each in shown if everything or each in few]


def candidate_rows(tuning: Tuning, candidates: Sequence[Candidate]) -> list[list[str]]:
    title = f"{_unit(tuning)[0]}, {tuning.worst.present.model.title}"
    rows = [["needs", "no retry", "reserved", "retries", "calls", title]]
    for each in candidates:
        trial = each.trial
        price = [
            _amount(trial.peak.reserved, tuning),
            f"{trial.retries:,}",
            f"{trial.driver_calls:,}",
        ]
        sizes = [_need(size, tuning) for size in (each.needs, each.needs_without_retries)]
        if each.is_steady is None and not each.limit and each.needs < each.needs_without_retries:
            sizes[1] = f"<={sizes[1]}"  # Only the leaders are measured closely.
        rows.append(
            [*sizes, *(price if trial.passed else ["OOM", "-", "-"]), label(each, tuning.worst)]
        )
    return rows


def about_candidates(tuning: Tuning) -> str:
    device = tuning.worst
    at = f"with {format_size(device.capacity)}" if device.capacity else "with just what each needs"
    whose = f" of {subject(tuning, device)}" if len(tuning.devices) > 1 else ""
    is_rebuilt = device.verdict is not None and device.verdict.coverage == "late"
    start = " A replay may spend calls on the memory that was there at the start." * is_rebuilt
    return f"Reserved, retries and driver calls are those{whose} {at}. Needs are rounded up.{start}"


def _candidates(tuning: Tuning, everything: bool) -> Iterator[str]:
    rows = candidate_rows(tuning, shown_candidates(tuning, everything))
    labels = [re.sub("[ ,]", rf"\g<0>{_BREAK}", printable(row[-1])) for row in rows]
    yield from _beside(table([row[:-1] for row in rows], ">>>>>"), labels)
    rest = f" --all lists {count_of(len(tuning.worst.ranking), 'candidate')}."
    yield from paragraph(about_candidates(tuning) + rest * (not everything))


def _beside(lines: Iterator[str], texts: Sequence[str]) -> Iterator[str]:
    """Add a last column, which wraps where its text allows."""
    for line, text in zip(lines, texts, strict=True):
        row = f"{line}  "
        if width() - len(row) < _NARROWEST_COLUMN:
            yield row.rstrip()
            row = " " * 4
        indent = len(row)
        for piece in text.split(_BREAK):
            if len(row) + len(piece.rstrip()) > width() and len(row) > indent:
                yield row.rstrip()
                row = " " * indent
            row += piece
        yield row.rstrip()


def rank_rows(tuning: Tuning, devices: Sequence[DeviceTuning]) -> list[list[str]]:
    rows = [[_unit(tuning)[0], "floor", "needs now", "", "at best", ""]]
    for each in devices:
        best = each.candidates[0] if tuning.conf is None else each.under(tuning.conf)
        name = printable(subject(tuning, each))
        cells = [name if len(name) <= 36 else "..." + name[-33:], _amount(each.floor, tuning)]
        for candidate in (each.present, best):
            cells += [_need(candidate.needs, tuning), "" if candidate.trial.passed else "OOM"]
        rows.append(cells)
    rows[1][-1] = f"{rows[1][-1]} worst".strip()
    return rows


def _ranks(tuning: Tuning, everything: bool) -> Iterator[str]:
    devices = tuning.devices
    if not everything and len(devices) > _RANKS_SHOWN:
        neediest = sorted(devices[1:], key=lambda each: -each.present.needs)[: _RANKS_SHOWN - 1]
        devices = (devices[0], *neediest)
    yield from table(rank_rows(tuning, devices), "<>><><")
    if more := len(tuning.devices) - len(devices):
        yield f"{more:,} more need less now; --all lists them."


def card_rows(tuning: Tuning, everything: bool) -> list[list[str]]:
    """Cards that fare alike share a row."""
    is_partial = any(each.has_recorded_oom for each in tuning.devices)
    title = (
        f"cards (each with its {name})" if (name := _by_card(tuning)) else "cards, by memory alone"
    )
    rows = [["now", "best", f"{title}, and only up to the OOM" if is_partial else title]]
    order = sorted(tuning.cards, key=lambda card: [-VERDICTS.index(word) for word in card[1:]])
    for verdicts, cards in groupby(order, key=lambda card: card[1:]):
        words = [word.replace("fits", "past") if is_partial else word for word in verdicts]
        names = [_card_name(tuning, card) for card in cards]
        is_needed = not tuning.shell_line and _by_card(tuning) and verdicts[1] != "fails"
        if not (everything or is_needed) and (more := len(names) - _CARDS_SHOWN) > 1:
            # Those nearest to the job's size matter most.
            if verdicts == ("fails", "fails"):
                names = [f"{more} smaller cards", *names[more:]]
            else:
                names = [*names[:_CARDS_SHOWN], f"and {more} larger"]
        rows.append([*words, ", ".join(names)])
    return rows


def _card_name(tuning: Tuning, card: CardVerdict) -> str:
    conf = tuning.card_confs.get(card.card) if card.best != "fails" else None
    return f"{card.card} ({conf.partition('=')[2]})" if conf else card.card


def _by_card(tuning: Tuning) -> str | None:
    """The variable whose best value differs by card."""
    return next((conf.partition("=")[0] for conf in tuning.card_confs.values()), None)


def _cards(tuning: Tuning, everything: bool) -> Iterator[str]:
    rows = card_rows(tuning, everything)
    names = [row[-1].replace(", ", f", {_BREAK}") for row in rows]
    return _beside((f"{now:<5}  {best:<5}" for now, best, _ in rows), names)
