"""The arithmetic of PyTorch's messages, which have the most figures."""

from collections.abc import Iterator

from allocsim._util.sizes import MiB, format_size, round_up
from allocsim.analysis.explain.diagnosis import SHRINK, Diagnosis, cut_short, sum_against
from allocsim.analysis.explain.explanation import Account, AccountLine, Cause
from allocsim.analysis.explain.parsers.figures import MemoryFigures
from allocsim.analysis.replay.capacity import USUAL_OUTSIDE
from allocsim.analysis.verdict import MATERIAL_SHARE

# The driver refuses a request some way before its free figure reaches it.
_DRIVERS_MARGIN = 64 * MiB
_MATERIAL_SIZE = 100 * MiB  # A few segments.
_PRINTED_ERROR = 6 * MiB  # In a figure of two decimals of a GiB.


def _segment_for(size: int) -> int:
    return 2 * MiB if size <= MiB else 20 * MiB if size < 10 * MiB else round_up(size, 2 * MiB)


def in_pytorch(m: MemoryFigures) -> Diagnosis:
    if m.allocated is None and (m.other_process or 0) > max(
        m.process or m.total or 0, m.requested or 0
    ):
        return Diagnosis(
            "other_process", f"Other processes hold {format_size(m.other_process or 0)}."
        )
    if m.requested is None or m.total is None or m.free is None or m.allocated is None:
        return cut_short()
    held = m.allocated if m.reserved is None else m.reserved
    needed = sum_against("allocated", m.allocated, m.requested, "on the card", m.total)
    segment = _segment_for(m.requested)
    if m.allocated + m.requested > m.total:
        spilled = " The driver had already spilled into the host's memory." * (
            m.allocated > m.total
        )
        idle = " The idle cache is not the cause." * (
            held - m.allocated > m.requested / 4 and not spilled
        )
        return Diagnosis(
            "too_big", f"The live tensors and the request don't fit.{spilled}{idle}", (needed,)
        )
    has_enough = m.free >= segment + _DRIVERS_MARGIN
    if m.limit is not None and held + segment + _PRINTED_ERROR > m.limit and m.free >= segment:
        sums = (sum_against("held", held, m.requested, "allowed", m.limit),)
        return Diagnosis(
            "memory_fraction",
            f"A memory fraction refused it, with {format_size(m.free)} free.",
            sums,
        )
    if has_enough:
        return _with_memory_to_spare(m, m.total, held, segment)
    return _on_a_full_card(m, m.total, m.free, m.allocated, max(segment - m.free, 1))


def _with_memory_to_spare(m: MemoryFigures, total: int, held: int, segment: int) -> Diagnosis:
    free = f"{format_size(m.free or 0)} was free"
    # Some releases don't print the limit. A round share that lies just in reach gives it away.
    fraction = (held + segment + _PRINTED_ERROR) * 20 // total / 20
    if segment < total / 100 and 0 < fraction < 1 and held - _PRINTED_ERROR <= fraction * total:
        words = (
            f"{free}, and reserved memory stands at {fraction:.0%} of the card: most likely a "
            "memory fraction."
        )
        return Diagnosis("memory_fraction", words)
    return Diagnosis(
        "unknown",
        f"{free}, so the figures don't explain it.",
        next_steps=(
            "Check the host's memory, above all on Windows, and whether another process's use had "
            "just peaked. A CUDA graph's capture or a memory fraction can also refuse a request.",
        ),
    )


def _on_a_full_card(
    m: MemoryFigures, total: int, free: int, allocated: int, short: int
) -> Diagnosis:
    held = allocated if m.reserved is None else m.reserved
    outside = max(total - free - held, 0)
    own = None if m.process is None else m.process - held
    others = m.other_process or (0 if own is None else max(outside - own, 0))
    excess = max((outside - others if own is None else own) - USUAL_OUTSIDE, 0)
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
    if within_reach < short or size < max(MATERIAL_SHARE * total, _MATERIAL_SIZE):
        capacity = held + free
        sums = (
            shortfall,
            sum_against(
                "allocated", allocated, m.requested or 0, "that this allocator could have", capacity
            ),
        )
        steps = (
            (SHRINK, "A setting might win back the last few MiB, and no more.")
            if within_reach >= short
            else ()
        )
        return Diagnosis("too_big", "The card is full of live tensors.", sums, steps)
    enough = "covers that" if size >= short else "covers that only with the ledger's other lines"
    return Diagnosis(
        cause, words.format(format_size(size)), (shortfall, f"{format_size(size)} {enough}.")
    )


def accounts_of(m: MemoryFigures) -> Iterator[Account]:
    if m.total is None or m.free is None or m.allocated is None:
        return
    lines = [AccountLine("+", "allocated", m.allocated, "live tensors")]
    held = m.allocated
    if m.reserved is not None:
        lines.append(AccountLine("+", "idle", m.reserved - held, "reserved, but not allocated"))
        lines.append(AccountLine("=", "reserved", held := m.reserved))
    if held > m.total - m.free + 4 * _PRINTED_ERROR:
        yield Account("At the failure", tuple(lines))
        return
    if m.process is not None:
        meaning = "the cache, " * (m.reserved is None) + "the context, libraries, NCCL"
        name = "not_allocated" if m.reserved is None else "outside_allocator"
        lines.append(AccountLine("+", name, m.process - held, meaning))
        lines.append(AccountLine("=", "nvidia_smi", held := m.process, "this process"))
    if m.other_process:
        lines.append(AccountLine("+", "other_processes", m.other_process))
    rest = m.total - m.free - held - (m.other_process or 0)
    meaning = "" if m.process is not None else "the context, and any other process"
    if abs(rest) <= 4 * _PRINTED_ERROR:
        meaning = "within the message's rounding"
    lines += [
        AccountLine("+", "unexplained", rest, meaning),
        AccountLine("+", "free", m.free),
        AccountLine("=", "total", m.total),
    ]
    yield Account("At the failure", tuple(lines))
