"""What each block is for, by the stacks that allocated it and that freed it."""

import re
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from allocsim._core import Op
from allocsim.run_record import BACKWARD_FILE
from allocsim.trace.attribution import Holder, holders_of, is_cublas_workspace, live_blocks
from allocsim.trace.requests import DeviceTrace
from allocsim.trace.rows import Rows
from allocsim.trace.stacks import Frame, Stacks

PARTS = (
    *("weights", "gradients", "optimizer_state", "activations"),
    *("temporaries", "communication", "kv_cache"),
)
IDLE = "cache"
"""The key of what is reserved and holds no tensor. Reports call it idle."""

Phase = Literal["load", "forward", "loss", "backward", "step", "other", "never"]

_COMMUNICATING = re.compile(
    r"torch/(distributed/(?!pipelining/_backward)|nn/parallel/)|deepspeed/(runtime/zero|comm)/"
)
# FSDP makes its buffers from inside these.
_PLUMBING = re.compile(r"torch/(_ops|_tensor|_compile|utils/_|_dynamo/eval_frame|_library/)")
_RECOMPUTING = re.compile(r"torch/utils/checkpoint\.py|activation_checkpointing/")
_CACHING = re.compile(r"transformers/cache_utils\.py")
_LOSS = re.compile(r"cross_entropy|\w+_loss|\w+Loss|loss_function")
_LOADING = re.compile(
    r"_apply|from_pretrained|_?from_config|__init__|_materialize_copy|load_state_dict|fully_shard"
    r"|get_peft_model|prepare_model_for_kbit_training|load_file|prepared"
)
_CLOSURES = ("closure", "training_step")


@dataclass(frozen=True)
class Parts:
    """The live tensors at their peak."""

    sizes: dict[str, int]
    """With ``IDLE`` they add up to the peak of reserved memory."""
    holders: dict[str, list[Holder]]
    """For each part, its call sites, largest first."""


def find_parts(device_trace: DeviceTrace, stacks: Stacks, reserved: int) -> Parts:
    requests, live = device_trace.requests, device_trace.live_after_each_request
    peak = requests[live.argmax()] if len(live) else None
    blocks = live_blocks(device_trace, -1 if peak is None else int(peak["event"]))
    is_loading = peak is not None and _phase(_python(stacks, int(peak["stack"]))) == "load"
    parts = parts_of(blocks, device_trace, stacks, is_loading)
    by_part = {part: blocks[parts == number] for number, part in enumerate(PARTS)}
    sizes = {part: int(own["size"].sum()) for part, own in by_part.items()}
    # Under a trainer the user's own line is the same for all but the weights.
    holders = {part: holders_of(own, stacks, part != "weights") for part, own in by_part.items()}
    return Parts(sizes | {IDLE: reserved - sum(sizes.values())}, holders)


def parts_of(
    blocks: Rows, device_trace: DeviceTrace, stacks: Stacks, is_loading: bool = False
) -> NDArray[np.intp]:
    """For each block, an index of ``PARTS``. ``is_loading`` says that the model is being loaded."""
    frees = device_trace.requests[device_trace.is_free]
    freed_by = dict(frees[np.isin(frees["block"], blocks["block"])][["block", "stack"]].tolist())
    labels, frames = _labels(device_trace), cache(partial(_python, stacks))
    phase, is_cut = cache(lambda stack: _phase(frames(stack))), device_trace.ends_at_oom

    @cache
    def part_of(stack: int, freeing_stack: int | None, label: str | None) -> int:
        freed = "never" if freeing_stack is None else phase(freeing_stack)
        if freed == "load" and not is_loading:  # The model is moved away at the end.
            freed = "never"
        return PARTS.index(_part(phase(stack), freed, frames(stack), label, is_cut))

    rows = blocks[["block", "stack"]].tolist()
    parts = np.array([part_of(s, freed_by.get(b), labels.get(b)) for b, s in rows], np.intp)
    parts[is_cublas_workspace(blocks, device_trace, stacks)] = PARTS.index("temporaries")
    return parts


def _python(stacks: Stacks, stack: int) -> list[Frame]:
    return [f for f in stacks[stack] if f.is_python or f.filename.startswith("<")]


def _labels(device_trace: DeviceTrace) -> dict[int, str]:
    """By block, the part that the run noted for its address and size."""
    run, recording = device_trace.virtual_run, device_trace.recording
    if run is None or recording is None or not run.parts:
        return {}
    noted = {block: part for part in PARTS for block in run.parts.get(part, ())}
    is_alloc = device_trace.requests["op"] == Op.ALLOC
    is_alloc &= np.isin(recording.addresses, [address for address, _ in noted])
    rows = device_trace.requests[is_alloc][["block", "size"]].tolist()
    places = zip(rows, recording.addresses[is_alloc].tolist(), strict=True)
    return {block: noted[at, size] for (block, size), at in places if (at, size) in noted}


def _phase(frames: list[Frame]) -> Phase:
    if not frames or any(f.filename == BACKWARD_FILE or f.name == "backward" for f in frames):
        return "backward"
    for frame in frames:
        if _LOSS.fullmatch(frame.name) and frame.name != "compute_loss":
            return "loss"
        if frame.name == "forward":
            return "forward"
        if frame.name in _CLOSURES or "/pipelining/schedules.py" in frame.filename:
            return "other"
        if frame.name == "load_state_dict" and "/optim/" in frame.filename:
            return "step"
        if frame.name == "step":
            is_optimizers = any("torch/optim/" in f.filename or f.is_library for f in frames)
            return "step" if is_optimizers else "other"
    return "load" if any(_LOADING.fullmatch(frame.name) for frame in frames) else "other"


def _part(made: Phase, freed: Phase, frames: list[Frame], label: str | None, is_cut: bool) -> str:
    """``is_cut`` says that an OOM has ended the trace, and with it the lives of the blocks."""
    own = frames[: next((i for i, f in enumerate(frames) if f.filename == BACKWARD_FILE), None)]
    files = [frame.filename for frame in own if not _PLUMBING.search(frame.filename)]
    is_communicated = bool(files and _COMMUNICATING.search(files[0]))
    # A label is for an address and size, which a short-lived block may have had before.
    if label and (freed == "never" or (made in ("load", "step", "other") and freed != made)):
        return label
    if any("allocate_kv_cache" in frame.name for frame in own):  # vLLM's.
        return "kv_cache"
    if made == "step":
        return "temporaries" if freed == "step" else "optimizer_state"
    if made == "load":
        is_wrapper = is_communicated and any("nn/parallel/" in file for file in files)
        return "temporaries" if freed == "load" else "communication" if is_wrapper else "weights"
    if made == "backward":
        if any(map(_RECOMPUTING.search, files[1:])) and not is_communicated:
            return "activations"
        if freed in ("other", "step") or (freed == "never" and not is_communicated):
            return "gradients"
    if is_communicated:
        return "communication"
    if files and _CACHING.search(files[0]) and freed != "backward":
        return "kv_cache"
    # The script's own lines free a graph that no backward pass went through.
    is_kept = freed == "backward" or (made == "forward" and (is_cut or freed == "other"))
    return "activations" if made in ("forward", "other") and is_kept else "temporaries"
