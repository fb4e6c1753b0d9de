"""DeepSpeed: counts the engine's steps, and says what its flat buffers hold."""

from __future__ import annotations

from functools import wraps
from typing import Any

from ..parts import label
from ..skipping.steps import step_counter

# The attributes of its optimizers, for ZeRO's three stages and for plain bf16.
_BUFFERS = {
    "optimizer_state": (
        "fp32_partitioned_groups_flat",
        "single_partition_of_fp32_groups",
        "fp32_groups_flat_partition",
    ),
    "gradients": ("grad_partitions_flat_buffer", "fp32_groups_gradients_flat"),
    "weights": ("fp16_partitioned_groups_flat", "bit16_groups_flat", "bf16_groups_flat"),
}


def count_engine_steps(module: Any) -> None:
    take_step = module.DeepSpeedEngine._take_model_step

    @wraps(take_step)
    def take_one_step(engine: Any, *args: Any, **kwargs: Any) -> Any:
        for part, names in _BUFFERS.items():
            for buffers in (getattr(engine.optimizer, name, ()) for name in names):
                label(part, buffers if isinstance(buffers, (list, tuple)) else [buffers])
        # It steps its optimizer once for each sub-group of the parameters.
        with step_counter().as_one_step():
            return take_step(engine, *args, **kwargs)

    module.DeepSpeedEngine._take_model_step = take_one_step
