"""The configurations of public models, written from their published sizes."""

import json
from pathlib import Path

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
_CLIP = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
_WIDE_CLIP = {"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 20}
_T5 = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
_VAE = {
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
}
_SDXL = {
    "sample_size": 128,
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "transformer_layers_per_block": [1, 2, 10],
    "attention_head_dim": [5, 10, 20],
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
PIPELINES = {
    "sdxl": {
        "unet": ("diffusers", "UNet2DConditionModel", _SDXL),
        "vae": ("diffusers", "AutoencoderKL", _VAE),
        "text_encoder": ("transformers", "CLIPTextModel", _CLIP),
        "text_encoder_2": ("transformers", "CLIPTextModel", _WIDE_CLIP | {"num_hidden_layers": 32}),
    },
    "flux": {
        "transformer": ("diffusers", "FluxTransformer2DModel", {"guidance_embeds": True}),
        "vae": ("diffusers", "AutoencoderKL", _VAE | {"latent_channels": 16}),
        "text_encoder": ("transformers", "CLIPTextModel", _CLIP),
        "text_encoder_2": (
            "transformers",
            "T5EncoderModel",
            _T5 | {"feed_forward_proj": "gated-gelu"},
        ),
    },
    "sd3": {
        "transformer": ("diffusers", "SD3Transformer2DModel", {}),
        "vae": ("diffusers", "AutoencoderKL", _VAE | {"latent_channels": 16}),
        "text_encoder": ("transformers", "CLIPTextModel", _CLIP),
    },
    "pixart": {
        "transformer": ("diffusers", "PixArtTransformer2DModel", {"caption_channels": 4096}),
        "vae": ("diffusers", "AutoencoderKL", _VAE),
        "text_encoder": (
            "transformers",
            "T5EncoderModel",
            _T5 | {"feed_forward_proj": "gated-gelu"},
        ),
    },
}


def write_models(folder: Path) -> None:
    def write(name: str, content: object) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))

    write("llama-8b/config.json", LLAMA_8B)
    write("llava/config.json", {"model_type": "llava", "dtype": "float16"})
    for name, parts in PIPELINES.items():
        write(f"{name}/model_index.json", {part: entry[:2] for part, entry in parts.items()})
        for part, (_, _, config) in parts.items():
            write(f"{name}/{part}/config.json", config)
