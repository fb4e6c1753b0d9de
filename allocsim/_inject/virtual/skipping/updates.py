"""What follows a model's call: the backward pass, clipping, and the optimizer's step."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .. import compiling, factories, variation
from ..patching import patch
from ..source.tracer import untraced
from ..usage import usage
from ..values.host_copies import forget
from .calls import learn_gradients
from .skipped_work import TOLERANCE, skipped_work

_last_real_steps: WeakKeyDictionary[Any, tuple[Any, ...]] = WeakKeyDictionary()
_step_counts: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_last_norm: dict[str, Any] = {}


def intercept_updates() -> None:
    @patch(torch.autograd, "_engine_run_backward")
    def run_backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        # Reentrant checkpointing starts a pass within a pass.
        if compiling.is_in_compiled_code() or torch._C._current_graph_task_id() != -1:
            return original(*args, **kwargs)
        if live := usage().live:
            variation.note_backward(live + skipped_work().missing_bytes())
        if not skipped_work().is_watching:
            return original(*args, **kwargs)
        return _run_backward(original, *args, **kwargs)

    @patch(torch.optim.Optimizer, "profile_hook_step", "func")
    def add_hooks(original: Any, func: Any) -> Any:
        @wraps(func)
        def step(*args: Any, **kwargs: Any) -> Any:
            if compiling.is_in_compiled_code():
                return func(*args, **kwargs)
            return _step(func, *args, **kwargs)

        return original(step)

    @patch(torch.nn.utils, "clip_grad_norm_", "parameters")
    def clip(original: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if compiling.is_in_compiled_code() or not (work := skipped_work()).is_watching:
            return original(parameters, *args, **kwargs)
        work.end_stretch()
        if work.is_skipping and _last_norm:
            norm = factories.empty((), **_last_norm)
        else:
            work.allocate_gradients()
            norm = untraced(original)(parameters, *args, **kwargs)
            if type(norm) is torch.Tensor and norm.is_cuda:
                _last_norm.update(dtype=norm.dtype, device=norm.device)
        work.begin_stretch("clipping")
        return norm


def _run_backward(original: Any, *args: Any, **kwargs: Any) -> Any:
    work, (keeps_graph, makes_graph, inputs) = skipped_work(), args[2:5]
    is_plain = bool(kwargs.get("accumulate_grad")) and not (keeps_graph or makes_graph or inputs)
    work.end_stretch()
    if work.graphs and not is_plain:
        work.make_real()
    result = original(*args, **kwargs)
    learn_gradients(is_plain)
    work.begin_stretch("a backward pass")
    return result


def _step(step: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only PyTorch's own optimizers are known to do the same in each step."""
    is_own = step.__module__.startswith("torch.optim.") and not any((*args, *kwargs.values()))
    run = partial(untraced(step) if is_own else step, optimizer, *args, **kwargs)
    if not (work := skipped_work()).is_watching:
        return run()
    live = work.end_stretch().live + work.missing_bytes()
    known, most_live = _last_real_steps.get(optimizer, (None, 0))
    result, plan = None, _plan_of(optimizer) if is_own else None
    if work.is_skipping and plan and plan == known and live <= most_live + TOLERANCE:
        _count_step(optimizer)
    else:
        if is_own or not any((*args, *kwargs.values())):
            work.allocate_gradients()
        result = run()
        _step_counts.pop(optimizer, None)
        _last_real_steps[optimizer] = (
            plan and _plan_of(optimizer),
            max(live, most_live * (plan == known)),
        )
    work.begin_stretch("a step")
    return result


def _plan_of(optimizer: Any) -> tuple[Any, ...]:
    """What decides a step's allocations. A rate matters only where it is 0."""
    plan: list[Any] = [len(optimizer.state), id(optimizer.state)]
    for group in optimizer.param_groups:
        plan += [each.grad is None for each in group["params"]]
        plan += [bool(v) for k, v in group.items() if k != "lr" and isinstance(v, (int, float))]
    return tuple(plan)


def _count_step(optimizer: Any) -> None:
    """Keeps ``state["step"]`` true. The counts on the host become views of one tensor."""
    if optimizer not in _step_counts:
        trained = (
            p for group in optimizer.param_groups for p in group["params"] if p.grad is not None
        )
        counts = [optimizer.state.get(each, {}).get("step") for each in trained]
        counts = [each for each in counts if isinstance(each, torch.Tensor)]
        on_host = [each for each in counts if each.is_cpu]
        joined = _step_counts[optimizer] = torch.stack(on_host or [factories.zeros(())])
        for place, each in enumerate(on_host):
            each.set_(joined.untyped_storage(), place, ())
        for each in counts:
            forget(each)
    _step_counts[optimizer].add_(1)
