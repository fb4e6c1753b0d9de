"""The options of a job, which ``estimate`` passes to its script."""

from __future__ import annotations

from dataclasses import dataclass

PRECISIONS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
OPTIMIZERS = ("sgd", "momentum", "adam", "adamw", "adafactor", "adamw8bit")
SHARDINGS = ("ddp", "zero2", "zero3")
ATTENTIONS = ("sdpa", "eager", "flash_attention_2")
QUANTIZATIONS = ("4bit", "8bit")

STEPS_FOR_A_RANGE = 12
MOST_TOKENS_ONE_BY_ONE = 128


@dataclass(frozen=True)
class Job:
    """An option that is None gets the default that a user of transformers would get."""

    model: str
    """A Hugging Face id, a folder, a ``config.json`` or a torchvision model's name."""
    batch: int = 1
    """For each GPU."""
    seq: int | None = None
    """In tokens. It is the longest, if there is a ``shortest``."""
    shortest: int | None = None
    image_size: int | None = None
    precision: str | None = None
    """Of the weights."""
    mixed: str | None = None
    """The type that autocast computes in."""
    quantize: str | None = None
    optimizer: str | None = None
    fused: bool | None = None
    lora: int | None = None
    lora_targets: str | None = None
    """Module names with commas between. Left out, all linear layers."""
    checkpointing: bool = False
    accumulate: int = 1
    attention: str | None = None
    shard: str | None = None
    gpus: int = 1
    generate: int | None = None
    """How many tokens to add to a prompt of ``seq``, in place of training."""
    conf: str = ""
