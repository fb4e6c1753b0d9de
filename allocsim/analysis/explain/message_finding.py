"""The finding for an out-of-memory message: why it failed, by the arithmetic of its figures."""

from allocsim._util.notes import Note, assumption, cause, next_step, phrase, statement
from allocsim.analysis.explain.diagnosis import SHRINK, TOO_FEW_FIGURES, Diagnosis, sum_against
from allocsim.analysis.explain.explanation import Finding
from allocsim.analysis.explain.parsers.figures import MemoryFigures
from allocsim.analysis.explain.pytorch_diagnosis import accounts_of, diagnose_pytorch
from allocsim.analysis.replay.capacity import USUAL_OUTSIDE
from allocsim.analysis.verdict import Cause
from allocsim.models.gpus import Gpu, known_gpus

_NEXT_STEPS: dict[Cause, tuple[Note, ...]] = {
    "too_big": (SHRINK, next_step("advice.no_setting_helps")),
    "fragmentation": (next_step("message.try_expandable"),),
    "other_process": (next_step("message.stop_others", utilization=None),),
    "non_torch_memory": (next_step("message.look_outside"),),
    "memory_fraction": (next_step("message.raise_limit"),),
    "absurd_request": (next_step("message.check_shapes"),),
    "unknown": (next_step("message.record"),),
}

# Messages whose wording alone settles what can be said.
_BY_WORDING = {
    "over_1eb": Diagnosis("absurd_request", cause("message.garbage_size")),
    "rejected": Diagnosis("memory_fraction", cause("message.rejected")),
    "capped": Diagnosis("memory_fraction", cause("message.capped")),
    "garbled": Diagnosis("unknown", cause("message.garbled")),
    "library": Diagnosis("non_torch_memory", cause("message.library")),
    "host": Diagnosis("unknown", cause("message.host"), (), (next_step("message.check_ram"),)),
    "cache": Diagnosis(
        "too_big", cause("message.kv_cache"), (), (next_step("message.shorten_context"),)
    ),
}


def of_message(message: MemoryFigures, gpu: Gpu | None) -> Finding:
    diagnosis = _diagnose(message, gpu)
    notes = [_what_happened(message), diagnosis.why, *diagnosis.sums]
    if diagnosis.cause == "fragmentation" and message.in_private_pools:
        notes.append(next_step("message.private_pools", size=message.in_private_pools))
    notes += diagnosis.next_steps or _NEXT_STEPS[diagnosis.cause]
    if message.process_is_guess:
        notes.append(assumption("message.process_guessed"))
    return Finding(message, diagnosis.cause, tuple(notes), tuple(accounts_of(message)))


def _what_happened(m: MemoryFigures) -> Note:
    code = "message.ran_out" if m.requested is None else "message.could_not_get"
    return statement(
        "message.over_1eb" if m.wording == "over_1eb" else code,
        framework=m.framework,
        rank=m.rank,
        device=m.device,
        requested=m.requested,
    )


def _diagnose(m: MemoryFigures, gpu: Gpu | None) -> Diagnosis:
    if m.wording in _BY_WORDING:
        return _BY_WORDING[m.wording]
    if m.framework == "nccl":
        steps = (next_step("message.groups_first"),)
        return Diagnosis("non_torch_memory", cause("message.nccl"), next_steps=steps)
    if m.wording == "startup":
        return _diagnose_vllm_startup(m)
    total = m.total or (gpu.total if gpu else None)
    largest = total or max(card.total or 0 for card in known_gpus())
    if m.requested and m.requested > largest and not m.is_warning:
        why = cause("message.over_card", total=largest, is_known=bool(total))
        return Diagnosis("absurd_request", why)
    if m.is_warning and m.limit is None:
        steps = (next_step("message.see_the_error"),)
        return Diagnosis("unknown", statement("message.only_a_warning"), next_steps=steps)
    if m.framework in ("tensorflow", "jax"):
        return _diagnose_xla(m, gpu)
    return diagnose_pytorch(m) if m.framework == "pytorch" else _diagnose_pool(m, gpu)


def _diagnose_vllm_startup(m: MemoryFigures) -> Diagnosis:
    if m.total is None or m.free is None:
        return Diagnosis("unknown", TOO_FEW_FIGURES)
    used, utilization = m.total - m.free, m.free * 100 // max(m.total, 1) / 100
    if used <= USUAL_OUTSIDE:
        why = cause("message.only_a_context", used=used, total=m.total)
        step = next_step("message.lower_utilization", utilization=utilization)
        return Diagnosis("memory_fraction", why, next_steps=(step,))
    why = cause("message.in_use_at_start", used=used, total=m.total)
    step = next_step("message.stop_others", utilization=utilization)
    return Diagnosis("other_process", why, next_steps=(step,))


def _diagnose_xla(m: MemoryFigures, gpu: Gpu | None) -> Diagnosis:
    """For TensorFlow and JAX, which take one large arena and allocate within it."""
    capacity = gpu.capacity if gpu else None
    if m.limit is not None and m.allocated is not None and m.requested is not None:
        needed, against = m.allocated + m.requested, phrase("message.arena_limit")
        sums = (sum_against("message.in_use", m.allocated, m.requested, against, m.limit),)
        if capacity and m.limit < needed <= 0.9 * capacity:
            return Diagnosis("memory_fraction", cause("message.low_limit"), sums)
        if needed > m.limit:
            why = cause("message.tensors_too_big", has_spilled=False, has_idle=False)
            return Diagnosis("too_big", why, sums)
        steps = (next_step("message.try_cuda_async"),)
        return Diagnosis("fragmentation", cause("message.not_in_one_piece"), sums, steps)
    if m.planned is None:
        return Diagnosis("unknown", TOO_FEW_FIGURES, (), (next_step("message.include_limit"),))
    if gpu and capacity and m.planned > capacity:
        why = cause("message.planned", planned=m.planned, card=gpu.name, capacity=capacity)
        return Diagnosis("too_big", why)
    why = cause("message.planned", planned=m.planned, card=None, capacity=None)
    return Diagnosis("unknown", why, next_steps=(next_step("message.compare_with_card"),))


def _diagnose_pool(m: MemoryFigures, gpu: Gpu | None) -> Diagnosis:
    """For a message that gives only what a pool held, and perhaps its limit."""
    if m.reserved is None or m.requested is None:
        return Diagnosis("unknown", TOO_FEW_FIGURES)
    held = ("message.in_pool", m.reserved, m.requested)
    if m.limit and m.reserved + m.requested > m.limit:
        sums = (sum_against(*held, phrase("message.allowed"), m.limit),)
        return Diagnosis("memory_fraction", cause("message.past_pool_limit"), sums)
    if gpu is None or gpu.capacity is None:
        why = cause("message.card_unknown", reserved=m.reserved)
        return Diagnosis("unknown", why, next_steps=(next_step("message.name_the_card"),))
    sums = (sum_against(*held, phrase("message.room_on", card=gpu.name), gpu.capacity),)
    if m.reserved + m.requested > gpu.capacity - USUAL_OUTSIDE // 3:
        return Diagnosis("too_big", cause("message.pool_too_big"), sums, (SHRINK,))
    return Diagnosis("other_process", cause("message.should_fit"), sums)
