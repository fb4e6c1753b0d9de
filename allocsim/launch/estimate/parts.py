"""What each block at the peak is for, by where it was made and when it was freed."""

import re
from functools import cache

import numpy as np

from allocsim.launch.estimate.job_run import JobRun
from allocsim.trace import Op

PARTS = {
    "weights": "",
    "gradients": "",
    "optimizer_state": "",
    "activations": "kept for the backward pass",
    "temporaries": "logits, and the rest",
    "communication": "gathered weights, and buckets",
    "kv_cache": "keys and values",
    "cache": "reserved, but not in a tensor",
}

_COMMUNICATING = re.compile(r"torch/(distributed/|nn/parallel/)")
# FSDP makes its buffers from inside these.
_GO_BETWEENS = re.compile(r"torch/(_ops|_tensor|_compile|utils/_|_dynamo/eval_frame|_library/)")
_RECOMPUTING = re.compile(r"torch/utils/checkpoint\.py")
_CACHING = re.compile(r"transformers/cache_utils\.py")


def parts_of(job_run: JobRun) -> dict[str, int]:
    """When the live tensors peak. With the cache, they add up to the peak of reserved memory."""
    device, stacks = job_run.result.worst, job_run.result.trace.stacks
    requests = device.trace.requests
    is_alloc = requests["op"] == Op.ALLOC
    is_free = np.isin(requests["op"], (Op.FREE, Op.FREE_LATER))
    names, starts = zip(*job_run.marks, strict=True)
    phases = np.searchsorted(starts, np.cumsum(is_alloc | is_free) - 1, "right") - 1
    deaths = np.full(len(device.trace.alloc_events), len(requests))
    deaths[requests["block"][is_free]] = np.flatnonzero(is_free)
    peak = int(np.argmax(device.trace.live_after_each_request))

    @cache
    def files(stack: int) -> list[str]:
        return [
            frame.filename for frame in stacks[stack] if not _GO_BETWEENS.search(frame.filename)
        ]

    parts = dict.fromkeys(PARTS, 0)
    for birth in np.flatnonzero(
        is_alloc[: peak + 1] & (deaths[requests["block"]][: peak + 1] > peak)
    ):
        request, death = requests[birth], deaths[requests["block"][birth]]
        died = names[phases[death]] if death < len(requests) else "end"
        parts[_part(names[phases[birth]], died, files(int(request["stack"])))] += int(
            request["size"]
        )
    return parts | {"cache": device.peak.reserved - sum(parts.values())}


def _part(born: str, died: str, files: list[str]) -> str:
    innermost = files[0] if files else ""
    if died == "zero_grad":
        return "gradients"
    if born == "build":
        return "temporaries" if died == "build" else "weights"
    if born == "step":
        return "optimizer_state" if died == "end" else "temporaries"
    if born == "wrap" or _COMMUNICATING.search(innermost):
        return "communication"
    if born == "generate":
        return "kv_cache" if _CACHING.search(innermost) else "temporaries"
    is_recomputed = born == "backward" and any(map(_RECOMPUTING.search, files[1:]))
    return (
        "activations" if is_recomputed or (born, died) == ("forward", "backward") else "temporaries"
    )
