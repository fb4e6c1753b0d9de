"""What to do after a replay."""

from collections.abc import Iterator

from allocsim._util.notes import (
    Note,
    arithmetic,
    cause,
    next_step,
    statement,
)
from allocsim._util.sizes import GiB
from allocsim.analysis.oom import Oom
from allocsim.analysis.replay.device_result import DeviceResult
from allocsim.analysis.verdict import Verdict
from allocsim.models.ledger import Ledger

_NOTABLE_SHARE, _NOTABLE_SIZE = 0.1, GiB // 4
_NOTABLE_LOSS, _LEAST_LOSS = 0.05, 4 << 20
_AFTER_FAILURE = {
    "rejected": next_step("advice.without_rejection"),
    "spilled": next_step("advice.without_spill"),
}


def is_notable(size: int, ledger: Ledger) -> bool:
    """Whether that much idle memory is worth mentioning."""
    return size > max(_NOTABLE_SHARE * ledger.reserved, _NOTABLE_SIZE)


def about_growth(verdict: Verdict) -> Iterator[Note]:
    if verdict.fits and (leak := verdict.leak):
        left = leak.steps_left
        yield statement("advice.slow_leak", growth=leak.growth, left=left, is_firm=leak.is_firm)


def advice_for(device: DeviceResult) -> Iterator[Note]:
    ledger, verdict = device.ledger, device.verdict
    if leak := verdict.leak:
        yield from about_growth(verdict)
        yield next_step("advice.find_leak", is_firm=leak.is_firm)
        if verdict.failure == "leak" and device.trace.virtual_run and not leak.planned_steps:
            yield next_step("advice.run_to_the_end")
    if device.oom and verdict.cause != "leak":
        yield from _after_oom(device.oom, device)
    elif verdict.failure == "library":
        yield from after_library(device)
    elif verdict.failure in _AFTER_FAILURE:
        yield _AFTER_FAILURE[verdict.failure]
    elif verdict.fits and is_notable(ledger.stranded + ledger.releasable, ledger):
        yield statement("advice.idle_at_peak", idle=ledger.idle, has_events=device.trace.has_events)
        if device.trace.has_events and (setting := device.model.setting_against_fragmentation):
            yield next_step("advice.shrink_idle", setting=setting)
    lost = ledger.committed - ledger.requested
    if (
        not device.model.is_pool
        and ledger.requested
        and lost > max(_NOTABLE_LOSS * ledger.requested, _LEAST_LOSS)
    ):
        yield statement("driver.small_blocks", lost=lost, share=lost / ledger.requested)
    if verdict.fits:
        yield from device.model.remarks(device.peak, device.machine)
    if device.machine.gpu is None:
        yield next_step("advice.name_the_card")


def after_library(device: DeviceResult) -> Iterator[Note]:
    idle = int(device.timeline.releasable[-1:].sum())
    if idle > _NOTABLE_SIZE:
        yield next_step("advice.libraries_first", idle=idle)
    else:
        yield next_step("advice.no_room_for_library")


def over_reserve(device: DeviceResult) -> tuple[Note, ...]:
    """The cause and its cure, if the request was more than one segment may have."""
    oom, largest = device.oom, device.model.largest_request(device.machine)
    if not (
        device.verdict.cause == "memory_fraction" and oom and largest and oom.requested > largest
    ):
        return ()
    step = next_step("message.raise_reserve", requested=oom.requested)
    return cause("message.over_reserve", limit=largest), step


def about_pools(device: DeviceResult) -> Iterator[Note]:
    if device.oom and is_notable(device.oom.ledger.held_by_pools, device.oom.ledger):
        yield statement("advice.idle_in_pools", size=device.oom.ledger.held_by_pools)
        yield next_step("message.fewer_pools")


def _after_oom(oom: Oom, device: DeviceResult) -> Iterator[Note]:
    why, gpu = device.verdict.cause, device.machine.gpu
    if over := over_reserve(device):
        yield from over
        return
    yield from about_pools(device)
    if oom.limit is not None:
        yield arithmetic(
            "advice.needed",
            needed=oom.needed,
            limit=oom.limit,
            is_later=oom.needed > oom.ledger.requested + oom.requested,
            by_fraction=why == "memory_fraction",
        )
        if not oom.is_too_big:
            yield statement("advice.rest_is_lost")
        elif why != "memory_fraction":
            yield statement("advice.no_setting_helps")
    if not oom.is_too_big and (setting := device.model.setting_against_fragmentation):
        yield next_step("advice.try_setting", setting=setting)
    if why in ("other_process", "non_torch_memory") and gpu and gpu.capacity:
        yield next_step("advice.empty_card", card=gpu.name, capacity=gpu.capacity)
