"""A run on the virtual GPU: the replay's screen, and what was kept from the user's files."""

import os
from collections.abc import Iterator
from pathlib import Path

from allocsim._util.sizes import format_size
from allocsim._util.text import count_of
from allocsim.launch.virtual import FileChange, Run
from allocsim.reports import replay
from allocsim.reports.terminal import bullets, paragraph

_CHANGES_SHOWN = 8


def report(run: Run) -> Iterator[str]:
    yield ""
    if run.fits is None or run.result is None:
        yield from paragraph(" ".join(_no_verdict(run)))
    else:
        yield from replay.report(run.result)
    if run.processes > 1:
        yield ""
        which = "failed" if run.fits is False else "took most"
        yield from paragraph(
            f"{run.processes} processes used the card. This is the one that {which}, and the "
            "others' memory is not in its figures."
        )
    shown = list(map(_change, run.diverted[:_CHANGES_SHOWN]))
    if hidden := len(run.diverted) - len(shown):
        shown.append(f"{count_of(hidden, 'more change')}, which --json lists")
    yield from bullets("Diverted, so that your files are as they were:", shown)
    yield from bullets("Not sent (--online allows connections and requests):", run.blocked)
    yield from bullets("Saved, for 'allocsim tune' and 'explain':", map(str, run.traces))


def _no_verdict(run: Run) -> Iterator[str]:
    how = "was stopped" if run.problem else f"ended with status {run.status}"
    how = how if run.status else "had a process that failed"
    yield f"No verdict: the command {how}, and not because PyTorch ran out of memory."
    if run.result:
        yield f"By then it had reserved {format_size(run.result.worst.peak.reserved)}."
        if run.virtual_run and not run.problem:
            lines = [line for lines in run.virtual_run.invented.values() for line in lines]
            if lines:
                yield f"It may have failed on a made-up value, read at {', '.join(lines)}."


def _change(change: FileChange) -> str:
    is_near = Path(change.path).is_relative_to(Path.cwd())
    return f"{change.kind} {os.path.relpath(change.path) if is_near else change.path}"
