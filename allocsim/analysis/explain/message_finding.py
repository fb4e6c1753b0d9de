"""Why a request failed, by the arithmetic of its message's figures."""

from allocsim._util.sizes import format_size
from allocsim.analysis.explain.diagnosis import SHRINK, Diagnosis, cut_short, sum_against
from allocsim.analysis.explain.explanation import Cause, Finding
from allocsim.analysis.explain.parsers.figures import MemoryFigures
from allocsim.analysis.explain.pytorch_diagnosis import accounts_of, in_pytorch
from allocsim.analysis.replay.capacity import USUAL_OUTSIDE
from allocsim.models.gpus import Gpu, known_gpus

_LOOK = "Run 'allocsim explain' on that machine while the job runs, to see who holds what."
_RECORD = "'allocsim record' captures a trace, from which 'allocsim explain' can tell more."
_NEXT_STEPS: dict[Cause, tuple[str, ...]] = {
    "too_big": (SHRINK, "No allocator setting can help."),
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


# Messages whose wording alone settles what can be said.
_BY_WORDING = {
    "over_1eb": Diagnosis("absurd_request", "No card comes near that: the size is garbage."),
    "rejected": Diagnosis(
        "memory_fraction",
        "throw_on_cudamalloc_oom refused it without a retry, at the memory fraction.",
    ),
    "capped": Diagnosis("memory_fraction", "The pool has reached the most that it was allowed."),
    "garbled": Diagnosis("unknown", "The figures contradict each other, so the text is damaged."),
    "library": Diagnosis(
        "non_torch_memory", "A CUDA library, which allocates for itself, found no room."
    ),
    "host": Diagnosis(
        "unknown",
        "That is the host's memory, and not the GPU's.",
        next_steps=("Look at the machine's RAM, and at the shapes on the failing line.",),
    ),
    "cache": Diagnosis(
        "too_big",
        "The model leaves too little for the key/value cache.",
        next_steps=("Lower max_model_len, raise gpu_memory_utilization, or use more GPUs.",),
    ),
}


def diagnose(message: MemoryFigures, gpu: Gpu | None = None) -> Finding:
    diagnosis = _diagnosis_of(message, gpu)
    assumptions: tuple[str, ...] = ()
    if message.process_is_guess:
        assumptions = ("One listed process is taken to be this one, seen from a container.",)
    steps = diagnosis.next_steps or _NEXT_STEPS[diagnosis.cause]
    if diagnosis.cause == "fragmentation" and message.in_private_pools:
        steps = (
            f"{format_size(message.in_private_pools)} is in private pools, as of CUDA graphs, "
            "whose idle memory serves nothing else. Capture fewer graphs, or share a pool.",
            *steps,
        )
    return Finding(
        figures=message,
        cause=diagnosis.cause,
        verdict=f"{_what_happened(message)} {diagnosis.words}",
        arithmetic=diagnosis.arithmetic,
        next_steps=steps,
        accounts=tuple(accounts_of(message)),
        assumptions=assumptions,
    )


def _what_happened(m: MemoryFigures) -> str:
    names = {"pytorch": "PyTorch", "cupy": "CuPy", "tensorflow": "TensorFlow", "vllm": "vLLM"}
    who = names.get(m.framework or "", (m.framework or "").upper())
    who += "" if m.rank is None else f" on rank {m.rank}"
    where = "" if m.device is None else f" on GPU {m.device}"
    if m.wording == "over_1eb":
        return f"{who} was asked for over 1 EB."
    if m.requested is None:
        return f"{who} ran out of memory{where}."
    return f"{who} could not get {format_size(m.requested)}{where}."


def _diagnosis_of(m: MemoryFigures, gpu: Gpu | None) -> Diagnosis:
    if m.wording in _BY_WORDING:
        return _BY_WORDING[m.wording]
    if m.framework == "nccl":
        return Diagnosis(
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
        return Diagnosis(
            "absurd_request", f"That is more than {card}, which has {format_size(largest)}."
        )
    if m.is_warning and m.limit is None:
        return Diagnosis(
            "unknown",
            "This is a warning: the allocator tries again, and the program may have gone on.",
            next_steps=("If the program failed, the error that follows has the figures.",),
        )
    if m.framework in ("tensorflow", "jax"):
        return _in_one_arena(m, gpu)
    if m.framework != "pytorch":
        return _in_a_pool(m, gpu)
    return in_pytorch(m)


def _at_startup(m: MemoryFigures) -> Diagnosis:
    if m.total is None or m.free is None:
        return cut_short()
    used = f"{format_size(m.total - m.free)} of the card's {format_size(m.total)} was in use"
    share = f"lower gpu_memory_utilization to {m.free * 100 // max(m.total, 1) / 100} or less"
    if m.total - m.free <= USUAL_OUTSIDE:
        words = f"Only {used}, which a context alone can take."
        return Diagnosis("memory_fraction", words, next_steps=(share.capitalize() + ".",))
    steps = (f"Stop the other processes, or {share}. {_LOOK}",)
    return Diagnosis("other_process", f"Before it started, {used}.", next_steps=steps)


def _in_one_arena(m: MemoryFigures, gpu: Gpu | None) -> Diagnosis:
    if m.limit is not None and m.allocated is not None and m.requested is not None:
        sums = (
            sum_against("in use", m.allocated, m.requested, "that the allocator may use", m.limit),
        )
        if gpu and gpu.capacity and m.limit < m.allocated + m.requested <= 0.9 * gpu.capacity:
            return Diagnosis(
                "memory_fraction", "The allocator's limit is well under the card's size.", sums
            )
        if m.allocated + m.requested > m.limit:
            return Diagnosis("too_big", "The live tensors and the request don't fit.", sums)
        steps = (
            "Try the cuda_async allocator: TF_GPU_ALLOCATOR=cuda_malloc_async, or "
            "XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async.",
        )
        return Diagnosis("fragmentation", "There was enough, but not in one piece.", sums, steps)
    if m.planned is None:
        return cut_short()._replace(
            next_steps=("Include the 'Limit' and 'InUse' lines, if the log has them.",)
        )
    plan = f"The compiled program plans for {format_size(m.planned)} in all."
    if gpu and gpu.capacity and m.planned > gpu.capacity:
        return Diagnosis(
            "too_big", f"{plan} The {gpu.name} has room for {format_size(gpu.capacity)}."
        )
    steps = ("Compare that with the card (--gpu). JAX takes only 75% of it by default.",)
    return Diagnosis("unknown", plan, next_steps=steps)


def _in_a_pool(m: MemoryFigures, gpu: Gpu | None) -> Diagnosis:
    if m.reserved is None or m.requested is None:
        return cut_short()
    if m.limit and m.reserved + m.requested > m.limit:
        sums = (sum_against("in the pool", m.reserved, m.requested, "allowed", m.limit),)
        return Diagnosis("memory_fraction", "That would take the pool past its limit.", sums)
    if gpu is None or gpu.capacity is None:
        words = (
            f"Its pool held {format_size(m.reserved)}, and the message doesn't give the "
            "card's size."
        )
        return Diagnosis("unknown", words, next_steps=("Name the card with --gpu. " + _RECORD,))
    sums = (
        sum_against(
            "in the pool", m.reserved, m.requested, f"of room on the {gpu.name}", gpu.capacity
        ),
    )
    if m.reserved + m.requested > gpu.capacity - USUAL_OUTSIDE // 3:
        return Diagnosis("too_big", "The pool and the request don't fit the card.", sums, (SHRINK,))
    return Diagnosis("other_process", "That should fit, so something else holds the card.", sums)
