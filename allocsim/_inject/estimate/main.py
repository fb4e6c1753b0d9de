"""Runs one job. It reads that from a file, and writes there what it found."""

from __future__ import annotations

import gc
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...errors import InputError
from .forked_search import search
from .job import Job

_YOUNG_COLLECTIONS_TO_A_FULL_ONE = 50


def main() -> None:
    file, maximized = Path(sys.argv[1]), sys.argv[2]
    job = Job(**json.loads(file.read_text("utf-8")))
    sys.modules["kernels"] = None  # type: ignore[assignment]  # It fetches code from the hub.
    if not (job.quantize or job.optimizer == "adamw8bit"):
        sys.modules["bitsandbytes"] = None  # type: ignore[assignment]  # peft would import it.
    has_passed = search(job, maximized, file, _report) if maximized else _report(job, file)
    os._exit(not has_passed)  # That saves the trace too, and Python's own exit takes a second.


def _report(job: Job, file: Path) -> bool:
    """Returns whether the job ran to its end."""
    found: dict[str, Any] = {}
    try:
        _run(job, found)
    except InputError as error:
        found["error"] = str(error)
    except ModuleNotFoundError as error:
        wanted = error.name if error.name in ("deepspeed", "diffusers") else "'.[estimate]'"
        found["error"] = (
            f"this takes {error.name}, which {sys.executable} lacks. In allocsim's folder, run: "
            f"pip install {wanted}, or give --python one that has it"
        )
    except Exception as error:
        found["failure"] = f"{type(error).__name__}: {str(error).strip()[:400]}"
        if "out of memory" in str(error):
            found["trial"] = (False, 0, 0)
    file.write_text(json.dumps(found), "utf-8")
    return "error" not in found and "failure" not in found


def _run(job: Job, found: dict[str, Any]) -> None:
    gc.disable()  # It would walk the imports again and again, and the GPU is still empty.
    import torch

    sys.settrace(None)  # No line here is the user's.
    from . import loops, model_builder

    task = model_builder.build_on_host(job)
    found["job"] = asdict(job := task.job)
    found["architecture"] = type(task.model).__name__
    found["parameters"] = task.parameters
    found["longest_input"] = task.longest_input
    found["image_tokens"] = task.image_tokens
    if job.shard:
        if job.gpus == 1:  # DeepSpeed wants a group even then.
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        torch.distributed.init_process_group("nccl")
    if job.lora:
        import peft  # noqa: F401
    # In a real job so many objects make a full collection rare, and here it stays so.
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_COLLECTIONS_TO_A_FULL_ONE)
    gc.enable()
    task.note_padding()
    model = model_builder.prepared(task.model, job)
    (loops.generate if job.generate else loops.train)(model, task)
    capacity = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    found["trial"] = (True, torch.cuda.max_memory_allocated(), capacity)
