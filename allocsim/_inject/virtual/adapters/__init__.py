"""Patches each library as the program imports it. What is particular to one has a file here.

This loads while Python starts, so it delays its imports as ``import_hooks`` does.
"""

import importlib
import os
import sys

from ...import_hooks import ImportHook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

    from .. import compiling, crashes, http_guard, ranks, survey, torch_setup, trackers  # noqa: F401
    from ..values import dispatch  # noqa: F401
    from . import (  # noqa: F401
        bitsandbytes,
        deepspeed,
        diffusers,
        generation,
        hub,
        inductor,
        jax,
        lbfgs,
        lightning,
        peft,
        pipelining,
        pytest,
        safetensors,
        timm,
        transformers,
        vllm,
    )

RANK_VARIABLE = "ALLOCSIM_RANK"

_LIGHTNING = {
    "trainer.trainer": "survey.survey_lightning",
    "loops.fit_loop": "adapters.lightning.follow_fit",
    "loops.training_epoch_loop": "adapters.lightning.validate_early",
    "callbacks.model_checkpoint": "adapters.lightning.save_early",
}
# For each library's module, the function that patches it. The linters see them in the list above.
_ON_IMPORT = {
    "torch": "torch_setup.attach",
    "torch.optim.lbfgs": "adapters.lbfgs.never_converge",
    "torch._dynamo": "compiling.hide_from_dynamo",
    "torch._inductor.fx_passes.pad_mm": "adapters.inductor.pad_products",
    "torch.distributed.checkpoint.default_planner": "ranks.accept_any_plan",
    "torch.distributed.checkpoint.utils": "ranks.coordinate_alone",
    "torch.distributed.tensor._sharding_prop": "compiling.untrace_dtensor",
    **{f"jax_plugins.xla_cuda{n}": "adapters.jax.refuse_the_gpu" for n in (12, 13)},
    "torchvision": "values.dispatch.watch_torchvision",
    "multiprocessing.process": "crashes.note_failures",
    "http.client": "http_guard.guard_http_client",
    "urllib3.connection": "http_guard.note_bodies",
    "logging.handlers": "trackers.guard_logging",
    "hf_xet": "trackers.guard_xet",
    "httpx": "http_guard.guard_httpx",
    "httpx2": "http_guard.guard_httpx",
    "aiohttp": "http_guard.guard_aiohttp",
    "mlflow.tracking._tracking_service.utils": "trackers.silence_mlflow",
    "wandb.apis.public.service_api": "trackers.guard_wandb_service",
    "wandb": "trackers.silence_wandb",
    "huggingface_hub.hf_api": "adapters.hub.skip_pushes",
    "huggingface_hub.file_download": "adapters.hub.fetch_headers_only",
    "safetensors.torch": "adapters.safetensors.save_holes",
    "transformers.training_args": "survey.survey_training_arguments",
    "transformers.trainer_callback": "adapters.transformers.follow_trainer",
    "transformers.generation.utils": "adapters.generation.skip_tokens",
    "transformers.modeling_utils": "adapters.transformers.load_without_weights",
    "diffusers.models.modeling_utils": "adapters.diffusers.load_without_weights",
    "peft.peft_model": "adapters.peft.load_without_weights",
    "bitsandbytes.functional": "adapters.bitsandbytes.adapt",
    "timm.models._builder": "adapters.timm.load_without_weights",
    "deepspeed.ops.op_builder.builder": "adapters.deepspeed.skip_compiled_optimizers",
    "torch.distributed.pipelining.stage": "adapters.pipelining.expect_answers",
    "vllm.engine.arg_utils": "adapters.vllm.skip_missing_tokenizer",
    "vllm.model_executor.model_loader": "adapters.vllm.load_no_weights",
    "vllm.distributed.parallel_state": "adapters.vllm.start_without_peers",
    "vllm.distributed.device_communicators.pynccl_wrapper": "adapters.vllm.use_stand_in_nccl",
    "vllm.v1.executor.abstract": "adapters.vllm.run_one_worker",
    "vllm.v1.worker.gpu_worker": "adapters.vllm.follow_budget",
    "vllm.v1.worker.extensible_kv_cache": "adapters.vllm.follow_extensible_cache",
    "vllm.v1.engine.core_client": "adapters.vllm.stop_at_first_request",
    "vllm.v1.engine.core": "adapters.vllm.stop_when_ready",
    "deepspeed.runtime.engine": "adapters.deepspeed.count_engine_steps",
    **{f"lightning.pytorch.{name}": patch for name, patch in _LIGHTNING.items()},
    **{f"pytorch_lightning.{name}": patch for name, patch in _LIGHTNING.items()},
    "lightning.fabric.utilities.cloud_io": "adapters.lightning.save_holes",
    "lightning_fabric.utilities.cloud_io": "adapters.lightning.save_holes",
}


def install() -> None:
    # A launcher starts every rank, and only one of them runs.
    own = (os.environ[RANK_VARIABLE], "-1", "")
    if (os.environ.get("RANK") or os.environ.get("LOCAL_RANK", "")) not in own:
        os._exit(0)
    ImportHook(_act_on, _ON_IMPORT, _untraced)
    show = sys.excepthook

    def note_and_show(*about: "Any") -> None:
        from ..crashes import hide_own_frames, note_uncaught

        note_uncaught()
        hide_own_frames(about[2])
        show(*about)

    sys.excepthook = note_and_show
    plugins = [*filter(None, os.environ.get("PYTEST_PLUGINS", "").split(",")), f"{__name__}.pytest"]
    os.environ["PYTEST_PLUGINS"] = ",".join(dict.fromkeys(plugins))


def _untraced(execute: "Any") -> "Any":
    """These modules bring in most of their libraries, which would load half as fast if traced."""
    tracer = sys.modules.get(f"{__name__.rpartition('.')[0]}.source.tracer")
    return tracer.untraced(execute) if tracer else execute


def _act_on(module: "ModuleType") -> None:
    home, _, function = _ON_IMPORT[module.__name__].rpartition(".")
    adapter = getattr(importlib.import_module(f"..{home}", __package__), function)
    importlib.import_module("..patching", __package__).apply(adapter, module)
