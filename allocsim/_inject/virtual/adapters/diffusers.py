"""diffusers: loads a folder without weights."""

from __future__ import annotations

from functools import wraps
from pathlib import Path
from typing import Any

import torch

from ..weights.stand_ins import lacks_weights, new_folder, with_placeholders


def load_without_weights(modeling: Any) -> None:
    load = modeling.ModelMixin.from_pretrained.__func__

    @wraps(load)
    def from_pretrained(kind: Any, pretrained_model_name_or_path: Any, **options: Any) -> Any:
        place, subfolder = pretrained_model_name_or_path, options.get("subfolder") or ""
        if lacks_weights(folder := Path(place, subfolder), kind.config_name):
            place = new_folder(folder)
            with torch.device("meta"):
                model = kind.from_config(kind.load_config(folder))
            with_placeholders(model).save_pretrained(
                Path(place, subfolder), variant=options.get("variant")
            )
        return load(kind, place, **options)

    modeling.ModelMixin.from_pretrained = classmethod(from_pretrained)  # type: ignore[arg-type]
