"""What a diff finds. Sizes are in bytes."""

from dataclasses import dataclass, field
from typing import Any

from allocsim._util.display import Displayed
from allocsim._util.notes import Note, as_dicts, cause, statement
from allocsim.analysis.replay import DeviceResult, Result
from allocsim.analysis.verdict import CUT_SHORT
from allocsim.trace.attribution import NO_STACK


def stops_at_oom(device: DeviceResult) -> bool:
    """Whether the trace or its replay ends at an OOM, so that the real peak is unknown."""
    return device.trace.ends_at_oom or (device.what_if and device.oom is not None)


@dataclass(frozen=True)
class SiteChange:
    site: str
    """Such as ``models/attention.py:41``, as it is after the change."""
    function: str
    before: int
    after: int
    site_before: str | None
    """None for a new line."""
    is_gone: bool = False
    stack: int = 0
    """One of its stacks in the later trace."""

    @property
    def growth(self) -> int:
        return self.after - self.before

    def to_dict(self) -> dict[str, Any]:
        names = ("site", "before", "after", "function", "site_before")
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True)
class Diff(Displayed):
    before: Result = field(repr=False)
    after: Result = field(repr=False)
    """Each has only the GPU that was compared."""
    sites: tuple[SiteChange, ...]
    """By the user's own lines. The one that grew most comes first."""
    library_sites: tuple[SiteChange, ...]
    """The same memory by the lines of libraries, where such a line allocated it."""
    positions: tuple[int, int]
    """The indices of the two timelines at which the sites are compared."""
    allowed_growth: int | None
    notes: tuple[Note, ...]
    device: int | None
    """The GPU that was compared, if there are several."""

    @property
    def growth(self) -> int:
        """Of the peak of ``figure``."""
        before, after = self._peaks
        return after - before

    @property
    def figure(self) -> str:
        """Without a pool, what the driver's chunks lose is the program's own doing."""
        return "allocated" if self.after.model.is_pool else "committed"

    @property
    def _peaks(self) -> list[int]:
        return [getattr(each.worst.peak, self.figure) for each in (self.before, self.after)]

    @property
    def is_cut_short(self) -> bool:
        """Whether the later run failed before its end, so that its peak is unknown."""
        old, new = self.before.worst.trace, self.after.worst.trace
        if stops_at_oom(self.after.worst):
            return True
        if run := new.virtual_run:
            has_trained = run.steps or not (old.virtual_run and old.virtual_run.steps)
            return not (new.is_complete or (run.was_stopped and has_trained))
        return old.is_complete and not new.is_complete and bool(new.card)

    @property
    def passes(self) -> bool:
        return self.status == 0

    @property
    def status(self) -> int:
        if self.allowed_growth is None:
            return 0
        if self.growth > self.allowed_growth or self.is_cut_short:
            return 1
        verdict = self.after.worst.verdict
        old, new = (each.worst.trace.start.reserved for each in (self.before, self.after))
        # Two traces that both begin late may cover the same steps. One alone may lack the peak.
        lacks_start = verdict.coverage == "moment" or (
            verdict.coverage == "late" and new and not old
        )
        return CUT_SHORT * bool(verdict.is_cut_short or lacks_start)

    @property
    def summary(self) -> tuple[Note, ...]:
        before, after = self._peaks
        growth, allowed = self.growth, self.allowed_growth
        code = "diff.rose" if growth > 0 else "diff.fell" if growth else "diff.same"
        share = abs(growth) / before if before else None
        figures = {"before": before, "after": after, "by": abs(growth), "share": share}
        notes = [statement(code, device=self.device, figure=self.figure, **figures)]
        if self.is_cut_short:
            notes.insert(0, cause("diff.cut_short", is_oom=self.after.worst.oom is not None))
        elif self.status == CUT_SHORT:
            verdict = self.after.worst.verdict
            steps = {"steps": verdict.steps or None, "planned": verdict.planned_steps}
            notes.append(cause("diff.within_so_far", allowed=allowed, **steps))
        elif allowed is not None:
            note, code = (statement, "diff.within") if self.passes else (cause, "diff.above")
            notes.append(note(code, allowed=allowed))
        leader = self.sites[0 if growth > 0 else -1] if self.sites else None
        if leader and leader.growth * growth > 0 and leader.site != NO_STACK:
            code = "diff.grew_most" if growth > 0 else "diff.shrank_most"
            notes.append(statement(code, site=leader.site, by=abs(leader.growth)))
        return (*notes, *(each for each in self.notes if each.kind == "statement"))

    def to_dict(self) -> dict[str, Any]:
        """What ``allocsim diff --json`` prints."""
        before, after = self.before.worst.peak, self.after.worst.peak
        return {
            "peak": {
                name: {"before": getattr(before, name), "after": getattr(after, name)}
                for name in ("allocated", "reserved")
            },
            "device": self.after.worst.device,
            "passes": self.passes,
            "allowed_growth": self.allowed_growth,
            "sites": [site.to_dict() for site in self.sites],
            "library_sites": [site.to_dict() for site in self.library_sites],
            "notes": as_dicts((*self.summary, *(n for n in self.notes if n.kind != "statement"))),
        }
