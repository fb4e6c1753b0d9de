"""A run on the virtual GPU: the verdict, what holds the memory, and what was changed."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from allocsim._util.notes import phrase
from allocsim._util.sizes import MiB, format_size
from allocsim._util.text import count_of, printable
from allocsim.analysis.account import AccountLine
from allocsim.analysis.replay import Result
from allocsim.launch.virtual import Run
from allocsim.launch.virtual.serving import budget_lines
from allocsim.reports import replay, search
from allocsim.reports.estimate import SMALLEST_PART
from allocsim.reports.terminal import bullets, paragraph, prose, table
from allocsim.trace.parts import IDLE

_CHANGES_SHOWN, _SITES_SHOWN, _LONGEST_SITE = 8, 4, 42
_BUDGET_LABELS = {
    "weights": phrase("serving.weights"),
    "activations": phrase("serving.activations"),
    "graphs": phrase("serving.graphs"),
    "other_tensors": phrase("serving.other_tensors"),
    "outside_pytorch": phrase("serving.outside_pytorch"),
    "kept_free": phrase("serving.kept_free"),
    "kv_cache": phrase("serving.kv_cache"),
}


def report(run: Run) -> Iterator[str]:
    yield ""
    if run.fits is None or run.result is None:
        yield from paragraph(" ".join(_no_verdict(run)))
        yield from search.card_table(run.choice)
    elif run.fix:
        yield from (*paragraph(verdict(run)), *search.fix_report(run.fix))
        if run.fix.result:
            yield from bullets("Not exact:", run.fix.result.worst.assumptions)
        elif words := prose(run.advice):
            yield from ("", *paragraph(words))
    else:
        yield from _answer(run, run.result)
    for words in about_processes(run):
        yield from ("", *paragraph(words))
    changes = [f"{change.kind} {_near(change.path)}" for change in run.diverted]
    yield from bullets("Diverted, so that your files are as they were:", _few(changes, "change"))
    yield from bullets("Kept:", _few(list(map(_near, run.kept)), "file"))
    ways = "--allow HOST allows reading from it, and --online everything"
    ways = ways if run.unlisted_hosts else "--online allows connections and requests"
    yield from bullets(f"Not sent ({ways}):", run.blocked)
    yield from bullets("Really asked, before the job had any result:", run.contacted)
    yield from bullets("Refused, so that other processes are as they were:", run.spared)
    yield from bullets("Saved, for 'allocsim tune' and 'explain':", map(str, run.traces))


def verdict(run: Run) -> str:
    words = [search.about_choice(run.choice)] if run.choice else []
    if run.largest:
        words.append(search.about_largest(run.largest, run.largest.name))
    # Until a card has been tried, the only run is one with no limit.
    if not run.choice or any(each.was_run for each in run.choice.cards):
        words.append(prose(run.summary))
    return " ".join(words + [search.INTERRUPTED] * bool(run.interruption))


def _answer(run: Run, result: Result) -> Iterator[str]:
    yield from paragraph(verdict(run))
    yield from paragraph(replay.circumstances(result, result.worst))
    yield from search.card_table(run.choice)
    yield from ("", *table(_budget_rows(run) or _part_rows(run), "<<><"))
    yield from ("", *replay.ledger(result))
    if words := prose(run.advice):
        yield from ("", *paragraph(words))
    heading = "Other ranks (--rank N shows one in full):" if run.ranks[1:] else "Other GPUs:"
    yield from bullets(heading, other_gpus(run))
    yield from bullets("Changed for this run:", map(str, run.changes))
    yield from bullets("Not exact:", result.worst.assumptions)


def about_processes(run: Run) -> Iterator[str]:
    if run.processes > 1:
        which = "failed" if run.fits is False else "took most"
        yield (
            f"{run.processes} processes used the card. This is the one that {which}, and the "
            "others' memory is not in its figures."
        )


def other_gpus(run: Run) -> list[str]:
    others = [each for _, each in run.devices if not run.result or each is not run.result.worst]
    if len(run.ranks) < 2:
        return list(map(replay.in_brief, others))
    alike: dict[str, list[int]] = {}
    for each in others:
        assert each.trace.virtual_run is not None
        alike.setdefault(replay.in_brief(each, "{}"), []).append(each.trace.virtual_run.rank)
    return [line.replace("{}", _name_of(sorted(ranks)), 1) for line, ranks in alike.items()]


def _name_of(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"Rank {ranks[0]}"
    is_range = len(ranks) == ranks[-1] - ranks[0] + 1 > 2
    return "Each of " + (f"{ranks[0]} to {ranks[-1]}" if is_range else ", ".join(map(str, ranks)))


def shown_parts(run: Run) -> Iterator[tuple[str, int, str]]:
    """Each part's name and size, and the line that holds most of it."""
    assert run.fullest is not None
    if run.fullest.trace.stacks.is_native:
        yield from _call_sites(run.fullest, run.parts)
        return
    for part, size in run.parts.items():
        if part == IDLE:
            yield "idle", size, "reserved, but not in a tensor"
        elif size >= SMALLEST_PART:
            holder = run.fullest.parts.holders[part][0]
            site, share = printable(holder.site), holder.size / size
            if package := re.search(r"-packages/([^/]+)/", holder.file or ""):
                site = f"{printable(package[1])}: {site.rpartition('/')[2]}"
            site = site if len(site) <= _LONGEST_SITE else site.partition(" in ")[0]
            yield part, size, site[-_LONGEST_SITE:] + f" ({share:.0%})" * (share < 0.995)


def _call_sites(result: Result, parts: dict[str, int]) -> Iterator[tuple[str, int, str]]:
    """A program with no framework has no such parts as weights."""
    holders = (each for found in result.parts.holders.values() for each in found)
    shown = sorted(holders, key=lambda each: -each.size)[:_SITES_SHOWN]
    for each in shown:
        yield count_of(each.blocks, "block"), each.size, printable(each.site)[-_LONGEST_SITE:]
    if rest := sum(parts.values()) - sum(each.size for each in shown):
        yield "the rest", rest, "other calls, and rounding"


def budget(run: Run) -> list[AccountLine]:
    """vLLM's, or nothing for any other job."""
    if (info := run.serving) is None or not (sizes := budget_lines(info)):
        return []
    guessed = ("outside_pytorch", "kv_cache")
    meaning = phrase("serving.budget", utilization=info.utilization, total=info.total)
    return [
        *(
            AccountLine("+", name, size, _BUDGET_LABELS[name], name in guessed)
            for name, size in sizes.items()
        ),
        AccountLine("=", "budget", sum(sizes.values()), meaning),
    ]


def _budget_rows(run: Run) -> list[tuple[str, ...]]:
    rows = [
        (
            line.sign * bool(i),
            line.name,
            "~" * line.is_estimate + f"{line.size / MiB:,.1f}",
            str(line.meaning),
        )
        for i, line in enumerate(budget(run))
    ]
    return [("", "", "MiB", "vLLM's budget"), *rows] if rows else []


def _part_rows(run: Run) -> list[tuple[str, ...]]:
    is_native = bool(run.result and run.result.trace.stacks.is_native)
    peak = "the peak" if is_native else "the tensors' peak"
    heading = f"at {peak}{', with no limit' * bool(run.need)}; most is from"
    rows = [
        ("+" * bool(i), part, f"{size / MiB:,.1f}", site)
        for i, (part, size, site) in enumerate(shown_parts(run))
    ]
    size = sum(run.parts.values())
    needed = run.need.tensors if run.need else size
    about = f"with an optional workspace; {format_size(needed)} without" if needed < size else ""
    total = f"{size / MiB:,.1f}"
    return [
        ("", "", "MiB", heading),
        *rows,
        ("=", ("requested" if is_native else "tensors") if run.need else "reserved", total, about),
    ]


def _no_verdict(run: Run) -> Iterator[str]:
    if run.is_pytest and run.status == 1 and not run.problem:
        yield "Some tests failed, as pytest reports above. None of them ran out of memory."
        return
    if run.too_old:
        card, error = run.too_old
        yield f"The {card} is too old for this job, which runs on a newer card. Its error was:"
        yield f"{error.rstrip('.')}. With --gpu any, allocsim finds the smallest card that fits."
        return
    how = "was stopped" if run.problem else f"ended with status {run.status}"
    how = how if run.status else "had a process or a thread that failed"
    who = f"rank {run.rank}" if run.rank else "the command"
    yield f"No verdict: {who} {how}, and not for lack of memory on the GPU."
    if run.blocked and not run.problem:
        yield "It may have failed on something that the run refused to send."
    if run.unlisted_hosts and not run.problem:
        options = " ".join(f"--allow {shlex.quote(host)}" for host in run.unlisted_hosts)
        yield f"If that was only a download, add {options}."
    if run.result:
        yield f"By then it had reserved {format_size(run.result.worst.peak.reserved)}."
        if run.virtual_run and not run.problem:
            lines = [line for lines in run.virtual_run.invented.values() for line in lines]
            lines = lines or list(run.virtual_run.by_values)
            if lines:
                yield f"It may have failed on a made-up value, read at {', '.join(lines)}."


def _few(items: list[str], noun: str) -> list[str]:
    hidden = len(items) - _CHANGES_SHOWN
    rest = [f"{count_of(hidden, f'more {noun}')}, which --json lists"] if hidden > 0 else []
    return items[:_CHANGES_SHOWN] + rest


def _near(path: str) -> str:
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path
