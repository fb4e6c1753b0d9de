"""From a card's processes up to its total. What is left over gets its own line."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from allocsim._util.sizes import MiB, format_size, mebibytes
from allocsim._util.text import count_of
from allocsim.analysis.explain.explanation import Account, AccountLine, Finding
from allocsim.analysis.explain.parsers.card_state import CardState, MigSlice, Process
from allocsim.analysis.explain.parsers.figures import MemoryFigures
from allocsim.analysis.replay.capacity import USUAL_OUTSIDE
from allocsim.models.gpus import Gpu

_DRIVERS_SHARE_PER_PROCESS = 10 * MiB  # Public readings show about 7.
_PROCESSES_NAMED = 4


def own_process(card: CardState, reserved: int, pid: int | None) -> Process | None:
    """The one with that id, or else the smallest that can hold what is reserved."""
    if pid is not None:
        return next((process for process in card.processes if process.pid == pid), None)
    fitting = [p for p in card.processes if not p.is_graphics and (p.used or -1) >= reserved]
    return min(fitting, key=lambda process: process.used or 0, default=None)


def with_processes(message: MemoryFigures, card: CardState, pid: int | None) -> MemoryFigures:
    """A message that lists no process gets the card's, if they agree with its figures."""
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
    """From the processes up to the card's total."""
    siblings = [p for p in card.processes if p is not own and _works_elsewhere(p, card, cards)]
    others = sorted(
        (p for p in card.processes if p is not own and p not in siblings and p.used),
        key=lambda process: -(process.used or 0),
    )
    lines = [AccountLine("+", "this_process", own.used or 0, _name(own))] if own else []
    if siblings:
        meaning = f"{count_of(len(siblings), 'rank')} whose own GPU is another"
        lines.append(AccountLine("+", "sibling_contexts", _held(siblings), meaning))
    named = [] if own else others[:_PROCESSES_NAMED]
    lines += [AccountLine("+", f"process {p.pid}", p.used or 0, p.name) for p in named]
    if rest := others[len(named) :]:
        meaning = _name(rest[0]) + (f" and {len(rest) - 1:,} more" if rest[1:] else "")
        lines.append(AccountLine("+", "other_processes", _held(rest), meaning))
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
    steps = []
    if siblings:
        steps.append(
            f"Other ranks' contexts take {format_size(_held(siblings))} of GPU {card.index}. Call "
            "torch.cuda.set_device() before any other use of CUDA, and give torch.load a "
            "map_location."
        )
    return Finding(
        figures,
        None,
        " ".join(_about_card(card, [*filter(None, [own]), *others], unlisted)),
        next_steps=tuple(steps),
        accounts=(
            Account(f"GPU {card.index}", tuple(lines)),
            *(_of_slice(card, piece) for piece in card.slices),
        ),
    )


def _name(process: Process) -> str:
    return f"{process.name or 'pid'} ({process.pid})"


def _held(processes: Sequence[Process]) -> int:
    return sum(process.used or 0 for process in processes)


def _works_elsewhere(process: Process, card: CardState, cards: Sequence[CardState]) -> bool:
    if process.is_graphics or not 0 < (size := process.used or 0) <= USUAL_OUTSIDE:
        return False
    elsewhere = (p for other in cards if other is not card for p in other.processes)
    return any(p.pid == process.pid and (p.used or 0) > size for p in elsewhere)


def _about_unlisted(card: CardState, unlisted: int) -> str:
    if any(process.used is None for process in card.processes):
        return "Windows gives no figure by process"
    if (
        0
        <= unlisted
        <= _DRIVERS_SHARE_PER_PROCESS * max(len(card.processes), len(card.slices) * 2, 1)
    ):
        return "the driver keeps a few MiB more" if unlisted else ""
    return "unlisted: in a container, or a display" if unlisted > 0 else "read at another moment"


def _above_used(card: CardState, gpu: Gpu | None) -> Iterator[AccountLine]:
    assert card.used is not None
    yield AccountLine("=", "used", card.used)
    if card.total is None:
        return
    rest, reserve = card.total - card.used, card.driver_reserve
    if reserve is None and card.free is not None:
        reserve = rest - card.free
    profile = gpu.figures["card"].get("driver_reserve") if gpu else None
    if reserve is None and profile is None:
        yield AccountLine("+", "free_or_reserve", rest, "free, less the driver's reserve")
    else:
        is_guess = reserve is None
        reserve = min(profile.value, rest) if reserve is None and profile else reserve or 0
        free = rest - reserve if card.free is None else card.free
        yield AccountLine(
            "+", "driver_reserve", reserve, "varies with the driver" * is_guess, is_guess
        )
        yield AccountLine("+", "free", free, "", is_guess)
        if rest != reserve + free:
            yield AccountLine("+", "rounding", rest - reserve - free, "of nvidia-smi's figures")
    yield AccountLine("=", "total", card.total)


def _of_slice(card: CardState, piece: MigSlice) -> Account:
    held = _held([process for process in card.processes if process.instance == piece.instance])
    used, total = piece.used or 0, piece.total or 0
    lines = (
        AccountLine("+", "processes", held),
        AccountLine("+", "unexplained", used - held),
        AccountLine("=", "used", used),
        AccountLine("+", "free", total - used),
        AccountLine("=", "total", total),
    )
    return Account(f"MIG instance {piece.instance}", lines)


def _about_card(
    card: CardState, processes: Sequence[Process], unlisted: int | None
) -> Iterator[str]:
    title = f"GPU {card.index}" + (f" ({card.name})" if card.name else "")
    if card.used is None:
        listed = f"its processes hold {mebibytes(_held(card.processes))}"
        silent = "nvidia-smi gives no figure for what is in use"
        if card.free is not None:
            of_total = f" of {mebibytes(card.total)}" if card.total else ""
            silent = f"{mebibytes(card.free)}{of_total} is free"
        yield f"{title}: {listed if _held(card.processes) else silent}."
        return
    of_total = "" if card.total is None else f" of {mebibytes(card.total)}"
    yield f"{title} has {mebibytes(card.used)}{of_total} in use."
    if largest := max(processes, key=lambda process: process.used or 0, default=None):
        yield f"{_name(largest)} holds most, with {mebibytes(largest.used or 0)}."
    if unlisted and _about_unlisted(card, unlisted).startswith("unlisted"):
        yield f"No listed process accounts for {mebibytes(unlisted)}."
    if card.slices:
        yield f"It is split into {count_of(len(card.slices), 'MIG slice')}, and a job gets one."
