"""What a kind of model is fed, and how its loss comes about."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from ...errors import InputError
from ..virtual.journal import record
from .job import PRECISIONS, Job

_USUAL_LENGTH = 1024


def dtype_of(precision: str | None) -> Any:
    return precision and getattr(torch, PRECISIONS[precision])


def loss_in(outputs: Any) -> Any:
    """Notes what a loop would hold if it kept these outputs. The longest batch comes last."""
    if (logits := outputs.get("logits")) is not None:
        record.changes["change.outputs_dropped"] = {"size": logits.nbytes}
    return outputs.loss


def text_config(model: Any) -> Any:
    """None for a model that isn't transformers'."""
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else None


class Task:
    """A subclass fills in the job's defaults as it is created, and refuses what doesn't apply."""

    image_tokens = 0
    """The tokens that stand for an image in each text."""
    has_unused_weights = False

    def __init__(self, model: Any, job: Job) -> None:
        """``model`` is the one that trains, on the host and without any wrapper."""
        self.model, self.job = model, job

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    @property
    def longest_input(self) -> int | None:
        text = text_config(self.model)
        most = getattr(text, "max_position_embeddings", None)
        most = getattr(text, "max_target_positions", most)
        return most if most and most > 0 else None

    def note_padding(self) -> None:
        """Notes what padded texts would add. Only with a mask does SDPA keep one for each layer,
        and a copy of the keys and values for each head.
        """
        job, text = self.job, text_config(self.model)
        heads = getattr(text, "num_attention_heads", None)
        if not (job.batch > 1 and job.seq and job.attention == "sdpa" and heads):
            return
        length = job.seq + self.image_tokens
        copied = heads - (getattr(text, "num_key_value_heads", None) or heads)
        width = getattr(text, "head_dim", None) or text.hidden_size // heads
        layers = 1 if job.checkpointing or job.generate else text.num_hidden_layers
        itemsize = dtype_of(job.mixed or job.precision).itemsize
        per_token = length + layers * itemsize * (length + 2 * copied * width)
        record.changes["change.no_padding"] = {"size": job.batch * length * per_token}

    def loss(self, model: Any, length: int | None) -> Any:
        """Of one batch. ``model`` has its wrappers, and is on the GPU."""
        raise NotImplementedError

    def generate(self, model: Any, length: int | None) -> None:
        inputs, count = self.prompt(length), self.job.generate
        model.generate(**inputs, max_new_tokens=count, min_new_tokens=count)

    def prompt(self, length: int | None) -> dict[str, Any]:
        raise NotImplementedError

    def tokens(self, length: int | None) -> Any:
        size = self.model.config.get_text_config().vocab_size
        return torch.randint(size, (self.job.batch, length)).cuda()

    def noise(self, *shape: int) -> Any:
        dtype = dtype_of(self.job.precision)
        return torch.randn(self.job.batch, *shape, dtype=dtype, device="cuda")

    def classes(self, *shape: int) -> Any:
        return torch.zeros(self.job.batch, *shape, dtype=torch.int64, device="cuda")

    def refuse(self, takes: str, *options: str) -> None:
        for option in options:
            if getattr(self.job, option):
                name = option.replace("_", "-")
                raise InputError(f"{self.job.model} takes {takes}, so --{name} doesn't apply")

    def fill_length(self, usual: int = _USUAL_LENGTH) -> None:
        job, most, config = self.job, self.longest_input, self.model.config
        if job.generate and not self.model.can_generate():
            raise InputError(f"{type(self.model).__name__} can't generate text")
        room = max((most or usual) - (job.generate or 0) - self.image_tokens * bool(most), 1)
        self.job = job = replace(job, seq=job.seq or min(usual, room))
        # No kernel runs, so none would find that a position is missing from a learnt table.
        has_table = not getattr(config.get_text_config(), "rope_parameters", None)
        added = self.image_tokens + (0 if config.is_encoder_decoder else job.generate or 0)
        if most and has_table and (job.seq or 0) + added > most:
            raise InputError(f"{job.model} takes at most {most:,} tokens")
