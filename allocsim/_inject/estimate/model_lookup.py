"""From a model's name to its configuration, with no weights and no remote code."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

from ...errors import InputError

_ELSEWHERE = "or give the path of its config.json"
_TASKS = ("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION")


def is_torchvisions(name: str) -> bool:
    if "/" in name or Path(name).exists():
        return False
    import torchvision

    return name.lower() in torchvision.models.list_models(torchvision.models)


def configuration(name: str) -> Any:
    import transformers

    path = Path(name).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif not (path.exists() or name.startswith((".", "/", "~")) or name.endswith(".json")):
        path = _download(name)
    if not path.is_file():
        raise InputError(f"{path}: there is no such file")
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


def _download(name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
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
        problem = "has no config.json on the hub. Name the base model"
    except Exception as error:
        problem = f"can't be fetched from the hub ({type(error).__name__}). Check the network"
    raise InputError(f"{name} {problem}, {_ELSEWHERE}")


def model_class(config: Any) -> Any:
    """The class that the config names if it computes a loss, or else the usual one for training."""
    import transformers

    named: list[Any] = [getattr(transformers, name, None) for name in config.architectures or ()]
    _refuse_several_inputs(config, named)
    mappings = (getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _TASKS)
    usual = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    for each in (*named, *usual):
        if (
            getattr(each, "main_input_name", "") in ("input_ids", "pixel_values")
            and "labels" in inspect.signature(each.forward).parameters
            and (each.main_input_name == "input_ids" or "Classification" in each.__name__)
        ):
            return each
    raise InputError(
        f"estimate knows language models and image classifiers, and {config.model_type} is "
        "neither. Use 'allocsim run' on your own script"
    )


def _refuse_several_inputs(config: Any, named: list[Any]) -> None:
    """Refuses a multimodal model, which would be fed only in part and seem to need far less."""
    import transformers

    kinds = {name.partition("_")[0] for name in config.sub_configs} & {"vision", "audio"}
    for each in filter(None, (*named, transformers.MODEL_MAPPING.get(type(config), None))):
        modalities = getattr(each, "input_modalities", ())
        kinds |= {modalities} if isinstance(modalities, str) else set(modalities)
    kinds = {"image" if kind == "vision" else kind for kind in kinds}
    if len(kinds) > 1:
        raise InputError(
            f"{config.model_type} takes {' and '.join(sorted(kinds))}, and estimate can feed a "
            "model only text or only images, so its figure would be too low. Use 'allocsim run' "
            "on your own script"
        )
