"""The arithmetic of PyTorch's messages, which have the most figures."""

from collections.abc import Iterator

from allocsim._util.notes import (
    Note,
    arithmetic,
    cause,
    next_step,
    phrase,
    statement,
)
from allocsim._util.sizes import GiB, MiB
from allocsim.analysis.account import Account, AccountLine
from allocsim.analysis.context_lines import part_lines
from allocsim.analysis.explain.diagnosis import (
    FULL_SHARE,
    MOST_SHARE,
    SHRINK,
    TOO_FEW_FIGURES,
    Diagnosis,
    cards_of_size,
    is_nearly_full,
    sum_against,
)
from allocsim.analysis.explain.parsers.figures import MemoryFigures
from allocsim.analysis.replay.capacity import USUAL_OUTSIDE
from allocsim.analysis.verdict import MATERIAL_SHARE, Cause
from allocsim.models.gpus import Gpu

# The driver refuses a request some way before its free figure reaches it.
_DRIVERS_MARGIN, _LAST_FEW = 64 * MiB, 16 * MiB
_MATERIAL_SIZE = 100 * MiB  # A few segments.
_BRIMFUL = 0.9
_CONTEXTS_DIFFER_BY = 256 * MiB
_LITTLE_SHARE = 0.06  # Of the card. With no more to spare, the OOM is only put off.
_USUAL_SLACK = 0.03  # Of reserved memory, under any setting.
_MOST_FOR_LIBRARIES = 4 * GiB  # Several NCCL groups and CUDA graphs.
_PRINTED_ERROR = 6 * MiB  # In a figure of two decimals of a GiB.


def diagnose_pytorch(m: MemoryFigures) -> Diagnosis:
    if m.wording == "over_reserve":
        steps = (next_step("message.raise_reserve", requested=m.requested),)
        return Diagnosis("memory_fraction", cause("message.over_reserve", limit=m.limit), (), steps)
    # A pool's own allocator may have failed for want of memory like any other.
    if m.wording == "custom_allocator" and (m.free is None or m.free >= (m.requested or 0)):
        steps = (next_step("message.see_custom_allocator"),)
        return Diagnosis("unknown", cause("message.custom_allocator", free=m.free), (), steps)
    others, live = m.other_process or 0, m.live
    if m.allocated is None and others > max(m.process or m.total or 0, m.requested or 0):
        return Diagnosis("other_process", cause("message.other_processes", size=others))
    if m.total is None or m.free is None:
        why = cause("message.cut_short", live=live, total=m.total)
        is_over = bool(live and m.total and live + (m.requested or 0) > _BRIMFUL * m.total)
        if is_over or is_nearly_full(m):
            return Diagnosis("too_big", why, (), (SHRINK,))
        return Diagnosis("unknown", TOO_FEW_FIGURES if live is None else why)
    is_full = m.free < (m.requested or MATERIAL_SHARE * m.total)
    if m.allocated is None or live is None or (m.requested is None and not is_full):
        why = cause("message.holder_unknown", free=m.free, total=m.total, process=m.process)
        own = (SHRINK,) * ((m.process or 0) > FULL_SHARE * m.total)
        return Diagnosis("unknown", why if is_full else TOO_FEW_FIGURES, (), own)
    if m.requested is None:
        return _on_a_full_card(m, m.total, m.free, m.allocated, 0)
    held = m.allocated if m.reserved is None else m.reserved
    requested = m.requested  # It is the segment's size, which PyTorch asked the driver for.
    # A card that spills has nothing free.
    if _DRIVERS_MARGIN < m.free < requested and live > m.total - m.free + 4 * _PRINTED_ERROR:
        sizes = {"requested": requested, "free": m.free, "short": requested - m.free}
        sums = (arithmetic("message.shortfall", **sizes),)
        return Diagnosis("too_big", cause("message.unmapped"), sums, (SHRINK,))
    if live + m.requested > m.total:
        has_spilled = live > m.total
        has_idle = held - live > m.requested / 4 and not has_spilled
        why = cause("message.tensors_too_big", has_spilled=has_spilled, has_idle=has_idle)
        against = phrase("message.on_card")
        needed = sum_against("message.allocated", live, m.requested, against, m.total)
        is_clear = live + requested > m.total + 2 * _PRINTED_ERROR
        return Diagnosis("too_big", why, (needed,), () if is_clear else (SHRINK,))
    if m.limit is not None and held + requested + _PRINTED_ERROR > m.limit and m.free >= requested:
        needed = sum_against("message.held", held, m.requested, phrase("message.allowed"), m.limit)
        return Diagnosis(
            "memory_fraction", cause("message.fraction_refused", free=m.free), (needed,)
        )
    # The free figure is read later, and another process can move it by more than the margin.
    is_crowded = 2 * others > m.total and m.free < _LITTLE_SHARE * m.total
    is_crowded |= bool(others and m.process and m.process + others + requested > m.total)
    if m.free >= requested + _DRIVERS_MARGIN and not is_crowded:
        return _with_memory_to_spare(m.total, m.free, held, requested)
    return _on_a_full_card(m, m.total, m.free, m.allocated, requested)


def _with_memory_to_spare(total: int, free: int, held: int, requested: int) -> Diagnosis:
    # Some releases don't print the limit. If the next segment would pass a multiple of 5% of the
    # card, that is most likely it.
    fraction = (held + requested + _PRINTED_ERROR) * 20 // total / 20
    if requested < total / 100 and 0 < fraction < 1 and held - _PRINTED_ERROR <= fraction * total:
        why = cause("message.fraction_likely", free=free, fraction=fraction)
        return Diagnosis("memory_fraction", why)
    steps: tuple[Note, ...] = (next_step("message.check_host"),)
    if total - free - held > max(USUAL_OUTSIDE, total / 4):
        steps = (next_step("message.free_the_card"), SHRINK, *steps)
    elif requested > min(FULL_SHARE * free, total / 10):
        steps = (SHRINK, *steps)
    return Diagnosis("unknown", cause("message.enough_free", free=free), next_steps=steps)


def _on_a_full_card(
    m: MemoryFigures, total: int, free: int, allocated: int, requested: int
) -> Diagnosis:
    """Blames the largest share of the card that holds no tensor, if those shares cover the
    shortfall.
    """
    held = allocated if m.reserved is None else m.reserved
    outside = max(total - free - held, 0)
    own = None if m.process is None else m.process - held
    others = m.other_process or (0 if own is None else max(outside - own, 0))
    excess = max((outside - others if own is None else own) - min(USUAL_OUTSIDE, total // 2), 0)
    may_be_others = own is None and not others
    live = m.live or 0
    in_pools, elsewhere = allocated - live, held - allocated
    idle = cause("message.fragmented", size=held - live)
    if in_pools > elsewhere:
        idle = cause("message.idle_in_pools", size=held - live, in_pools=in_pools)
    shares: dict[Cause, Note] = {
        "fragmentation": idle,
        "other_process": cause(
            "message.other_processes" if m.other_process else "message.not_this_process",
            size=others,
        ),
    }
    if m.reserved is None:
        code = "message.in_drivers_pool" if m.wording == "async" else "message.reserved_unknown"
        shares["unknown"] = cause(code, size=excess)
    elif may_be_others and _is_desktop(m, total, free):
        shares["other_process"] = cause("message.desktop", size=excess)
    elif may_be_others and excess > min(held, max(_MOST_FOR_LIBRARIES, total // 10)):
        shares["other_process"] = cause("message.likely_others", size=excess)
    else:
        shares["non_torch_memory"] = cause(
            "message.outside_allocator", size=excess, may_be_others=may_be_others
        )

    short = max(requested - free, 0)
    code = "message.last_few_refused" if free < requested + _LAST_FEW else "message.free_changed"
    if free > GiB and abs(requested - free) < 2 * _PRINTED_ERROR:
        code = "message.nearly_enough"
    elif short:
        code = "message.shortfall"
    shortfall = arithmetic(
        code,
        requested=requested,
        free=free,
        short=short,
    )
    sums: tuple[Note, ...] = (shortfall,) * bool(requested)
    sizes = {name: note.figures["size"] for name, note in shares.items()}
    largest = max(sizes, key=sizes.__getitem__)
    size, is_within_reach = sizes[largest], sum(sizes.values()) >= short
    material = max(MATERIAL_SHARE * total, _MATERIAL_SIZE)
    is_slack = largest == "fragmentation" and size < _USUAL_SLACK * held
    is_slack |= largest == "non_torch_memory" and size < _CONTEXTS_DIFFER_BY
    spare = sum(sizes.values()) - short if largest == "fragmentation" else size
    is_little = (is_nearly_full(m) or largest == "fragmentation") and spare < _LITTLE_SHARE * total
    is_little |= largest == "fragmentation" and live > _BRIMFUL * total
    # The message doesn't say who holds the rest, but it does show that the job takes most.
    is_little |= (
        may_be_others and largest == "non_torch_memory" and live + requested > MOST_SHARE * total
    )
    look = (next_step("message.free_the_card"),) * (may_be_others and outside > total / 5)
    if not is_within_reach or size < material or is_slack or is_little:
        against = phrase("message.within_reach")
        needed = sum_against("message.allocated", live, requested, against, held + free)
        rest = {
            "size": held - live,
            "others": others if (m.other_process or 0) >= material else None,
        }
        steps = (SHRINK, next_step("message.little_to_win", **rest)) * (
            held - live + others >= short
        )
        steps += (next_step("message.try_expandable"),) * (held - live >= max(short, material))
        steps = steps or (SHRINK,) * (short - (held - live) < 2 * _PRINTED_ERROR)
        why = cause("message.no_room", share=(live + requested) / max(total, 1))
        if m.reserved is None:  # Then it is unknown what the allocator could have had.
            return Diagnosis("too_big", why, sums, (SHRINK,))
        return Diagnosis(
            "too_big",
            why,
            sums + (needed,) * (live + requested > held + free),
            steps,
            extra_steps=look,
        )
    sums += (arithmetic("message.covers", size=size, is_enough=size >= short),) * bool(short)
    if is_nearly_full(m):
        sums += (statement("message.nearly_full", share=live / max(total, 1)),)
    own_steps = {
        "message.desktop": next_step("message.close_programs"),
        "message.idle_in_pools": next_step("message.fewer_pools"),
    }
    if m.others_are_alike:
        own_steps[shares["other_process"].code] = next_step("message.other_ranks")
    steps = tuple(filter(None, [own_steps.get(shares[largest].code)]))
    least = max(short, material)
    second = next((name for name in sizes if name != largest and sizes[name] >= least), None)
    extra = look * (largest == "fragmentation" and second is None)
    return Diagnosis(largest, shares[largest], sums, steps, second, extra)


def _is_desktop(m: MemoryFigures, total: int, free: int) -> bool:
    """Windows reports a card's whole size, and no free memory once it is under pressure."""
    is_round = -total % GiB <= 2 * _PRINTED_ERROR
    return "windows" in m.surroundings or (is_round and free == 0 and total <= 48 * GiB)


def diagnose_mps(m: MemoryFigures) -> Diagnosis:
    """On a Mac the limit covers all that the process has on the GPU, tensors or not."""
    steps = (next_step("message.on_a_mac"),)
    if m.allocated is None or m.process is None or m.limit is None or m.requested is None:
        return Diagnosis("unknown", TOO_FEW_FIGURES, (), steps)
    sums = (
        sum_against("message.held", m.process, m.requested, phrase("message.allowed"), m.limit),
    )
    others = m.process - m.allocated
    why = cause("message.mps_limit", allocated=m.allocated, others=others)
    # By default the limit is more than the Mac's memory, so raising it is no cure.
    is_outside = others > max(m.allocated, m.requested)
    return Diagnosis("non_torch_memory" if is_outside else "too_big", why, sums, steps)


def accounts_of(m: MemoryFigures, gpu: Gpu | None) -> Iterator[Account]:
    """The ledger from the live tensors up to the card's total, as far as the message gives it."""
    if m.total is None or m.free is None or m.allocated is None:
        return
    heading, held = phrase("ledger.at_failure"), m.allocated
    live = m.live or 0
    lines = [AccountLine("+", "allocated", live, phrase("ledger.tensors"))]
    if held > live:
        lines.append(
            AccountLine("+", "held_by_pools", held - live, phrase("message.pools_meaning"))
        )
    if m.reserved is not None:
        lines.append(AccountLine("+", "idle", m.reserved - held, phrase("ledger.idle")))
        lines.append(AccountLine("=", "reserved", held := m.reserved))
    if held > m.total - m.free + 4 * _PRINTED_ERROR:
        yield Account(heading, tuple(lines))
        return
    if m.process is not None:
        if m.reserved is None:
            label = phrase("message.outside_meaning", has_idle=True)
            lines.append(AccountLine("+", "not_allocated", m.process - held, label))
        else:
            lines.append(_outside_allocator(m.process - held, m.total, gpu))
        lines.append(
            AccountLine("=", "nvidia_smi", held := m.process, phrase("ledger.this_process"))
        )
    if m.other_process:
        lines.append(AccountLine("+", "other_processes", m.other_process))
    rest = m.total - m.free - held - (m.other_process or 0)
    meaning = phrase("message.rest_meaning") if m.process is None else None
    in_gib = (m.total, m.free, m.process or held, m.other_process or 0)
    if abs(rest) <= sum(size >= GiB for size in in_gib) * GiB / 200:
        meaning = phrase("message.rounding_meaning")
    lines += [
        AccountLine("+", "unexplained", rest, meaning),
        AccountLine("+", "free", m.free),
        AccountLine("=", "total", m.total),
    ]
    yield Account(heading, tuple(lines))


def _outside_allocator(size: int, total: int, gpu: Gpu | None) -> AccountLine:
    """With the usual range on the cards of that size, and the usual parts if it is one card."""
    cards = [gpu] if gpu else cards_of_size(total)
    contexts = [each for card in cards if (each := card.context_model)]
    if not contexts:
        label = phrase("message.outside_meaning", has_idle=False)
        return AccountLine("+", "outside_allocator", size, label)
    low, high = min(c.total.low for c in contexts), max(c.total.high for c in contexts)
    has_parts = len(contexts) == 1 and size > 0
    parts = part_lines(contexts[0], contexts[0].parts_of(size)) if has_parts else ()
    label = phrase("message.usual_context", low=low, high=high)
    return AccountLine("+", "outside_allocator", size, label, parts=parts)
