"""What a run on the virtual GPU finds."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from allocsim._util.display import Displayed
from allocsim._util.notes import Note, as_dicts, next_step, statement
from allocsim.analysis.replay import DeviceResult, Result
from allocsim.analysis.replay.advice import about_pools
from allocsim.analysis.replay.summary import Subject, amounts_of, fits_where, summary_of
from allocsim.launch.fix.found import Fix
from allocsim.launch.search.cards import CardChoice
from allocsim.launch.search.largest import Largest
from allocsim.launch.virtual import serving
from allocsim.launch.virtual.need import Need
from allocsim.launch.virtual.rank_run import fits_of
from allocsim.launch.virtual.ranks import MOST_RANKS
from allocsim.launch.virtual.remedies import remedies
from allocsim.launch.virtual.sandbox import FileChange
from allocsim.models.gpus import known_gpus
from allocsim.run_record import BACKWARD_FILE, HostMemory, ServingInfo, Sighting, VirtualRunInfo

_HOLDERS_LISTED = 10


@dataclass(frozen=True)
class Run(Displayed):
    status: int
    """The command's, or if it succeeded the verdict's. A stop after enough steps counts as success,
    and one with a ``problem`` is 2."""
    has_failed: bool
    """The command did, or one of its processes that used the GPU."""
    result: Result | None
    """For the rank and process that failed or took most. None if none used the GPU."""
    problem: str | None
    """Why the run had to be stopped."""
    diverted: tuple[FileChange, ...]
    blocked: tuple[str, ...]
    """The uploads that were not made."""
    processes: int
    """How many of the rank's used the GPU."""
    rank: int
    ranks: tuple[Result, ...]
    """One for each rank that ran, the worst first."""
    unknown_ranks: tuple[int, ...]
    """Those that failed for another reason than memory, or were too many."""
    traces: tuple[Path, ...] = ()
    files: tuple[tuple[list[str], bytes], ...] = field(default=(), repr=False)
    """The traces, with the labels for their names, until they are saved."""
    sightings: tuple[Sighting, ...] = field(default=(), repr=False)
    is_one_rank: bool = False
    """Only this rank of several was asked for."""
    need: Need | None = None
    is_pytest: bool = False
    unlisted_hosts: tuple[str, ...] = ()
    """Those from which it wanted to read, as ``allow`` would have let it."""
    contacted: tuple[str, ...] = ()
    """The hosts, other than the hubs and the stores, that it read from before it had a result."""
    spared: tuple[str, ...] = ()
    """The signals, writes and changes that would have reached processes outside the job."""
    kept: tuple[str, ...] = ()
    """The real files that were written, such as pytest's reports. Downloads are not listed."""
    too_old: tuple[str, str] | None = None
    """The card, and the error that the job doesn't get on a newer one."""
    choice: CardChoice | None = None
    largest: Largest | None = None
    fix: Fix | None = None
    interruption: int | None = None
    """The signal that ended a search, whose answer is then the best so far."""

    @property
    def fits(self) -> bool | None:
        """None if the command failed for another reason, so that nothing can be said."""
        return fits_of(self.result, self.has_failed)

    @property
    def devices(self) -> list[tuple[Result, DeviceResult]]:
        """Each GPU that ran, the worst first, with the result of its rank."""
        found = ((result, device) for result in self.ranks for device in result.devices)
        return sorted(found, key=lambda each: (each[1].verdict.fits, each[1] is not each[0].worst))

    @property
    def virtual_run(self) -> VirtualRunInfo | None:
        return self.result.worst.trace.virtual_run if self.result else None

    @property
    def serving(self) -> ServingInfo | None:
        """How vLLM divided the card. A pipeline's cache has the tokens of its tightest stage."""
        results = [self.fullest] if self.fullest and not self.fits else self.ranks
        runs = (result.worst.trace.virtual_run for result in results)
        found = (run.serving for run in runs if run and run.serving)
        return min(found, key=lambda info: info.kv_cache_tokens or 0, default=None)

    @property
    def steps_left(self) -> int | None:
        """If its tensors keep growing: how many more such steps they have room for."""
        leak = self.result.worst.verdict.leak if self.result else None
        return leak.steps_left if leak else None

    @property
    def is_complete(self) -> bool:
        """Whether the script ran to its end, on each rank."""
        ended = all(result.is_complete for result in self.ranks)
        return bool(self.ranks) and ended and not (self.has_failed or self.unknown_ranks)

    @property
    def not_reached(self) -> tuple[str, ...]:
        """The user's own lines that the real job may run, and this run didn't."""
        return self.virtual_run.not_reached if self.virtual_run else ()

    @property
    def fullest(self) -> Result | None:
        """What shows most of the job: the run without a limit, if there was one."""
        return self.need.result if self.need else self.result

    @property
    def parts(self) -> dict[str, int]:
        """The bytes of each part, when the tensors of ``fullest`` peak."""
        return self.need.parts if self.need else self.result.parts.sizes if self.result else {}

    @property
    def summary(self) -> tuple[Note, ...]:
        """The verdict, with which the report begins."""
        if self.result is None or self.fits is None:
            return ()
        run, card = self.virtual_run, self.result.worst.verdict.card or "card"
        if run and run.serving and run.serving.is_refused:
            return (serving.refused(run.serving, card),)
        if (
            run
            and self.serving
            and self.fits
            and run.stop_reason == "ready"
            and not self.unknown_ranks
        ):
            started = serving.started(
                self.serving,
                card,
                run.gpus if run.communicators else 1,
                any(each.worst.verdict.is_tight for each in self.ranks),
            )
            left = [statement("serving.script_stopped", lines=run.not_reached)]
            return (started, *left * bool(run.not_reached))
        is_native = self.result.trace.stacks.is_native
        is_of_one = self.is_one_rank or (self.ranks[1:] and not self.fits)
        subject: Subject = f"Rank {self.rank}" if is_of_one else None
        gpus, worst = len(self.result.devices), self.result.worst.device
        subject = worst if gpus > 1 and not self.fits else subject
        notes = list(summary_of(self.result.worst, subject))
        if (
            self.is_pytest
            and self.fits
            and self.result.worst.verdict.coverage in ("whole", "no_training")
        ):
            worst_gpu = self.result.worst
            notes[0] = statement(
                "verdict.tests_fit", fits=fits_where(worst_gpu), amounts=amounts_of(worst_gpu)
            )
        if gpus > 1 and self.fits:
            notes.insert(1, statement("verdict.fullest_gpu", device=worst, gpus=gpus))
        if (ranks := self.result.worst.verdict.ranks) and run and not self.is_one_rank:
            notes.append(_ranks_note(ranks, run.gpus, bool(self.fits and self.unknown_ranks)))
        if (oom := self.result.worst.oom) and len((trace := self.result.worst.trace).ooms):
            stacks, stack = self.result.trace.stacks, int(trace.requests["stack"][trace.ooms[-1]])
            frame = stacks.call_site(stack)
            node = next((each.name for each in stacks[stack] if each.filename == BACKWARD_FILE), "")
            later = sum(end > oom.event for end in trace.step_ends)
            step = (run.steps - later if run else 0) or None
            code = "verdict.oom_call" if is_native else "verdict.oom_place"
            notes.insert(
                1,
                statement(
                    code,
                    step=step,
                    site=frame and frame.place,
                    is_backward=bool(frame) and "Backward" in node,
                ),
            )
        if (need := self.need) and not self.serving:
            room, at_least = need.capacity, need.is_lower_bound
            notes.append(
                statement(
                    "verdict.need",
                    size=need.tensors,
                    reserved=need.reserved,
                    room=room,
                    at_least=at_least,
                    is_native=is_native,
                )
            )
        run = self.fullest.worst.trace.virtual_run if self.fullest else None
        if run and run.host and run.host.offloads:
            notes.append(host_note(run.host, run.gpus if gpus == 1 and run.communicators else 1))
        if run and run.host and run.host.managed and self.fullest:
            notes.append(managed_note(run.host, self.fullest.worst, self.result.worst.capacity))
        return tuple(notes)

    @property
    def advice(self) -> tuple[Note, ...]:
        if self.result is None or self.fullest is None or self.fits is None:
            return ()
        device, need = self.result.worst, self.need
        if (info := self.serving) and not self.fits and self.virtual_run:
            free = (self.virtual_run.serving or info).free_at_start or info.total
            overrun = max(self.fullest.worst.peak.reserved - (device.capacity or 0), 0)
            return tuple(serving.remedies(info, free, overrun))
        if info:
            return ()
        notes = [] if need and device.verdict.cause != "leak" else list(self.result.advice)
        notes += about_pools(device) if need and device.verdict.cause != "leak" else ()
        if need and need.setting:
            notes.append(next_step("remedy.setting", setting=need.setting))
        if device.oom and device.verdict.cause != "leak" and (need or device.oom.is_too_big):
            notes += remedies(self.fullest, device.capacity or 0)
        if need and (need.cards or all(need.tensors > (c.capacity or 0) for c in known_gpus())):
            code = "remedy.cards" if need.cards else "remedy.no_card"
            notes.append(next_step(code, cards=need.cards, at_least=need.is_lower_bound))
        is_script = not (self.is_pytest or self.result.trace.stacks.is_native)
        if device.oom and is_script and not (self.fix or self.choice):
            notes.append(next_step("remedy.fix"))
        return tuple(notes)

    @property
    def changes(self) -> tuple[Note, ...]:
        """How the run differed from the real job: what was skipped, and what adapters did."""
        if (run := self.virtual_run) is None:
            return ()
        loops = (statement("change.shortened", **asdict(loop)) for loop in run.shortened)
        adapted = (statement(code, **figures) for code, figures in run.changes.items())
        left = [statement("change.left_loop", steps=run.steps)] * run.left_loop
        repeated = statement("change.repeated", count=run.repeated_steps, steps=run.steps)
        unpatched = (statement("change.unpatched", **asdict(each)) for each in run.unpatched)
        return (*[repeated] * bool(run.repeated_steps), *loops, *left, *adapted, *unpatched)

    def to_dict(self) -> dict[str, Any]:
        return {
            **(self.result.to_dict() if self.result else {}),
            "fits": self.fits,
            "complete": self.is_complete,
            "not_reached": list(self.not_reached),
            "notes": as_dicts((*self.summary, *self.advice, *self.changes)),
            "devices": [_device_dict(result, device) for result, device in self.devices],
            "unknown_ranks": list(self.unknown_ranks),
            "needs": self.need.to_dict() if self.need and not self.serving else None,
            "serving": self.serving and asdict(self.serving),
            "status": self.status,
            "problem": self.problem,
            "steps": self.virtual_run.steps if self.virtual_run else 0,
            "steps_left": self.steps_left,
            "diverted": [change._asdict() for change in self.diverted],
            "blocked": list(self.blocked),
            "unlisted_hosts": list(self.unlisted_hosts),
            "contacted": list(self.contacted),
            "spared": list(self.spared),
            "kept": list(self.kept),
            "traces": list(map(str, self.traces)),
            "is_too_old": self.too_old is not None,
            "max": self.largest and self.largest._asdict(),
            **(self.choice.to_dict() if self.choice else {}),
            **(self.fix.to_dict() if self.fix else {}),
        }


def host_note(host: HostMemory, ranks: int) -> Note:
    return statement(
        "verdict.host",
        peak=host.peak,
        pinned=host.pinned or None,
        ranks=ranks if ranks > 1 else None,
        total=ranks * host.peak,
    )


def managed_note(host: HostMemory, device: DeviceResult, capacity: int | None) -> Note:
    spare = max((capacity or 0) - device.peak.committed, 0)
    return statement(
        "verdict.managed", size=host.managed, paged=max(host.managed - spare, 0) or None
    )


def _device_dict(result: Result, device: DeviceResult) -> dict[str, Any]:
    run = device.trace.virtual_run
    parts = result.parts if device is result.worst else result.parts_of(device)
    by_part = parts.holders.items()
    holders = [{"part": part, **asdict(holder)} for part, found in by_part for holder in found]
    return device.to_dict() | {
        "rank": run.rank if run else 0,
        "parts": parts.sizes,
        "host": asdict(run.host) if run and run.host else None,
        "holders": sorted(holders, key=lambda holder: -holder["size"])[:_HOLDERS_LISTED],
    }


def _ranks_note(ranks: tuple[int, ...], count: int, lacks_some: bool) -> Note:
    if len(ranks) == count:
        return statement("verdict.all_ranks", count=count)
    are_many = lacks_some and count > MOST_RANKS
    return statement("verdict.ranks", ranks=tuple(map(str, ranks)), count=count, are_many=are_many)
