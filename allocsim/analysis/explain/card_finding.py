"""The finding for a card: its processes, the unlisted memory and the free memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from allocsim._util.notes import Note, next_step, phrase, statement
from allocsim._util.sizes import MiB
from allocsim._util.text import printable
from allocsim.analysis.account import Account, AccountLine
from allocsim.analysis.explain.explanation import Finding
from allocsim.analysis.explain.parsers.card_state import CardState, MigSlice, Process
from allocsim.analysis.explain.parsers.figures import MemoryFigures
from allocsim.analysis.replay.capacity import USUAL_OUTSIDE
from allocsim.analysis.verdict import MATERIAL_SHARE
from allocsim.models.gpus import Gpu

_DRIVERS_SHARE_PER_PROCESS = 10 * MiB  # Public readings show about 7.
_PROCESSES_NAMED = 4
_UNLISTED = phrase("nvidia_smi.unlisted")


def own_process(card: CardState, reserved: int, pid: int | None) -> Process | None:
    """The user's process: the one with that id, or the smallest that holds what is reserved."""
    if pid is not None:
        return next((process for process in card.processes if process.pid == pid), None)
    fitting = [p for p in card.processes if not p.is_graphics and (p.used or -1) >= reserved]
    return min(fitting, key=lambda process: process.used or 0, default=None)


def with_processes(message: MemoryFigures, card: CardState, pid: int | None) -> MemoryFigures:
    """Adds the card's processes to a message that lists none, if their figures agree."""
    if message.process or message.other_process or message.reserved is None:
        return message
    own = own_process(card, message.reserved, pid)
    if own and pid is None and (own.used or 0) > message.reserved + USUAL_OUTSIDE:
        own = None  # The one that failed has gone.
    others = _held([process for process in card.processes if process is not own])
    outside = (message.total or 0) - (message.free or 0) - message.reserved
    return replace(message, other_process=others) if 0 < others <= outside else message


def of_card(
    card: CardState, cards: Sequence[CardState], own: Process | None, gpu: Gpu | None
) -> Finding:
    """The finding for a card. ``own`` is the user's process, and ``cards`` the machine's."""
    siblings = [p for p in card.processes if p is not own and _works_elsewhere(p, card, cards)]
    others = sorted(
        (p for p in card.processes if p is not own and p not in siblings and p.used),
        key=lambda process: -(process.used or 0),
    )
    lines = [AccountLine("+", "this_process", own.used or 0, _name(own))] if own else []
    if siblings:
        label = phrase("nvidia_smi.siblings", ranks=len(siblings))
        lines.append(AccountLine("+", "sibling_contexts", _held(siblings), label))
    named = [] if own else others[:_PROCESSES_NAMED]
    for each in named:
        label = phrase("ledger.text", text=each.name)
        lines.append(AccountLine("+", f"process {each.pid or ''}".strip(), each.used or 0, label))
    if rest := others[len(named) :]:
        lines.append(
            AccountLine("+", "other_processes", _held(rest), _name(rest[0], len(rest) - 1))
        )
    unlisted = None if card.used is None else card.used - _held(card.processes)
    if unlisted is not None:
        lines.append(AccountLine("+", "unexplained", unlisted, _about_unlisted(card, unlisted)))
        lines += _above_used(card, gpu)

    free = next((line.size for line in lines if line.name == "free" and not line.is_estimate), None)
    figures = MemoryFigures(
        None,
        device=card.index,
        total=card.total,
        free=free,
        process=own.used if own else None,
        other_process=_held([*siblings, *others]) or None,
    )
    notes = list(_about_card(card, [*filter(None, [own]), *others], unlisted))
    is_unaccounted = any(note.code == "nvidia_smi.unaccounted" for note in notes)
    if is_unaccounted and (unlisted or 0) > MATERIAL_SHARE * (card.total or 0):
        notes.append(next_step("nvidia_smi.find_holder"))
    if siblings:
        notes.append(
            next_step("nvidia_smi.sibling_contexts", size=_held(siblings), device=card.index)
        )
    whole = Account(phrase("ledger.of_card", device=card.index), tuple(lines))
    slices = (_of_slice(card, mig_slice) for mig_slice in card.slices)
    return Finding(figures, None, tuple(notes), (whole, *slices))


def _name(process: Process, more: int = 0) -> Note:
    return phrase("nvidia_smi.process", name=process.name, pid=process.pid, more=more or None)


def _held(processes: Sequence[Process]) -> int:
    return sum(process.used or 0 for process in processes)


def _works_elsewhere(process: Process, card: CardState, cards: Sequence[CardState]) -> bool:
    """Whether a process has only a context on this card, and more than that on another."""
    if (
        process.is_graphics
        or process.pid is None
        or not 0 < (size := process.used or 0) <= USUAL_OUTSIDE
    ):
        return False
    elsewhere = (p for other in cards if other is not card for p in other.processes)
    return any(p.pid == process.pid and (p.used or 0) > size for p in elsewhere)


def _about_unlisted(card: CardState, unlisted: int) -> Note | None:
    """What the memory is that the card has in use beyond its listed processes."""
    if not card.lists_processes:
        return phrase("nvidia_smi.not_asked")
    if any(process.used is None for process in card.processes):
        return phrase("nvidia_smi.windows")
    users = max(len(card.processes), len(card.slices) * 2, 1)
    if 0 <= unlisted <= _DRIVERS_SHARE_PER_PROCESS * users:
        return phrase("nvidia_smi.drivers_share") if unlisted else None
    return _UNLISTED if unlisted > 0 else phrase("nvidia_smi.other_moment")


def _above_used(card: CardState, gpu: Gpu | None) -> Iterator[AccountLine]:
    """The lines from what is in use up to the card's total."""
    assert card.used is not None
    yield AccountLine("=", "used", card.used)
    if card.total is None:
        return
    rest, reserve = card.total - card.used, card.driver_reserve
    if reserve is None and card.free is not None:
        reserve = rest - card.free
    profile = gpu.figures["card"].get("driver_reserve") if gpu else None
    if reserve is None and profile is None:
        yield AccountLine("+", "free_or_reserve", rest, phrase("nvidia_smi.free_or_reserve"))
    else:
        is_guess = reserve is None
        reserve = min(profile.value, rest) if reserve is None and profile else reserve or 0
        free = rest - reserve if card.free is None else card.free
        yield AccountLine(
            "+",
            "driver_reserve",
            reserve,
            phrase("nvidia_smi.reserve_varies") if is_guess else None,
            is_guess,
        )
        yield AccountLine("+", "free", free, None, is_guess)
        if rest != reserve + free:
            yield AccountLine("+", "rounding", rest - reserve - free, phrase("nvidia_smi.rounding"))
    yield AccountLine("=", "total", card.total)


def _of_slice(card: CardState, mig_slice: MigSlice) -> Account:
    held = _held([process for process in card.processes if process.instance == mig_slice.instance])
    used, total = mig_slice.used or 0, mig_slice.total or 0
    lines = (
        AccountLine("+", "processes", held),
        AccountLine("+", "unexplained", used - held),
        AccountLine("=", "used", used),
        AccountLine("+", "free", total - used),
        AccountLine("=", "total", total),
    )
    return Account(phrase("ledger.of_mig_slice", instance=mig_slice.instance), lines)


def _about_card(
    card: CardState, processes: Sequence[Process], unlisted: int | None
) -> Iterator[Note]:
    title = phrase("nvidia_smi.card", device=card.index, name=card.name)
    if card.used is None:
        if held := _held(card.processes):
            yield statement("nvidia_smi.processes_hold", card=title, held=held)
        elif card.free is not None:
            yield statement("nvidia_smi.free", card=title, free=card.free, total=card.total or None)
        else:
            yield statement("nvidia_smi.no_figure", card=title)
            yield from [statement("nvidia_smi.unified")] * (
                card.total is None and not card.processes
            )
        return
    yield statement("nvidia_smi.in_use", card=title, used=card.used, total=card.total)
    if card.samples > 1 and (card.time or card.samples > 2):
        yield statement(
            "nvidia_smi.peak_of_samples", samples=card.samples, time=printable(card.time)
        )
    largest = max(processes, key=lambda process: process.used or 0, default=None)
    if largest and all(process.used is not None for process in card.processes):
        yield statement("nvidia_smi.holds_most", process=_name(largest), used=largest.used or 0)
    if unlisted and _about_unlisted(card, unlisted) == _UNLISTED:
        yield statement("nvidia_smi.unaccounted", size=unlisted)
    if card.slices:
        yield statement("nvidia_smi.mig", slices=len(card.slices))
