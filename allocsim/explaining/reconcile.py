"""Setting an allocator's figures against nvidia-smi's, line by line.

What is left over gets a line of its own, and is never folded into another.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median_low

from allocsim.explaining.message import Message
from allocsim.explaining.result import Account, Finding, Line
from allocsim.explaining.smi import CardState, Process, Slice
from allocsim.gpus import Gpu, known_gpus
from allocsim.sizes import GiB, MiB, format_size
from allocsim.text import count_of

_LARGEST_BARE_CONTEXT = 3 * GiB // 2
_DRIVERS_SHARE_PER_PROCESS = 10 * MiB  # Public readings show about 7.
_PROCESSES_NAMED = 4


@dataclass(frozen=True)
class Holding:
    """What an allocator held, as lines that end in a sum."""

    device: int | None
    allocated: int | None
    reserved: int | None
    lines: tuple[Line, ...]

    @classmethod
    def of(cls, device: int | None, allocated: int | None, reserved: int) -> "Holding":
        if allocated is None:
            return cls(device, None, reserved, (Line("+", "reserved", reserved),))
        lines = (
            Line("+", "allocated", allocated, "live tensors"),
            Line("+", "idle", reserved - allocated, "cache, and free space that live blocks pin"),
            Line("=", "reserved", reserved),
        )
        return cls(device, allocated, reserved, lines)

    @classmethod
    def of_tensors(cls, allocated: int) -> "Holding":
        return cls(None, allocated, None, (Line("+", "allocated", allocated, "live tensors"),))


def _mebibytes(size: int) -> str:
    return f"{size / MiB:,.0f} MiB"


def _context_bounds(gpu: Gpu | None) -> tuple[int, int, int]:
    """The least and the most for a bare context, and the most that libraries usually add."""
    contexts = list(
        filter(None, (each.context for each in ([gpu] if gpu and gpu.context else known_gpus())))
    )
    lows = [context.low for context in contexts]
    return min(lows), max(lows), median_low(context.high - context.low for context in contexts)


def of_process(
    holding: Holding, smi: int | None, gpu: Gpu | None, is_own_row: bool = False
) -> Finding:
    """From the allocator up to this process's row."""
    held = holding.lines[-1].size
    figures = Message(
        "pytorch",
        device=holding.device,
        allocated=holding.allocated,
        reserved=holding.reserved,
        process=smi,
    )
    least, most, libraries = _context_bounds(gpu)
    where = f"on the {gpu.name}" if gpu and gpu.context else "by card"
    if smi is None:
        bounds = f"{_mebibytes(held + least)} to {_mebibytes(held + most + libraries)}"
        verdict = f"{_idle(holding)}With a context, nvidia-smi would show {bounds} ({where})."
        steps: tuple[str, ...] = ("Add --nvidia-smi SIZE, or nvidia-smi's output, to compare.",)
        return Finding(
            figures,
            None,
            verdict,
            next_steps=steps,
            accounts=(Account("This process", holding.lines),),
        )

    gap = smi - held
    context = min(max(gap, 0), most)
    extra = min(max(gap - context, 0), libraries)
    rest = gap - context - extra
    bare = (
        f"{_mebibytes(most)} {where}"
        if least == most
        else f"{least // MiB:,} to {_mebibytes(most)}, {where}"
    )
    lines = (
        *holding.lines,
        Line("+", "context", context, f"bare: {bare}", True),
        Line("+", "libraries", extra, f"cuBLAS, cuDNN: up to {_mebibytes(libraries)}", True),
        Line("+", "unexplained", rest, "at least" if rest > 0 else ""),
        Line("=", "nvidia_smi", smi, "this process"),
    )
    verdict, steps = _about_gap(gap, rest, gpu, is_own_row)
    if holding.reserved is None:
        verdict = verdict.replace("is reserved", "is allocated")
        steps = ("The allocator's cache is the usual cause: add --reserved SIZE.",) * (rest > 0)
    return Finding(
        figures, None, verdict, next_steps=steps, accounts=(Account("This process", lines),)
    )


def of_row_alone(smi: int, gpu: Gpu | None) -> Finding:
    least, most, libraries = _context_bounds(gpu)
    bounds = f"{least // MiB:,} to {_mebibytes(most + libraries)}"
    verdict = (
        f"Of the {_mebibytes(smi)} in nvidia-smi, the CUDA context and its libraries take {bounds}."
    )
    steps = ("Add --reserved SIZE, from torch.cuda.memory_reserved(), to account for the rest.",)
    return Finding(Message(None, process=smi), None, verdict, next_steps=steps)


def _idle(holding: Holding) -> str:
    if holding.allocated is None or holding.reserved is None:
        return ""
    idle = format_size(holding.reserved - holding.allocated)
    return f"Of {format_size(holding.reserved)} reserved, {idle} holds no tensor. "


def _about_gap(
    gap: int, rest: int, gpu: Gpu | None, is_own_row: bool
) -> tuple[str, tuple[str, ...]]:
    if gap < 0:
        return (
            f"nvidia-smi shows {_mebibytes(-gap)} less than is reserved, which can't be "
            "so at one moment.",
            (
                "Take both figures together, for one process and one GPU. Under Windows "
                "the rest may lie in the host's memory.",
            ),
        )
    between = f"nvidia-smi shows {_mebibytes(gap)} more than is reserved."
    if rest == 0:
        return f"{between} The CUDA context and its libraries account for all of that.", ()
    steps = [
        "Kernels loaded eagerly make a context of 640 to 1,500 MiB: that is the default before "
        "torch 1.13, or with CUDA_MODULE_LOADING=EAGER."
        if gap <= 1600 * MiB
        else "",
        "NCCL takes about 0.5 GiB or more for each process group. CUDA graphs and other frameworks "
        "also allocate for themselves.",
        ""
        if is_own_row
        else (
            "If the figure is the whole card's, it includes other processes: give "
            "nvidia-smi's output."
        ),
        "" if gpu else "--gpu NAME narrows the context down.",
    ]
    explained = f"The CUDA context and its libraries account for up to {_mebibytes(gap - rest)}"
    return f"{between} {explained}, and {_mebibytes(rest)} is unexplained.", tuple(
        filter(None, steps)
    )


def own_process(card: CardState, reserved: int, pid: int | None) -> Process | None:
    """The one with that id, or else the smallest that can hold what is reserved."""
    if pid is not None:
        return next((process for process in card.processes if process.pid == pid), None)
    fitting = [p for p in card.processes if not p.is_graphics and (p.used or -1) >= reserved]
    return min(fitting, key=lambda process: process.used or 0, default=None)


def with_processes(message: Message, card: CardState, pid: int | None) -> Message:
    """A message that lists no process gets the card's, if they agree with its figures."""
    if message.process or message.other_process or message.reserved is None:
        return message
    own = own_process(card, message.reserved, pid)
    if own and pid is None and (own.used or 0) > message.reserved + _LARGEST_BARE_CONTEXT:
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
    lines = [Line("+", "this_process", own.used or 0, _name(own))] if own else []
    if siblings:
        meaning = f"{count_of(len(siblings), 'rank')} whose own GPU is another"
        lines.append(Line("+", "sibling_contexts", _held(siblings), meaning))
    named = [] if own else others[:_PROCESSES_NAMED]
    lines += [Line("+", f"process {p.pid}", p.used or 0, p.name) for p in named]
    if rest := others[len(named) :]:
        meaning = _name(rest[0]) + (f" and {len(rest) - 1:,} more" if rest[1:] else "")
        lines.append(Line("+", "other_processes", _held(rest), meaning))
    unlisted = None if card.used is None else card.used - _held(card.processes)
    if unlisted is not None:
        lines.append(Line("+", "unexplained", unlisted, _about_unlisted(card, unlisted)))
        lines += _above_used(card, gpu)

    free = next((line.size for line in lines if line.name == "free" and not line.is_estimate), None)
    figures = Message(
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
    if process.is_graphics or not 0 < (size := process.used or 0) <= _LARGEST_BARE_CONTEXT:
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


def _above_used(card: CardState, gpu: Gpu | None) -> Iterator[Line]:
    assert card.used is not None
    yield Line("=", "used", card.used)
    if card.total is None:
        return
    rest, reserve = card.total - card.used, card.driver_reserve
    if reserve is None and card.free is not None:
        reserve = rest - card.free
    profile = gpu.figures["card"].get("driver_reserve") if gpu else None
    if reserve is None and profile is None:
        yield Line("+", "free_or_reserve", rest, "free, less the driver's reserve")
    else:
        is_guess = reserve is None
        reserve = min(profile.value, rest) if reserve is None and profile else reserve or 0
        free = rest - reserve if card.free is None else card.free
        yield Line("+", "driver_reserve", reserve, "varies with the driver" * is_guess, is_guess)
        yield Line("+", "free", free, "", is_guess)
        if rest != reserve + free:
            yield Line("+", "rounding", rest - reserve - free, "of nvidia-smi's figures")
    yield Line("=", "total", card.total)


def _of_slice(card: CardState, piece: Slice) -> Account:
    held = _held([process for process in card.processes if process.instance == piece.instance])
    used, total = piece.used or 0, piece.total or 0
    lines = (
        Line("+", "processes", held),
        Line("+", "unexplained", used - held),
        Line("=", "used", used),
        Line("+", "free", total - used),
        Line("=", "total", total),
    )
    return Account(f"MIG instance {piece.instance}", lines)


def _about_card(
    card: CardState, processes: Sequence[Process], unlisted: int | None
) -> Iterator[str]:
    title = f"GPU {card.index}" + (f" ({card.name})" if card.name else "")
    if card.used is None:
        listed = f"its processes hold {_mebibytes(_held(card.processes))}"
        silent = "nvidia-smi gives no figure for what is in use"
        if card.free is not None:
            of_total = f" of {_mebibytes(card.total)}" if card.total else ""
            silent = f"{_mebibytes(card.free)}{of_total} is free"
        yield f"{title}: {listed if _held(card.processes) else silent}."
        return
    of_total = "" if card.total is None else f" of {_mebibytes(card.total)}"
    yield f"{title} has {_mebibytes(card.used)}{of_total} in use."
    if largest := max(processes, key=lambda process: process.used or 0, default=None):
        yield f"{_name(largest)} holds most, with {_mebibytes(largest.used or 0)}."
    if unlisted and _about_unlisted(card, unlisted).startswith("unlisted"):
        yield f"No listed process accounts for {_mebibytes(unlisted)}."
    if card.slices:
        yield f"It is split into {count_of(len(card.slices), 'MIG slice')}, and a job gets one."
