"""Training and generating on made-up batches."""

from __future__ import annotations

import random
from typing import Any

import torch

from ...errors import InputError
from ..virtual import DEFAULT_STEPS
from .job import MOST_TOKENS_ONE_BY_ONE, STEPS_FOR_A_RANGE, Job
from .model_builder import dtype_of, optimizer_for

_MOST_ACCUMULATED = 3  # Later batches repeat the third.
_TOKENS_AT_ONCE = 64


def _lengths(job: Job, count: int) -> list[int | None]:
    """The length of each batch. The longest comes last, when the cache is most fragmented."""
    if job.shortest is None or job.seq is None:
        return [job.seq] * count
    draws = random.Random(0)
    return [*(draws.randint(job.shortest, job.seq) for _ in range(count - 1)), job.seq]


def _tokens(model: Any, job: Job, length: int | None) -> Any:
    return torch.randint(model.config.get_text_config().vocab_size, (job.batch, length)).cuda()


def _loss(model: Any, plain: Any, job: Job, length: int | None) -> Any:
    """``plain`` is the model without its wrappers."""
    name = type(plain).__name__
    if job.image_size:
        shape = (
            job.batch,
            getattr(getattr(plain, "config", None), "num_channels", 3),
            job.image_size,
            job.image_size,
        )
        inputs = torch.randn(shape, dtype=dtype_of(job.precision), device="cuda")
    else:
        inputs = _tokens(plain, job, length)
    labels = inputs
    if job.image_size or "Classification" in name:
        labelled = inputs.shape if "TokenClassification" in name else (job.batch,)
        labels = torch.zeros(labelled, dtype=torch.int64, device="cuda")
    if hasattr(plain, "main_input_name"):
        return model(**{plain.main_input_name: inputs}, labels=labels).loss
    scores = model(inputs)
    heads = scores if isinstance(scores, tuple) else [scores]
    losses = [torch.nn.functional.cross_entropy(head, labels) for head in heads]
    return sum(losses[1:], losses[0])


def train(model: Any, plain: Any, job: Job) -> None:
    if job.shard == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = optimizer_for(model, job)
    trained = {each.dtype for group in optimizer.param_groups for each in group["params"]}
    if job.mixed == "fp16" and trained != {torch.float32}:
        raise InputError(
            "a gradient scaler can't unscale 16-bit gradients; with --mixed fp16, give "
            "--precision fp32 or --lora"
        )
    scaler = torch.amp.GradScaler(enabled=job.mixed == "fp16")
    batches = min(job.accumulate, _MOST_ACCUMULATED)
    steps = -(-STEPS_FOR_A_RANGE // batches) if job.shortest else DEFAULT_STEPS
    for done, length in enumerate(_lengths(job, steps * batches), 1):
        with torch.autocast("cuda", dtype_of(job.mixed), enabled=bool(job.mixed)):
            loss = _loss(model, plain, job, length)
        scaler.scale(loss).backward()
        if done % batches == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


def generate(model: Any, plain: Any, job: Job) -> None:
    assert job.generate is not None
    for length in _lengths(job, DEFAULT_STEPS if job.shortest else 1):
        with torch.no_grad(), torch.autocast("cuda", dtype_of(job.mixed), enabled=bool(job.mixed)):
            _continue(model, _tokens(plain, job, length), job.generate)


def _continue(model: Any, text: Any, count: int) -> None:
    cache = None
    if count > MOST_TOKENS_ONE_BY_ONE and not model.config.is_encoder_decoder:
        prompt, skipped = text.shape[1], count - MOST_TOKENS_ONE_BY_ONE
        text = torch.nn.functional.pad(text, (0, skipped))
        for end in (*range(prompt, prompt + skipped, _TOKENS_AT_ONCE), prompt + skipped):
            cache = _generate(model, text[:, :end], 1, cache)
        text, count = torch.nn.functional.pad(text, (0, 1)), MOST_TOKENS_ONE_BY_ONE - 1
    _generate(model, text, count, cache)


def _generate(model: Any, text: Any, count: int, cache: Any) -> Any:
    return model.generate(
        input_ids=text,
        attention_mask=torch.ones_like(text),
        max_new_tokens=count,
        min_new_tokens=count,
        return_dict_in_generate=True,
        **({} if cache is None else {"past_key_values": cache}),
    ).past_key_values
