"""Training under DeepSpeed, with the settings that transformers' guide to it gives."""

from __future__ import annotations

from typing import Any

from .job import Job
from .model_builder import optimizer_for
from .task import text_config

_BUCKET = 200_000_000  # In elements.


def engine_for(model: Any, job: Job, batches_a_step: int) -> Any:
    import deepspeed

    config = _configuration(model, job, batches_a_step)
    if job.shard == "zero3":  # As under from_pretrained, no GPU ever holds all the weights.
        deepspeed.zero.Init(module=model, config_dict_or_path=config)
    elif not job.offload:
        model.cuda()
    optimizer = optimizer_for(model, job)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def _configuration(model: Any, job: Job, batches_a_step: int) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": int((job.shard or "")[-1]), "overlap_comm": True}
    zero.update(reduce_bucket_size=_BUCKET, allgather_bucket_size=_BUCKET)
    if job.shard == "zero3" and (width := getattr(text_config(model), "hidden_size", None)):
        # These are Trainer's "auto" values.
        zero.update(
            reduce_bucket_size=width**2,
            stage3_prefetch_bucket_size=int(0.9 * width**2),
            stage3_param_persistence_threshold=10 * width,
        )
    offloaded = {"optimizer": ["optimizer"], "all": ["optimizer", "param"]}.get(
        job.offload or "", []
    )
    zero.update({f"offload_{what}": {"device": "cpu", "pin_memory": True} for what in offloaded})
    return {
        "train_micro_batch_size_per_gpu": job.batch,
        "gradient_accumulation_steps": batches_a_step,
        "gradient_clipping": 1.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero,
        **{name: {"enabled": job.precision == name} for name in ("bf16", "fp16")},
    }
