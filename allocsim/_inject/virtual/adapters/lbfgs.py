"""L-BFGS keeps two copies of the weights for each iteration, and ends a step once it converges."""

from __future__ import annotations

import math
from typing import Any

from ..journal import note_change
from ..patching import patch

_NEVER_MET = {"tolerance_grad": -math.inf, "tolerance_change": -math.inf}


def never_converge(lbfgs: Any) -> None:
    """A loss that is always 1 would end each step at once, and leave the history empty."""

    @patch(lbfgs.LBFGS, "step", "closure")
    def step(original: Any, optimizer: Any, closure: Any) -> Any:
        group = optimizer.param_groups[0]
        if not any(each.is_cuda for each in group["params"]):
            return original(optimizer, closure)
        note_change("change.lbfgs")
        own = {name: group[name] for name in _NEVER_MET}
        group.update(_NEVER_MET)
        try:
            return original(optimizer, closure)
        finally:
            group.update(own)

    # A search that used up the step's evaluations would end it too.
    @patch(lbfgs, "_strong_wolfe", "max_ls")
    def search(original: Any, objective: Any, weights: Any, *args: Any, **options: Any) -> Any:
        if not weights[0].is_cuda:
            return original(objective, weights, *args, **options)
        *found, _ = original(objective, weights, *args, **{**options, "max_ls": 1})
        return *found, 1
