"""Why a request failed, by the arithmetic of its message's figures."""

from collections.abc import Iterator
from typing import NamedTuple

from allocsim.explaining.message import Message
from allocsim.explaining.result import Account, Cause, Finding, Line
from allocsim.gpus import Gpu, known_gpus
from allocsim.sizes import GiB, MiB, format_size, round_up

# The most that a context and its libraries ordinarily take, with eager loading.
_USUAL_OUTSIDE = 3 * GiB // 2
# The driver refuses a request some way before its free figure reaches it.
_DRIVERS_MARGIN = 64 * MiB
# Every full card has a little idle memory. Under this share, or a few segments, is not the cause.
_MATERIAL_SHARE, _MATERIAL_SIZE = 0.02, 100 * MiB
_PRINTED_ERROR = 6 * MiB  # In a figure of two decimals of a GiB.

_SHRINK = (
    "Use less at once: a smaller batch or length, gradient checkpointing, lower precision or "
    "sharding. Or use a larger card."
)
_LOOK = "Run 'allocsim explain' on that machine while the job runs, to see who holds what."
_RECORD = "'allocsim record' captures a trace, from which 'allocsim explain' can tell more."
_NEXT_STEPS: dict[Cause, tuple[str, ...]] = {
    "too_big": (_SHRINK, "No allocator setting can help."),
    "fragmentation": (
        "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, unless it is on already. "
        "'allocsim record' and then 'allocsim tune' show beforehand which setting helps.",
    ),
    "other_process": ("Stop the other processes, or choose another GPU. " + _LOOK,),
    "non_torch_memory": (
        "Look for what allocates outside the framework: NCCL's communicators, CUDA graphs, another "
        "framework in the same process, or eager loading (CUDA_MODULE_LOADING). If the message "
        "lists no process, nvidia-smi shows whether another holds the memory.",
    ),
    "memory_fraction": ("Raise or remove the limit, or use less at once.",),
    "absurd_request": (
        "Look at the shapes on the failing line: a broadcast, an oversized input, or a size that "
        "was read from uninitialised or mismatched data.",
    ),
    "unknown": (_RECORD,),
}


class _Reason(NamedTuple):
    cause: Cause
    words: str
    arithmetic: tuple[str, ...] = ()
    next_steps: tuple[str, ...] = ()


# Messages whose wording alone settles what can be said.
_BY_WORDING = {
    "over_1eb": _Reason("absurd_request", "No card comes near that: the size is garbage."),
    "rejected": _Reason(
        "memory_fraction",
        "throw_on_cudamalloc_oom refused it without a retry, at the memory fraction.",
    ),
    "capped": _Reason("memory_fraction", "The pool has reached the most that it was allowed."),
    "garbled": _Reason("unknown", "The figures contradict each other, so the text is damaged."),
    "library": _Reason(
        "non_torch_memory", "A CUDA library, which allocates for itself, found no room."
    ),
    "host": _Reason(
        "unknown",
        "That is the host's memory, and not the GPU's.",
        next_steps=("Look at the machine's RAM, and at the shapes on the failing line.",),
    ),
    "cache": _Reason(
        "too_big",
        "The model leaves too little for the key/value cache.",
        next_steps=("Lower max_model_len, raise gpu_memory_utilization, or use more GPUs.",),
    ),
}


def diagnose(message: Message, gpu: Gpu | None = None) -> Finding:
    reason = _reason(message, gpu)
    assumptions: tuple[str, ...] = ()
    if message.process_is_guess:
        assumptions = ("One listed process is taken to be this one, seen from a container.",)
    steps = reason.next_steps or _NEXT_STEPS[reason.cause]
    if reason.cause == "fragmentation" and message.in_private_pools:
        steps = (
            f"{format_size(message.in_private_pools)} is in private pools, as of CUDA graphs, "
            "whose idle memory serves nothing else. Capture fewer graphs, or share a pool.",
            *steps,
        )
    return Finding(
        figures=message,
        cause=reason.cause,
        verdict=f"{_what_happened(message)} {reason.words}",
        arithmetic=reason.arithmetic,
        next_steps=steps,
        accounts=tuple(_account(message)),
        assumptions=assumptions,
    )


def _what_happened(m: Message) -> str:
    names = {"pytorch": "PyTorch", "cupy": "CuPy", "tensorflow": "TensorFlow", "vllm": "vLLM"}
    who = names.get(m.framework or "", (m.framework or "").upper())
    who += "" if m.rank is None else f" on rank {m.rank}"
    where = "" if m.device is None else f" on GPU {m.device}"
    if m.wording == "over_1eb":
        return f"{who} was asked for over 1 EB."
    if m.requested is None:
        return f"{who} ran out of memory{where}."
    return f"{who} could not get {format_size(m.requested)}{where}."


def _reason(m: Message, gpu: Gpu | None) -> _Reason:
    if m.wording in _BY_WORDING:
        return _BY_WORDING[m.wording]
    if m.framework == "nccl":
        return _Reason(
            "non_torch_memory",
            "It allocates outside the framework's allocator, whose cache it can't use.",
            next_steps=(
                "Set up the process groups before the model is loaded, or call "
                "empty_cache() before "
                "the first collective. Check that each rank has its own GPU.",
            ),
        )
    if m.wording == "startup":
        return _at_startup(m)
    total = m.total or (gpu.total if gpu else None)
    largest = total or max(card.total or 0 for card in known_gpus())
    if m.requested and m.requested > largest and not m.is_warning:
        card = "the whole card" if total else "the largest known card"
        return _Reason(
            "absurd_request", f"That is more than {card}, which has {format_size(largest)}."
        )
    if m.is_warning and m.limit is None:
        return _Reason(
            "unknown",
            "This is a warning: the allocator tries again, and the program may have gone on.",
            next_steps=("If the program failed, the error that follows has the figures.",),
        )
    if m.framework in ("tensorflow", "jax"):
        return _in_one_arena(m, gpu)
    if m.framework != "pytorch":
        return _in_a_pool(m, gpu)
    return _in_pytorch(m)


def _at_startup(m: Message) -> _Reason:
    if m.total is None or m.free is None:
        return _cut_short()
    used = f"{format_size(m.total - m.free)} of the card's {format_size(m.total)} was in use"
    share = f"lower gpu_memory_utilization to {m.free * 100 // max(m.total, 1) / 100} or less"
    if m.total - m.free <= _USUAL_OUTSIDE:
        words = f"Only {used}, which a context alone can take."
        return _Reason("memory_fraction", words, next_steps=(share.capitalize() + ".",))
    steps = (f"Stop the other processes, or {share}. {_LOOK}",)
    return _Reason("other_process", f"Before it started, {used}.", next_steps=steps)


def _cut_short() -> _Reason:
    return _Reason("unknown", "The message doesn't have the figures to say why.")


def _sum(what: str, held: int, requested: int, against: str, room: int) -> str:
    terms = f"{format_size(held)} {what} + {format_size(requested)} requested"
    return f"{terms} = {format_size(held + requested)}, against {format_size(room)} {against}."


def _in_one_arena(m: Message, gpu: Gpu | None) -> _Reason:
    if m.limit is not None and m.allocated is not None and m.requested is not None:
        sums = (_sum("in use", m.allocated, m.requested, "that the allocator may use", m.limit),)
        if gpu and gpu.room and m.limit < m.allocated + m.requested <= 0.9 * gpu.room:
            return _Reason(
                "memory_fraction", "The allocator's limit is well under the card's size.", sums
            )
        if m.allocated + m.requested > m.limit:
            return _Reason("too_big", "The live tensors and the request don't fit.", sums)
        steps = (
            "Try the cuda_async allocator: TF_GPU_ALLOCATOR=cuda_malloc_async, or "
            "XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async.",
        )
        return _Reason("fragmentation", "There was enough, but not in one piece.", sums, steps)
    if m.planned is None:
        return _cut_short()._replace(
            next_steps=("Include the 'Limit' and 'InUse' lines, if the log has them.",)
        )
    plan = f"The compiled program plans for {format_size(m.planned)} in all."
    if gpu and gpu.room and m.planned > gpu.room:
        return _Reason("too_big", f"{plan} The {gpu.name} has room for {format_size(gpu.room)}.")
    steps = ("Compare that with the card (--gpu). JAX takes only 75% of it by default.",)
    return _Reason("unknown", plan, next_steps=steps)


def _in_a_pool(m: Message, gpu: Gpu | None) -> _Reason:
    if m.reserved is None or m.requested is None:
        return _cut_short()
    if m.limit and m.reserved + m.requested > m.limit:
        sums = (_sum("in the pool", m.reserved, m.requested, "allowed", m.limit),)
        return _Reason("memory_fraction", "That would take the pool past its limit.", sums)
    if gpu is None or gpu.room is None:
        words = (
            f"Its pool held {format_size(m.reserved)}, and the message doesn't give the "
            "card's size."
        )
        return _Reason("unknown", words, next_steps=("Name the card with --gpu. " + _RECORD,))
    sums = (_sum("in the pool", m.reserved, m.requested, f"of room on the {gpu.name}", gpu.room),)
    if m.reserved + m.requested > gpu.room - _USUAL_OUTSIDE // 3:
        return _Reason("too_big", "The pool and the request don't fit the card.", sums, (_SHRINK,))
    return _Reason("other_process", "That should fit, so something else holds the card.", sums)


def _segment_for(size: int) -> int:
    return 2 * MiB if size <= MiB else 20 * MiB if size < 10 * MiB else round_up(size, 2 * MiB)


def _in_pytorch(m: Message) -> _Reason:
    if m.allocated is None and (m.other_process or 0) > max(
        m.process or m.total or 0, m.requested or 0
    ):
        return _Reason(
            "other_process", f"Other processes hold {format_size(m.other_process or 0)}."
        )
    if m.requested is None or m.total is None or m.free is None or m.allocated is None:
        return _cut_short()
    held = m.allocated if m.reserved is None else m.reserved
    needed = _sum("allocated", m.allocated, m.requested, "on the card", m.total)
    segment = _segment_for(m.requested)
    if m.allocated + m.requested > m.total:
        spilled = " The driver had already spilled into the host's memory." * (
            m.allocated > m.total
        )
        idle = " The idle cache is not the cause." * (
            held - m.allocated > m.requested / 4 and not spilled
        )
        return _Reason(
            "too_big", f"The live tensors and the request don't fit.{spilled}{idle}", (needed,)
        )
    has_enough = m.free >= segment + _DRIVERS_MARGIN
    if m.limit is not None and held + segment + _PRINTED_ERROR > m.limit and m.free >= segment:
        sums = (_sum("held", held, m.requested, "allowed", m.limit),)
        return _Reason(
            "memory_fraction",
            f"A memory fraction refused it, with {format_size(m.free)} free.",
            sums,
        )
    if has_enough:
        return _with_memory_to_spare(m, m.total, held, segment)
    return _on_a_full_card(m, m.total, m.free, m.allocated, max(segment - m.free, 1))


def _with_memory_to_spare(m: Message, total: int, held: int, segment: int) -> _Reason:
    free = f"{format_size(m.free or 0)} was free"
    # Some releases don't print the limit. A round share that lies just in reach gives it away.
    fraction = (held + segment + _PRINTED_ERROR) * 20 // total / 20
    if segment < total / 100 and 0 < fraction < 1 and held - _PRINTED_ERROR <= fraction * total:
        words = (
            f"{free}, and reserved memory stands at {fraction:.0%} of the card: most likely a "
            "memory fraction."
        )
        return _Reason("memory_fraction", words)
    return _Reason(
        "unknown",
        f"{free}, so the figures don't explain it.",
        next_steps=(
            "Check the host's memory, above all on Windows, and whether another process's use had "
            "just peaked. A CUDA graph's capture or a memory fraction can also refuse a request.",
        ),
    )


def _on_a_full_card(m: Message, total: int, free: int, allocated: int, short: int) -> _Reason:
    held = allocated if m.reserved is None else m.reserved
    outside = max(total - free - held, 0)
    own = None if m.process is None else m.process - held
    others = m.other_process or (0 if own is None else max(outside - own, 0))
    excess = max((outside - others if own is None else own) - _USUAL_OUTSIDE, 0)
    gains: dict[Cause, tuple[int, str]] = {
        "fragmentation": (
            held - allocated,
            "{} was reserved but unused, in pieces that could not serve it.",
        ),
        "other_process": (others, "Other processes hold {}."),
    }
    if m.reserved is None:
        gains["unknown"] = (
            excess,
            "{} more than a context lies in the driver's pool, or with other processes."
            if m.wording == "async"
            else "The message stops before it says how much of the other {} was reserved.",
        )
    elif own is None and not others and excess > held:
        gains["other_process"] = (
            excess,
            "{} more than a context is in use outside this allocator, most likely by "
            "other processes.",
        )
    else:
        gains["non_torch_memory"] = (
            excess,
            "{} more than a context is in use outside PyTorch's allocator"
            + (", by this process or by others." if own is None and not others else "."),
        )

    shortfall = (
        f"{format_size(m.requested or 0)} requested, with {format_size(free)} free: "
        f"{format_size(short)} short."
    )
    cause = max(gains, key=lambda name: gains[name][0])
    size, words = gains[cause]
    within_reach = sum(gain for gain, _ in gains.values())
    if within_reach < short or size < max(_MATERIAL_SHARE * total, _MATERIAL_SIZE):
        room = held + free
        sums = (
            shortfall,
            _sum("allocated", allocated, m.requested or 0, "that this allocator could have", room),
        )
        steps = (
            (_SHRINK, "A setting might win back the last few MiB, and no more.")
            if within_reach >= short
            else ()
        )
        return _Reason("too_big", "The card is full of live tensors.", sums, steps)
    enough = "covers that" if size >= short else "covers that only with the ledger's other lines"
    return _Reason(
        cause, words.format(format_size(size)), (shortfall, f"{format_size(size)} {enough}.")
    )


def _account(m: Message) -> Iterator[Account]:
    if m.total is None or m.free is None or m.allocated is None:
        return
    lines = [Line("+", "allocated", m.allocated, "live tensors")]
    held = m.allocated
    if m.reserved is not None:
        lines.append(Line("+", "idle", m.reserved - held, "reserved, but not allocated"))
        lines.append(Line("=", "reserved", held := m.reserved))
    if held > m.total - m.free + 4 * _PRINTED_ERROR:
        yield Account("At the failure", tuple(lines))
        return
    if m.process is not None:
        meaning = "the cache, " * (m.reserved is None) + "the context, libraries, NCCL"
        name = "not_allocated" if m.reserved is None else "outside_allocator"
        lines.append(Line("+", name, m.process - held, meaning))
        lines.append(Line("=", "nvidia_smi", held := m.process, "this process"))
    if m.other_process:
        lines.append(Line("+", "other_processes", m.other_process))
    rest = m.total - m.free - held - (m.other_process or 0)
    meaning = "" if m.process is not None else "the context, and any other process"
    if abs(rest) <= 4 * _PRINTED_ERROR:
        meaning = "within the message's rounding"
    lines += [
        Line("+", "unexplained", rest, meaning),
        Line("+", "free", m.free),
        Line("=", "total", m.total),
    ]
    yield Account("At the failure", tuple(lines))
