"""What each block at the peak is for, by where it was made and when it was freed."""

import re
from functools import cache

import numpy as np

from allocsim.launch.estimate.job_run import JobRun
from allocsim.trace import Op
from allocsim.trace.attribution import live_blocks

PARTS = (
    *("weights", "gradients", "optimizer_state", "activations"),
    *("temporaries", "communication", "kv_cache"),
)
IDLE = "cache"
"""The key of what is reserved and holds no tensor. Reports call it idle."""

_COMMUNICATING = re.compile(r"torch/(distributed/|nn/parallel/)")
# FSDP makes its buffers from inside these.
_PLUMBING = re.compile(r"torch/(_ops|_tensor|_compile|utils/_|_dynamo/eval_frame|_library/)")
_RECOMPUTING = re.compile(r"torch/utils/checkpoint\.py")
_CACHING = re.compile(r"transformers/cache_utils\.py")


def parts_of(job_run: JobRun) -> dict[str, int]:
    """The live tensors at their peak, by part. With ``IDLE`` they add up to the reserved peak."""
    device, stacks = job_run.result.worst, job_run.result.trace.stacks
    requests, is_free = device.trace.requests, device.trace.is_free
    is_alloc = requests["op"] == Op.ALLOC
    names, starts = zip(*job_run.marks, strict=True)
    phases = np.searchsorted(starts, np.cumsum(is_alloc | is_free) - 1, "right") - 1
    names += ("end",)  # The phase -1, for a block that is never freed.
    made_in, freed_in = np.full((2, len(device.trace.alloc_events)), -1)
    made_in[requests["block"][is_alloc]] = phases[is_alloc]
    freed_in[requests["block"][is_free]] = phases[is_free]
    peak = int(requests["event"][np.argmax(device.trace.live_after_each_request)])

    @cache
    def files(stack: int) -> list[str]:
        return [frame.filename for frame in stacks[stack] if not _PLUMBING.search(frame.filename)]

    parts = dict.fromkeys(PARTS, 0)
    for block, size, stack in live_blocks(device.trace, peak)[["block", "size", "stack"]].tolist():
        parts[_part(names[made_in[block]], names[freed_in[block]], files(stack))] += size
    return parts | {IDLE: device.peak.reserved - sum(parts.values())}


def _part(made: str, freed: str, files: list[str]) -> str:
    """A block's part, by the phases in which it was made and freed, and its stack's files."""
    innermost = files[0] if files else ""
    if freed == "zero_grad":
        return "gradients"
    if made == "build":
        return "temporaries" if freed == "build" else "weights"
    if made == "step":
        return "optimizer_state" if freed == "end" else "temporaries"
    if made == "wrap" or _COMMUNICATING.search(innermost):
        return "communication"
    if made == "generate":
        return "kv_cache" if _CACHING.search(innermost) else "temporaries"
    is_recomputed = made == "backward" and any(map(_RECOMPUTING.search, files[1:]))
    return (
        "activations"
        if is_recomputed or (made, freed) == ("forward", "backward")
        else "temporaries"
    )
