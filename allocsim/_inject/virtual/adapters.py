"""Patches each library as the program imports it.

This loads while Python starts, so it delays its imports as ``import_hooks`` does.
"""

import importlib
import os

from ..import_hooks import ImportHook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

    from . import http_guard, ranks, stopping, torch_setup, trackers  # noqa: F401
    from .values import dispatch  # noqa: F401

# For each library's module, the function that patches it. The linters see them in the list above.
_ON_IMPORT = {
    "torch": "torch_setup.attach",
    "torch._dynamo": "values.dispatch.hide_from_dynamo",
    "torch.distributed.checkpoint.default_planner": "ranks.accept_any_plan",
    "torchvision": "values.dispatch.watch_torchvision",
    "multiprocessing.process": "stopping.note_failures",
    "http.client": "http_guard.guard_http_client",
    "urllib3.connection": "http_guard.note_bodies",
    "logging.handlers": "trackers.guard_logging",
    "hf_xet": "trackers.guard_xet",
    "httpx": "http_guard.guard_httpx",
    "httpx2": "http_guard.guard_httpx",
    "aiohttp": "http_guard.guard_aiohttp",
    "huggingface_hub.hf_api": "trackers.silence_hub",
    "mlflow.tracking._tracking_service.utils": "trackers.silence_mlflow",
    "wandb.apis.public.service_api": "trackers.guard_wandb_service",
    "wandb": "trackers.silence_wandb",
}


def install() -> None:
    # A launcher starts every rank, and only the first one runs.
    if any(os.environ.get(name, "0") not in ("0", "-1", "") for name in ("RANK", "LOCAL_RANK")):
        os._exit(0)
    ImportHook(_act_on, _ON_IMPORT)


def _act_on(module: "ModuleType") -> None:
    home, _, function = _ON_IMPORT[module.__name__].rpartition(".")
    getattr(importlib.import_module(f".{home}", __package__), function)(module)
