"""What to do about a message, as far as its reader can do it."""

import math
import re
import shlex
from collections.abc import Iterator

from allocsim._util.notes import Note, next_step
from allocsim._util.sizes import GiB, MiB
from allocsim.analysis.explain.diagnosis import (
    FULL_SHARE,
    MOST_SHARE,
    SHRINK,
    Diagnosis,
    cards_of_size,
)
from allocsim.analysis.explain.parsers.circumstances import CIRCUMSTANCES
from allocsim.analysis.explain.parsers.figures import MemoryFigures
from allocsim.analysis.explain.parsers.known_messages import KNOWN
from allocsim.analysis.places import PLACES
from allocsim.analysis.verdict import Cause
from allocsim.models.gpus import Gpu

_RECORD, _TUNE = next_step("message.record"), next_step("message.record_and_tune")
_OUTSIDE, _NO_SETTING = (
    next_step("message.look_outside", may_be_others=True),
    next_step("advice.no_setting_helps"),
)
_EXPAND = next_step("message.try_expandable")
_USUAL: dict[Cause, tuple[Note, ...]] = {
    "too_big": (SHRINK, _NO_SETTING),
    "fragmentation": (_EXPAND, _TUNE),
    "other_process": (next_step("message.stop_others", utilization=None),),
    "non_torch_memory": (_OUTSIDE,),
    "memory_fraction": (next_step("message.raise_limit"),),
    "absurd_request": (next_step("message.check_shapes"),),
    "unknown": (next_step("message.free_the_card"), SHRINK, _RECORD),
}
# What takes the place of these, in each framework's own terms.
_INSTEAD = {
    ("pytorch", next_step("message.raise_limit")): "message.raise_fraction",
    **{(name, _RECORD): "message.profile" for name in ("tensorflow", "jax", "xla")},
    ("rmm", _RECORD): "message.rmm_log",
    ("xla", SHRINK): "message.shrink_xla",
    ("rmm", SHRINK): "message.shrink_rmm",
    ("cupy", SHRINK): "message.shrink_cupy",
    ("tensorflow", SHRINK): "message.shrink_tensorflow",
    ("jax", SHRINK): "message.shrink_jax",
    ("cuda", SHRINK): "message.shrink_cuda",
    ("program", SHRINK): "message.shrink_program",
    ("onnxruntime", SHRINK): "known.ort_buffer_next",
}
_HUGE_REQUEST = {
    **dict.fromkeys(("pytorch", "rmm", "cupy"), "message.one_large_buffer"),
    **dict.fromkeys(("jax", "xla"), "message.one_large_program"),
}
_JOB_IS_AT_FAULT = ("too_big", "fragmentation", "non_torch_memory", "unknown", "absurd_request")
_ELSEWHERE = ("fragmentation", "non_torch_memory", "other_process")
# The share of the card from which a job is advised to shrink first, although that is the cause.
_TOO_LARGE_DESPITE = {
    "non_torch_memory": 0.55,
    "other_process": MOST_SHARE,
    "memory_fraction": FULL_SHARE,
}
# A request is large from this share of the card on, or this size if the card is unknown.
_LARGE_SHARE, _LARGE_SIZE = 1 / 25, 512 * MiB
_AMPLE_SHARE, _WITHOUT_RESERVE = 0.125, 0.97
_HUGE_SHARE, _HUGE_SIZE, _FEW, _MANY_STEPS = 1 / 4, 8 * GiB, 4, 10
_MAXWELL = 5  # No torch that runs on the virtual GPU has kernels for an older card.
# Where several cards have a message's size, it is most likely from one of these.
_COMMON = ("T4", "RTX 3060", "RTX 3090", "RTX 4090", "A100-40GB", "A100-80GB", "H100", "RTX A6000")


def steps_for(diagnosis: Diagnosis, m: MemoryFigures, gpu: Gpu | None) -> Iterator[Note]:
    around, entry, why = m.surroundings, KNOWN.get(m.wording), diagnosis.cause
    circumstance = CIRCUMSTANCES.get(m.circumstance or "")
    steps = diagnosis.next_steps or _USUAL[why]
    steps += _USUAL[diagnosis.second_cause][:1] if diagnosis.second_cause else ()
    steps += diagnosis.extra_steps
    if m.is_warning or (entry and entry.is_host) or (circumstance and circumstance.cause):
        yield from steps
    else:
        yield from _with_cures(steps, diagnosis, m, gpu)
    if "illegal_access" in around and m.wording != "illegal_access" and m.framework == "cuda":
        yield next_step("message.check_status")
    if "amd" in around:
        yield next_step("message.on_amd", is_shared=why in ("non_torch_memory", "other_process"))


def _with_cures(
    steps: tuple[Note, ...], diagnosis: Diagnosis, m: MemoryFigures, gpu: Gpu | None
) -> Iterator[Note]:
    """Puts the cures that the log points to among a cause's steps, in place of the stock ones."""
    entry, why = KNOWN.get(m.wording), diagnosis.cause
    is_program = m.circumstance is not None and CIRCUMSTANCES[m.circumstance].is_program
    is_large = _is_too_large_anyway(m, why)
    steps = _with_shrink(steps, m, why, is_large)
    is_at_fault = why in _JOB_IS_AT_FAULT or is_large or m.wording == "mps"
    is_at_fault &= diagnosis.why.code != "message.garbage_size"
    is_at_fault &= diagnosis.why.code != "message.enough_free" or SHRINK in steps
    cures = [] if is_program else [*_by_place(m, is_at_fault and (not entry or entry.is_certain))]
    if m.circumstance and (is_at_fault or why == "other_process"):
        cures.append(_by_circumstance(m))
    needless = (SHRINK, _RECORD) * bool(cures) + (_TUNE, _OUTSIDE) * is_program
    worded = [new for step in steps if step not in needless and (new := _for_this_program(step, m))]
    if is_at_fault and not is_program:
        cures = [*_by_size(m), *cures, *_by_progress(m)]
    yield from cures + worded if _cures_lead(m, why, is_large, is_program) else worded + cures
    is_vllm = (m.circumstance or "").startswith("vllm")
    if _is_runnable(m) and is_at_fault and (is_vllm or not is_program) and (cures or not entry):
        yield _confirmation(m, gpu, is_vllm)


def _with_shrink(
    steps: tuple[Note, ...], m: MemoryFigures, why: Cause, is_large: bool
) -> tuple[Note, ...]:
    """Puts the stock advice to use less first, last or nowhere, by the job's share of the card."""
    is_under_way = (m.requested or 0) > _LARGE_SIZE / _FEW or m.wording == "tensorflow_bare"
    if is_large or (why == "unknown" and SHRINK in steps and is_under_way):
        return (SHRINK, *(step for step in steps if step != SHRINK))
    return (*steps, SHRINK) if why in _ELSEWHERE and _need(m) > _HUGE_SHARE else steps


def _cures_lead(m: MemoryFigures, why: Cause, is_large: bool, is_program: bool) -> bool:
    """Whether the cures for the place of failure come before the cause's own steps."""
    if any(PLACES[name].is_any_cause for name in m.surroundings.places):
        return True
    if is_program and why != "other_process":
        return True
    # Before a job is under way, an error with no figures most often means a full card.
    is_bare = m.wording in ("outside_allocator", "torch_storage", "cuda_bare")
    if is_bare and (_is_setting_up(m) or "recent_torch" in m.surroundings):
        return False
    return is_large or why not in _ELSEWHERE


def _is_runnable(m: MemoryFigures) -> bool:
    """Whether the virtual GPU could run such a job."""
    is_nvidia = not ("other_device" in m.surroundings or "amd" in m.surroundings)
    return is_nvidia and m.framework == "pytorch" and m.wording not in ("mps", "torch_storage")


def _by_circumstance(m: MemoryFigures) -> Note:
    share = m.surroundings.utilization
    return next_step(
        f"circumstance.{m.circumstance}",
        utilization=share,
        left=round(m.total * (1 - share)) if m.total and share else None,
        may_be_small=(m.requested or 0) < _LARGE_SIZE / _FEW,
        may_be_large=(m.requested or _LARGE_SIZE) >= _LARGE_SIZE / _FEW,
        is_jax=m.framework != "pytorch",
    )


def _is_setting_up(m: MemoryFigures) -> bool:
    return any(PLACES[name].is_setting_up for name in m.surroundings.places)


def _share(m: MemoryFigures) -> float:
    return (m.requested or 0) / (m.total or _LARGE_SIZE / _LARGE_SHARE)


def _with_live(m: MemoryFigures, size: int | None) -> float:
    """The share of the card that the live tensors and that size take together."""
    return (m.live + (size or 0)) / m.total if m.total and m.live is not None else 0


def _need(m: MemoryFigures) -> float:
    return _with_live(m, m.requested)


def _is_too_large_anyway(m: MemoryFigures, why: Cause) -> bool:
    """Whether that cause has no cure, or the job would stay near the card's limit without it."""
    if why != "fragmentation":
        return _need(m) > _TOO_LARGE_DESPITE.get(why, math.inf)
    if m.reserved is None or m.live is None:
        return False
    is_most = _need(m) > MOST_SHARE
    spare = m.reserved - m.live + (m.free or 0) - (m.requested or 0)
    if not (m.is_before_2_1 or m.expands) and spare > _AMPLE_SHARE * (m.total or 0):
        return is_most and _share(m) > _HUGE_SHARE
    is_full = is_most and (_with_live(m, m.free) > FULL_SHARE or _share(m) > _HUGE_SHARE)
    return is_full or _has_no_settings(m) or m.live > FULL_SHARE * m.reserved


def _has_no_settings(m: MemoryFigures) -> bool:
    return m.is_before_2_1 and not (m.names_settings or "has_settings" in m.surroundings)


def _is_square(m: MemoryFigures) -> bool:
    """Whether it has the shape of a table of all pairs, which no layer's weights have."""
    shape = m.largest_buffer[1] if m.largest_buffer else m.shape
    sides = re.search(r",([0-9]{4,}),\1\]|\[([0-9]{4,}),\2,", shape or "")
    return bool(sides) and _share(m) >= _LARGE_SHARE


def _by_place(m: MemoryFigures, is_at_fault: bool) -> Iterator[Note]:
    """A small request is no fault of its operation, and no phase's cure helps one past the card."""
    is_large = m.requested is None or _share(m) >= _LARGE_SHARE
    passes_card = m.total is not None and _share(m) > 1
    is_plain = (m.wording not in KNOWN or m.wording.endswith("_bare")) and not m.circumstance
    for name in m.surroundings.places:
        place = PLACES[name]
        applies = is_at_fault and (
            is_large if place.is_operation else place.is_setting_up or not passes_card
        )
        is_in_its_terms = m.framework == "pytorch" or (place.is_for_any_framework and is_plain)
        if is_in_its_terms and (applies or place.is_any_cause):
            yield next_step(
                f"remedy.{name}",
                size=None,
                is_pretrained="pretrained" in m.surroundings,
                is_old="old_torch" in m.surroundings,
            )


def _by_size(m: MemoryFigures) -> Iterator[Note]:
    """A size can say what a tensor is, where the traceback doesn't."""
    is_named = any(not PLACES[name].is_by_input for name in m.surroundings.places)
    is_the_cause = _share(m) > 1 >= _with_live(m, 0)  # Then the verdict has said so.
    if (
        m.framework == "pytorch"
        and m.total
        and _share(m) >= _HUGE_SHARE
        and not (is_named or is_the_cause)
    ):
        yield next_step("message.one_large_tensor", share=_share(m))
    is_huge = m.total is None and (m.requested or 0) > _HUGE_SIZE
    if _is_square(m):
        yield next_step("message.square_shape")
    elif is_huge and m.framework in _HUGE_REQUEST and not (m.circumstance or is_named):
        yield next_step(_HUGE_REQUEST[m.framework])
    count, size = m.surroundings.largest_chunks or (0, 0)
    if m.limit and count * size > _HUGE_SHARE * m.limit > _LARGE_SIZE:
        code = "message.large_chunks" if count <= _FEW else "message.many_chunks"
        yield next_step(code, count=count, size=size)


def _by_progress(m: MemoryFigures) -> Iterator[Note]:
    done, length = m.surroundings.progress or (0, 0)
    if _MANY_STEPS <= done < length and not _is_setting_up(m):
        yield next_step("message.after_many_steps", done=done, length=length)


def _for_this_program(step: Note, m: MemoryFigures) -> Note | None:
    if step == SHRINK and (m.shape or "").startswith("[1,") and not _is_square(m):
        return next_step("message.shrink_one_input")
    if code := _INSTEAD.get((m.framework or "", step)):
        return next_step(code, has_shape=bool(m.shape))
    if step == _NO_SETTING and m.framework != "pytorch":  # The others can spill to the host.
        return None
    if step in (_RECORD, _TUNE) and ("other_device" in m.surroundings or m.is_before_2_1):
        return None
    if step == _OUTSIDE and "windows" in m.surroundings:
        return next_step("message.close_programs")
    if step == _OUTSIDE and m.process is not None:
        return next_step("message.look_outside", may_be_others=False)
    if step == _EXPAND and m.expands:
        return next_step("message.already_expands")
    if step == _EXPAND and "amd" in m.surroundings and not _has_no_settings(m):
        return next_step("message.try_on_rocm")
    if step == _EXPAND and _has_no_settings(m):
        return next_step("message.has_no_settings")
    if step == _EXPAND and ("windows" in m.surroundings or m.is_before_2_1):
        return next_step("message.try_max_split", on_windows="windows" in m.surroundings)
    return step


def _confirmation(m: MemoryFigures, gpu: Gpu | None, is_vllm: bool) -> Note:
    """The command that tries the job on the virtual GPU, on a card of the message's size."""
    total = m.total or 0  # Windows gives all of a card, with the driver's reserve.
    cards = cards_of_size(total) or cards_of_size(int(_WITHOUT_RESERVE * total))
    cards = [each for each in cards if each is gpu or (each.compute_capability or 0) >= _MAXWELL]
    cards = cards or ([gpu] if gpu and gpu.compute_capability else [])
    card = gpu if gpu in cards else min(cards, key=lambda c: c.name not in _COMMON, default=None)
    words = ["allocsim", "run", "--gpu", card.name if card else "CARD"]
    if is_vllm:
        script = m.surroundings.script
        words += ["--", "python", script] if script else ["--", "vllm", "serve", "MODEL"]
    elif m.surroundings.is_notebook:
        words += ["--", "NOTEBOOK.ipynb"]
    else:
        words += ["--fix", "--", "python", m.surroundings.script or "SCRIPT.py"]
    return next_step(
        "message.confirm", fixes="--fix" in words, has_size=bool(card), shell_line=shlex.join(words)
    )
