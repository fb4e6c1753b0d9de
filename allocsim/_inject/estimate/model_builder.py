"""Making a job's model and optimizer, as loading and preparing a real one would."""

from __future__ import annotations

import importlib.util
from dataclasses import replace
from typing import Any

import torch

from ...errors import InputError
from . import model_lookup
from .diffusion import Diffusion
from .job import PRECISIONS, Job
from .task import Task, dtype_of
from .tasks import Images, Speech, Text
from .vision_language import VisionLanguage

_TASKS = {"text": Text, "image": Images, "audio": Speech, "image and text": VisionLanguage}
_OUTLIER_THRESHOLD = 6.0  # The default of transformers' load_in_8bit.


def build_on_host(job: Job) -> Task:
    """Builds the model with uninitialised weights, and fills in the job's defaults from it."""
    if model_lookup.is_torchvisions(job.model):
        return _from_torchvision(job)
    if index := model_lookup.pipeline_index(job.model):
        return Diffusion(job, index)
    from transformers.initialization import no_init_weights

    config = model_lookup.configuration(job.model)
    kind, inputs = model_lookup.model_class(config)
    saved = (name for name in PRECISIONS if dtype_of(name) == config.dtype)
    job = replace(job, precision=job.precision or next(saved, "fp32"))
    if job.attention == "flash_attention_2" and not importlib.util.find_spec("flash_attn"):
        raise InputError("flash_attention_2 takes the flash-attn package; sdpa needs about as much")
    # Sooner or later a step skips no layer.
    vars(config).update({name: 0.0 for name in vars(config) if name.endswith("layerdrop")})
    with no_init_weights():
        model = kind._from_config(
            config, dtype=dtype_of(job.precision), attn_implementation=job.attention
        )
    model.tie_weights()
    return _TASKS[inputs](model, replace(job, attention=model.config._attn_implementation))


def _from_torchvision(job: Job) -> Task:
    import torchvision

    if job.lora or job.checkpointing or job.attention or job.quantize:
        raise InputError(
            "--lora, --checkpointing, --attention and --quantize are for transformers' models"
        )
    job = replace(job, precision=job.precision or "fp32")
    return Images(torchvision.models.get_model(job.model.lower()).to(dtype_of(job.precision)), job)


def prepared(model: Any, job: Job) -> Any:
    """Adds checkpointing, quantization and LoRA, and moves the model to the GPU or shards it."""
    if job.checkpointing and hasattr(model, "enable_gradient_checkpointing"):  # diffusers' name.
        model.enable_gradient_checkpointing()
    elif job.checkpointing:
        if not model.supports_gradient_checkpointing:
            raise InputError(f"{type(model).__name__} has no gradient checkpointing")
        model.gradient_checkpointing_enable()
    if job.quantize:
        _quantize(model, job)
    if job.lora:
        import peft

        targets = job.lora_targets.replace(",", " ").split() if job.lora_targets else "all-linear"
        model = peft.get_peft_model(model, peft.LoraConfig(r=job.lora, target_modules=targets))
    model.train(not job.generate)
    if job.deepspeed:
        return model
    return _sharded(model, job) if job.uses_fsdp else model.cuda()


def _quantize(model: Any, job: Job) -> None:
    """Replaces the linear layers with those of bitsandbytes, one at a time as a loader does."""
    import bitsandbytes
    from transformers.pytorch_utils import Conv1D

    head = model.get_output_embeddings()
    for name, layer in list(model.named_modules()):
        if type(layer) not in (torch.nn.Linear, Conv1D) or layer is head:
            continue
        weight = layer.weight.data.T if type(layer) is Conv1D else layer.weight.data
        shape = weight.shape[1], weight.shape[0], layer.bias is not None
        if job.quantize == "4bit":
            packed = bitsandbytes.nn.Linear4bit(
                *shape, weight.dtype, quant_type="nf4", device="meta"
            )
            packed.weight = bitsandbytes.nn.Params4bit(weight, quant_type="nf4", module=packed)
        else:
            packed = bitsandbytes.nn.Linear8bitLt(
                *shape, has_fp16_weights=False, threshold=_OUTLIER_THRESHOLD, device="meta"
            )
            packed.weight = bitsandbytes.nn.Int8Params(
                weight.contiguous().cuda(), requires_grad=False
            )
        packed.bias = layer.bias
        model.set_submodule(name, packed.cuda())
    setattr(model, f"is_loaded_in_{job.quantize}", True)


def _sharded(model: Any, job: Job) -> Any:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    names = getattr(model, "_no_split_modules", None) or ()
    layers = [each for each in model.modules() if type(each).__name__ in names]
    if not names:
        layers = [each for each in model.children() if isinstance(each, torch.nn.Sequential)]
    policy = MixedPrecisionPolicy(param_dtype=dtype_of(job.mixed))
    for part in (*reversed(layers), model):
        fully_shard(
            part, reshard_after_forward=job.shard == "zero3" and part is not model, mp_policy=policy
        )
    return model


def optimizer_for(model: Any, job: Job) -> Any:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if job.offload:
        import deepspeed

        return deepspeed.ops.adam.DeepSpeedCPUAdam(trained)
    if job.optimizer == "adafactor":
        from transformers.optimization import Adafactor

        return Adafactor(trained, lr=1e-3, relative_step=False, scale_parameter=False)
    if job.optimizer == "adamw8bit":
        import bitsandbytes

        return bitsandbytes.optim.AdamW8bit(trained)
    fused = job.fused or None  # False would also switch the default, foreach, off.
    if job.optimizer in ("sgd", "momentum"):
        return torch.optim.SGD(trained, momentum=0.9 * (job.optimizer == "momentum"), fused=fused)
    return (torch.optim.Adam if job.optimizer == "adam" else torch.optim.AdamW)(
        trained, fused=fused
    )
