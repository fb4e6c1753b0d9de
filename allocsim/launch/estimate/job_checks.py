"""Refuses an impossible job before anything is run."""

from collections.abc import Collection
from dataclasses import replace

from allocsim._inject.estimate.job import (
    ATTENTIONS,
    OFFLOADS,
    OPTIMIZERS,
    PRECISIONS,
    QUANTIZATIONS,
    SHARDINGS,
    Job,
)
from allocsim._util.text import quote
from allocsim.errors import InputError

_SPELLINGS = {
    **{long: short for short, long in PRECISIONS.items()},
    "32": "fp32",
    "32bit": "fp32",
    "16": "bf16",
    "16bit": "bf16",
    "half": "fp16",
    "4": "4bit",
    "nf4": "4bit",
    "8": "8bit",
    "int8": "8bit",
    "fsdp": "zero3",
}
_COUNTS = (
    "batch",
    "seq",
    "shortest",
    "image_size",
    "lora",
    "accumulate",
    "gpus",
    "generate",
    "audio",
)
_LARGEST_COUNT = 1 << 24
_MOST_TOKENS = 1 << 28
_FUSIBLE = ("sgd", "momentum", "adam", "adamw")


def choice(name: str, value: str | None, choices: Collection[str]) -> str | None:
    if value is None or value in choices:
        return value
    plain = value.lower().replace("-", "").replace("_", "")
    if (plain := _SPELLINGS.get(plain, plain)) not in choices:
        raise InputError(f"{name}: {quote(value)} is not one of {', '.join(choices)}")
    return plain


def checked(job: Job) -> Job:
    """The job with its options spelled in one way, and the defaults that need no model."""
    for name in _COUNTS:
        if (count := getattr(job, name)) is not None and not 0 < count <= _LARGEST_COUNT:
            raise InputError(f"{name}: it must lie from 1 to {_LARGEST_COUNT:,}")
    job = replace(
        job,
        precision=choice("precision", job.precision, PRECISIONS),
        mixed=choice("mixed", job.mixed, ("bf16", "fp16")),
        quantize=choice("quantize", job.quantize, QUANTIZATIONS),
        optimizer=choice("optimizer", job.optimizer, OPTIMIZERS),
        attention=choice("attention", job.attention, ATTENTIONS),
        shard=choice("shard", job.shard, SHARDINGS),
        offload=choice("offload", job.offload, OFFLOADS),
    )
    if job.deepspeed or job.offload or job.shard == "zero1":
        stage = job.shard or ("zero3" if job.offload == "all" else "zero2")
        job = replace(job, deepspeed=True, shard=stage)
        job = replace(job, precision=job.mixed or job.precision)  # DeepSpeed casts the weights.
    for is_wrong, message in _clashes(job):
        if is_wrong:
            raise InputError(message)
    if job.generate:
        return job
    optimizer = job.optimizer or "adamw"
    fused = optimizer == "adamw" and not job.offload if job.fused is None else job.fused
    shard = job.shard or ("ddp" if job.gpus > 1 else None)
    return replace(job, optimizer=optimizer, fused=fused, shard=shard)


def _clashes(job: Job) -> list[tuple[object, str]]:
    trains = (
        job.optimizer or job.checkpointing or job.accumulate > 1 or job.gpus > 1 or job.deepspeed
    )
    return [
        (job.batch * (job.seq or 1) > _MOST_TOKENS, f"a batch can't pass {_MOST_TOKENS:,} tokens"),
        (job.shortest and job.shortest > (job.seq or 0), "seq: write the shortest length first"),
        (
            job.shard and job.gpus == 1 and not job.deepspeed,
            "--shard takes several GPUs; add --gpus N",
        ),
        (job.deepspeed and job.shard == "ddp", "DeepSpeed takes --shard zero1, zero2 or zero3"),
        (job.offload == "all" and job.shard != "zero3", "--offload all takes --shard zero3"),
        (
            job.offload and (job.fused or job.optimizer not in (None, "adam", "adamw")),
            "--offload uses DeepSpeed's own Adam on the host; leave out --optimizer and --fused",
        ),
        (job.deepspeed and job.quantize, "estimate doesn't give quantized weights to DeepSpeed"),
        (job.lora_targets and not job.lora, "--lora-targets takes --lora RANK"),
        (
            job.generate and trains,
            "--generate runs on one GPU and trains nothing; leave out --optimizer, "
            "--checkpointing, --accumulate, --gpus and --deepspeed",
        ),
        (
            job.fused and job.optimizer not in (None, *_FUSIBLE),
            f"only {', '.join(_FUSIBLE)} can be fused",
        ),
        (
            job.quantize and not (job.lora or job.generate),
            "quantized weights can't be trained; add --lora RANK or --generate N",
        ),
        (
            job.uses_fsdp and (job.quantize or job.optimizer in ("adamw8bit", "adafactor")),
            "FSDP doesn't shard quantized weights, adamw8bit or adafactor here; use --shard ddp",
        ),
    ]
