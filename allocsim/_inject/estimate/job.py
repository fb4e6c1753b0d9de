"""The options of a job, which ``estimate`` passes to its script."""

from __future__ import annotations

from dataclasses import dataclass

PRECISIONS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
OPTIMIZERS = ("sgd", "momentum", "adam", "adamw", "adafactor", "adamw8bit")
SHARDINGS = ("ddp", "zero1", "zero2", "zero3")
OFFLOADS = ("optimizer", "all")
ATTENTIONS = ("sdpa", "eager", "flash_attention_2")
QUANTIZATIONS = ("4bit", "8bit")

STEPS_FOR_A_RANGE = 12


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
    deepspeed: bool = False
    """DeepSpeed does the sharding, in place of FSDP."""
    offload: str | None = None
    """What DeepSpeed keeps on the host."""
    audio: int | None = None
    """In seconds."""

    @property
    def uses_fsdp(self) -> bool:
        return self.shard in ("zero2", "zero3") and not self.deepspeed
