"""The task of a diffusers pipeline. Its denoiser trains, and its encoders are frozen on the GPU."""

from __future__ import annotations

import inspect
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...errors import InputError
from . import model_lookup
from .job import Job
from .task import Task, dtype_of

# Each denoiser that is known, with the tokens that its pipeline gives T5 or the like.
_DENOISERS = {
    "UNet2DModel": None,
    "UNet2DConditionModel": 77,
    "PixArtTransformer2DModel": 300,
    "SD3Transformer2DModel": 256,
    "FluxTransformer2DModel": 512,
}
_CLIP_TOKENS, _FLUX_SIZE, _STEPS_RUN = 77, 1024, 2
_TIME_IDS = 6  # SDXL's sizes and crop.


class Diffusion(Task):
    def __init__(self, job: Job, index: dict[str, Any]) -> None:
        self.job = job = replace(job, precision=job.precision or "fp32")
        self.refuse("prompts and images", "audio", "attention", "quantize", "shortest")
        kinds = {name: kind for name, kind in index.items() if isinstance(kind, list) and kind[0]}
        denoiser = next((name for name in ("unet", "transformer") if name in kinds), "")
        if not denoiser or kinds[denoiser][1] not in _DENOISERS:
            raise InputError(
                f"estimate knows the pipelines that are built on {', '.join(_DENOISERS)}, and "
                f"{job.model} is not. Use 'allocsim run' on your own script"
            )
        # The example scripts of diffusers keep what is frozen in the type of the mixed precision.
        self._dtype = dtype_of(job.mixed or job.precision)
        self.model = self._build(denoiser, kinds[denoiser], dtype_of(job.precision))
        frozen = (name for name in kinds if name.startswith(("vae", "vqvae", "text_encoder")))
        self._frozen = {name: self._build(name, kinds[name], self._dtype) for name in frozen}
        self._vae = self._frozen.get("vae") or self._frozen.get("vqvae")
        self._scale = 2 ** (len(self._vae.config.block_out_channels) - 1) if self._vae else 1
        self._is_flux = "img_ids" in inspect.signature(self.model.forward).parameters
        size = _FLUX_SIZE if self._is_flux else self.model.config.sample_size * self._scale
        tokens = _DENOISERS[kinds[denoiser][1]]
        if tokens in (None, _CLIP_TOKENS) and job.seq != tokens:
            self.refuse("no text of a chosen length", "seq")
        self.job = replace(job, image_size=job.image_size or size, seq=job.seq or tokens)

    def _build(self, name: str, entry: list[str], dtype: Any) -> Any:
        library, kind = entry
        if library not in ("diffusers", "transformers"):
            raise InputError(f"the {name} of {self.job.model} is remote code, which is never run")
        made_by = getattr(__import__(library), kind)
        # An older pipeline with one network keeps its configuration beside the index.
        path = model_lookup.file_of(self.job.model, f"{name}/config.json", "config.json")
        config = json.loads(Path(path).read_text("utf-8-sig"))
        with torch.device("meta"):
            if library == "diffusers":
                model = made_by.from_config(config)
            else:
                model = made_by._from_config(made_by.config_class(**config))
        model = torch.nn.Module.to(model, dtype).to_empty(device="cpu")
        getattr(model, "tie_weights", lambda: None)()
        return model

    @property
    def parameters(self) -> int:
        frozen = (each for part in self._frozen.values() for each in part.parameters())
        return super().parameters + sum(parameter.numel() for parameter in frozen)

    def loss(self, model: Any, length: int | None) -> Any:
        size = self.job.image_size or 0
        with torch.no_grad():
            self._encode_text(self.job.batch)
            if self._vae:
                self._vae.cuda().encode(self.noise(3, size, size).to(self._dtype))
        predicted = model(**self._inputs(self.job.batch))[0].float()
        return torch.nn.functional.mse_loss(predicted, torch.randn_like(predicted))

    def generate(self, model: Any, length: int | None) -> None:
        # Classifier-free guidance runs each prompt beside an empty one.
        batch = self.job.batch * (1 if self._is_flux or length is None else 2)
        self._encode_text(batch)
        for _ in range(_STEPS_RUN):
            model(**self._inputs(batch))
        if self._vae:
            side = (self.job.image_size or 0) // self._scale
            latents = self.noise(self._vae.config.latent_channels, side, side)
            self._vae.cuda().decode(latents.to(self._dtype))

    def _encode_text(self, batch: int) -> None:
        for name, part in self._frozen.items():
            part.cuda().eval().requires_grad_(False)
            if name.startswith("text_encoder"):
                length = _CLIP_TOKENS if "CLIP" in type(part).__name__ else self.job.seq
                part(torch.ones(batch, length, dtype=torch.int64, device="cuda"))

    def _inputs(self, batch: int) -> dict[str, Any]:
        def noise(*shape: int) -> Any:
            return torch.randn(*shape, dtype=self._dtype, device="cuda")

        config, takes = self.model.config, inspect.signature(self.model.forward).parameters
        side, tokens = (self.job.image_size or 0) // self._scale, self.job.seq or 0
        shape = (config.in_channels, side, side)
        inputs = {"timestep": torch.ones(batch, device="cuda")}
        if self._is_flux:  # It takes patches of two by two.
            shape = ((side // 2) ** 2, config.in_channels)  # type: ignore[assignment]
            inputs.update(img_ids=noise(shape[0], 3), txt_ids=noise(tokens, 3))
            inputs["guidance"] = noise(batch) if config.guidance_embeds else None
        elif "pooled_projections" in takes:  # SD3 puts CLIP's tokens before T5's.
            tokens += _CLIP_TOKENS
        inputs[next(iter(takes))] = noise(batch, *shape)
        if tokens:
            names = (
                "caption_channels",
                "joint_attention_dim",
                "encoder_hid_dim",
                "cross_attention_dim",
            )
            width = next(filter(None, map(config.get, names)))
            inputs["encoder_hidden_states"] = noise(batch, tokens, width)
        if "pooled_projections" in takes:
            inputs["pooled_projections"] = noise(batch, config.pooled_projection_dim)
        if config.get("addition_embed_type") == "text_time":
            width = (
                config.projection_class_embeddings_input_dim
                - _TIME_IDS * config.addition_time_embed_dim
            )
            inputs["added_cond_kwargs"] = {
                "text_embeds": noise(batch, width),
                "time_ids": noise(batch, _TIME_IDS),
            }
        elif "caption_channels" in config:
            inputs["added_cond_kwargs"] = {
                "resolution": noise(batch, 2),
                "aspect_ratio": noise(batch, 1),
            }
        return inputs
