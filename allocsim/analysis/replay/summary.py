"""A verdict in words. Every command, and the page, begins with these."""

from collections.abc import Iterator

from allocsim._inject.virtual import USUAL_LENGTH
from allocsim._util.sizes import format_size, rough_size
from allocsim._util.text import count_of
from allocsim.analysis.replay.replay_result import DeviceResult, Result
from allocsim.analysis.verdict import Leak, Verdict

_CAUGHT_SHOWN = 3


def headline(result: Result, device: DeviceResult) -> str:
    subject, verdict = result.subject(device), device.verdict
    if not verdict.fits:
        return why_not(subject, verdict, device.what_if)
    amounts, device_trace = amounts_of(result, device), device.trace
    if verdict.coverage == "moment" and not device.what_if:
        return f"{subject} had {amounts} when the snapshot was taken."
    if verdict.coverage == "to_oom" and device.capacity is not None:
        where = f" on an empty {verdict.card}" if device.machine.capacity_range else ""
        rest = (
            "The recording ends there"
            if device_trace.ends_at_oom
            else "It would then go another way"
        )
        return (
            f"{subject} gets past its recorded OOM{where}, with {amounts}. {rest}, so the whole "
            "job may need more."
        )
    if device.capacity is None:
        return f"{subject} peaks at {amounts}; its tensors need {format_size(device_trace.peak_requested)}."
    fits = fits_where(device, _how_far(device))
    if verdict.coverage == "no_training":
        return f"The script ended with no training step on the GPU. What it did {fits}: {amounts}."
    if verdict.coverage == "whole" and device_trace.virtual_run:
        return f"The whole job {fits}: {amounts}."
    return f"{subject} {fits}: {amounts}."


def amounts_of(result: Result, device: DeviceResult) -> str:
    amounts = f"{format_size(device.peak.reserved)} reserved"
    if result.model.name != "torch":
        amounts = f"{format_size(device.peak.committed)} committed"
    if device.nvidia_smi:
        amounts += f", about {rough_size(device.nvidia_smi.expected)} in nvidia-smi"
    return amounts


def fits_where(device: DeviceResult, how_far: str = "") -> str:
    """Such as ``only just fits the T4``."""
    words = f"{'only just ' * device.is_tight}fits {place_of(device.verdict, device.capacity)}"
    falls_back = bool(device.verdict.fallbacks and device.what_if)
    return words + how_far + ", if cuDNN falls back on a slower plan" * falls_back


def place_of(verdict: Verdict, capacity: int | None) -> str:
    return f"the {verdict.card}" if verdict.card else f"in {format_size(capacity or 0)}"


def _how_far(device: DeviceResult) -> str:
    coverage, virtual_run = device.verdict.coverage, device.trace.virtual_run
    if virtual_run and coverage == "first_steps":
        return " for its first " + (
            "step" if virtual_run.steps == 1 else f"{virtual_run.steps:,} steps"
        )
    if virtual_run and coverage not in ("whole", "no_training"):
        return " as far as it ran"
    return " in the part that was recorded" if coverage in ("late", "moment") else ""


def why_not(subject: str, verdict: Verdict, what_if: bool) -> str:
    return " ".join(_sentences(subject, verdict, "runs" if what_if else "ran"))


def _sentences(subject: str, verdict: Verdict, ran: str) -> Iterator[str]:
    oom, leak, place = verdict.oom, verdict.leak, place_of(verdict, verdict.limit)
    if oom:
        when = f"at event {oom.event:,}" if oom.event >= 0 else "before it starts"
        asked, live = format_size(oom.requested), format_size(oom.ledger.requested)
        yield f"{subject} {ran} out of memory {when}, asking for {asked} with {live} live."
        yield from about_caught(verdict)
        if leak:
            yield f"It {grows(leak)}."
    elif verdict.failure == "rejected":
        yield f"{subject} ran out of memory: throw_on_cudamalloc_oom refused a request."
        yield "PyTorch doesn't record its size, so no replay can show that it fits."
    elif verdict.failure == "nccl":
        yield f"{subject} ran out of memory: NCCL found no room for a process group."
    elif verdict.failure == "spilled":
        yield f"{subject} does not fit {place}: it reserved more than the card has."
        yield "Under WSL2 and Windows the rest spills into the host's memory, which is far slower."
    elif leak:
        within = count_of(leak.steps_left + 1, "more step")
        yield f"{subject} does not fit {place}: it {grows(leak)}, and runs out within {within}."
        if leak.planned_steps:
            yield f"That is after {leak.steps:,} of its {leak.planned_steps:,} steps."
        else:
            yield f"Its length is unknown, so it is taken to have {USUAL_LENGTH:,} steps."


def grows(leak: Leak) -> str:
    return f"grows by {format_size(leak.per_step)} a step" + f" at {leak.site}" * bool(leak.site)


def about_caught(verdict: Verdict) -> Iterator[str]:
    earlier = [oom for oom in verdict.caught if oom is not verdict.oom]
    if len(earlier) < len(verdict.caught):
        yield "The script catches that error and goes on."
    if earlier:
        sizes = [format_size(oom.requested) for oom in earlier[:_CAUGHT_SHOWN]]
        listed = ", ".join(sizes) + ", ..." * (len(earlier) > _CAUGHT_SHOWN)
        yield f"It caught {count_of(len(earlier), 'earlier OOM')} ({listed})."
