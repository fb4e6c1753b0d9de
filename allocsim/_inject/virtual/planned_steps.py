"""How many steps the job would take, where its trainer knows."""

from __future__ import annotations

import math
import sys
import traceback


def planned_steps() -> int | None:
    """Call it from inside an optimizer's step, when the trainer is on the stack."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        planned = None
        if module == "transformers.trainer":
            planned = getattr(getattr(frame.f_locals.get("self"), "state", None), "max_steps", None)
        elif module.endswith(("lightning.trainer.trainer", "lightning.pytorch.trainer.trainer")):
            planned = getattr(frame.f_locals.get("self"), "estimated_stepping_batches", None)
        if planned and 0 < planned < math.inf:
            return int(planned)
    return None
