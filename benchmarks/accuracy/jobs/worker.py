"""Runs one source's jobs in turn, and prints what each would have read on a card.

worker.py MODULE JOBS_AS_JSON
"""

import gc
import importlib
import json
import sys

import torch

_NO_ROOM = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_INTERNAL_ERROR")


def outside_allocator():
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def start_afresh():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.memory_reserved() == 0, "an earlier job left something on the card"


def read(module, job, bare_context):
    """A job may return how much the card held at the source's first reading."""
    try:
        held_at_first = getattr(module, job.pop("job"))(**job) or 0
    except RuntimeError as error:
        if not any(words in str(error) for words in _NO_ROOM):
            raise
        return {"fits": False}
    reserved, context = torch.cuda.max_memory_reserved(), outside_allocator()
    return {
        "fits": True,
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": reserved,
        "cuda_used": reserved + context,
        "nvml_rise": reserved + context - bare_context - held_at_first,
    }


def main(module, jobs):
    module, bare_context, readings = importlib.import_module(module), outside_allocator(), []
    for job in json.loads(jobs):
        start_afresh()
        readings.append(read(module, job, bare_context))
    print(f"readings={json.dumps(readings)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
