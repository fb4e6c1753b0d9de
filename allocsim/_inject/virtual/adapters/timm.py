"""timm: loads a folder without weights."""

from __future__ import annotations

from functools import wraps
from pathlib import Path
from typing import Any

from ..journal import note_change
from ..weights.stand_ins import lacks_weights


def load_without_weights(builder: Any) -> None:
    load = builder.load_pretrained

    @wraps(load)
    def load_pretrained(model: Any, pretrained_cfg: Any = None, *args: Any, **more: Any) -> None:
        about = pretrained_cfg or {}
        if about.get("source") == "local-dir" and lacks_weights(Path(about["file"]), "config.json"):
            # timm loads on the host, so the GPU sees no difference.
            note_change("change.config_only", folder=Path(about["file"]).resolve().name)
        else:
            load(model, pretrained_cfg, *args, **more)

    builder.load_pretrained = load_pretrained
