"""From a model's name to its configuration, with no weights and no remote code."""

from __future__ import annotations

import inspect
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import InputError

_ELSEWHERE = "or give the path of its config.json"
_USUAL_CLASSES = {
    "text": ("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM"),
    "image": ("IMAGE_CLASSIFICATION",),
    "audio": ("SPEECH_SEQ_2_SEQ", "CTC"),
    "image and text": ("IMAGE_TEXT_TO_TEXT", "ZERO_SHOT_IMAGE_CLASSIFICATION"),
}


def is_torchvisions(name: str) -> bool:
    if "/" in name or Path(name).exists():
        return False
    import torchvision

    return name.lower() in torchvision.models.list_models(torchvision.models)


def pipeline_index(name: str) -> dict[str, Any] | None:
    """The list of a diffusers pipeline's parts, or None for any other model."""
    with suppress(InputError):
        index: dict[str, Any] = json.loads(file_of(name, "model_index.json").read_text("utf-8-sig"))
        return index
    return None


def file_of(name: str, *choices: str) -> Path:
    """The first of these files that the model has."""
    place = Path(name).expanduser()
    place = place.parent if place.name == "model_index.json" else place
    is_local = place.exists() or name.startswith((".", "/", "~")) or name.endswith(".json")
    for file in choices[:-1]:
        with suppress(InputError):
            return file_of(name, file)
    if is_local and not (place / choices[-1]).is_file():
        raise InputError(f"{place / choices[-1]}: there is no such file")
    return place / choices[-1] if is_local else _download(name, choices[-1])


def configuration(name: str) -> Any:
    import transformers

    path = Path(name).expanduser()
    if not path.is_file() and name.endswith(".json"):
        raise InputError(f"{path}: there is no such file")
    path = path if path.is_file() else file_of(name, "config.json")
    if '"_diffusers_version"' in path.read_text("utf-8", "replace"):
        raise InputError(f"{name} is one part of a pipeline; name the folder with model_index.json")
    try:
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise InputError(
            f"transformers {transformers.__version__} can't build {name}, and remote code is "
            f"never run. Upgrade it, or use 'allocsim run' on your own script. It says: {cause}"
        ) from None
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"{name} is already quantized, which can't be rebuilt without its weights. Name the "
            "original model, with --quantize 4bit or 8bit"
        )
    return config


def _download(name: str, file: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except errors.GatedRepoError:
        problem = "is gated. Accept its terms on the hub and run 'hf auth login'"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = (
            "is no file, no torchvision classifier and no public model on the hub. Check the name, "
            "run 'hf auth login' if it is private"
        )
    except errors.LocalEntryNotFoundError:
        problem = "can't be fetched from the hub. Check the name, the network and your access"
    except errors.EntryNotFoundError:
        problem = f"has no {file} on the hub. Name the base model"
    except Exception as error:
        problem = f"can't be fetched from the hub ({type(error).__name__}). Check the network"
    raise InputError(f"{name} {problem}, {_ELSEWHERE}")


def model_class(config: Any) -> tuple[Any, str]:
    """The class that the config names if it computes a loss, or else the usual one for training.

    Also gives what it must be fed. A model that would be fed only in part is refused.
    """
    import transformers

    named: list[Any] = [getattr(transformers, name, None) for name in config.architectures or ()]
    inputs = _inputs_of(config, named)
    tasks = _USUAL_CLASSES.get(inputs, ())
    mappings = (getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in tasks)
    usual = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    for each in filter(None, (*named, *usual)):
        if _can_be_fed(each, inputs, config):
            return each, inputs
    raise InputError(
        f"{config.model_type} takes {inputs}, and estimate can't make a whole batch and a loss for "
        "it, so its figure would be too low. Use 'allocsim run' on your own script"
    )


def _inputs_of(config: Any, named: list[Any]) -> str:
    import transformers

    kinds = {name.partition("_")[0] for name in config.sub_configs} & {"vision", "audio"}
    for each in filter(None, (*named, transformers.MODEL_MAPPING.get(type(config), None))):
        modalities = getattr(each, "input_modalities", ())
        kinds |= {modalities} if isinstance(modalities, str) else set(modalities)
        kinds |= {"audio"} if each.main_input_name in ("input_values", "input_features") else set()
    kinds = {"image" if kind in ("vision", "video") else kind for kind in kinds}
    if config.model_type == "whisper":  # Its text is its output.
        return "audio"
    if config.model_type == "vision-encoder-decoder":
        return "image and text"
    return " and ".join(sorted(kinds)) or "text"


def _can_be_fed(kind: Any, inputs: str, config: Any) -> bool:
    takes = inspect.signature(kind.forward).parameters
    if inputs == "image and text":
        has_loss = "labels" in takes or "return_loss" in takes
        is_mapped = "Detection" not in kind.__name__ and "cross_attention_mask" not in takes
        return has_loss and is_mapped and "pixel_values" in takes
    return "labels" in takes and {
        "text": kind.main_input_name == "input_ids",
        "image": kind.main_input_name == "pixel_values" and "Classification" in kind.__name__,
        "audio": config.model_type == "whisper" or hasattr(config, "conv_stride"),
    }.get(inputs, False)
