"""What would keep a change of --fix from giving the same results."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .skipping.state import draws_outside_torch

_BATCH = 211  # A prime that no usual size is a multiple of, so it shows where the samples are.
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv")
_MOVING = ("_to_copy", "_unsafe_view", "copy_", "clone")


class _Mixing(TorchDispatchMode):  # type: ignore[misc]
    is_found = False

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        given = {each.name: each.default_value for each in operator._schema.arguments}
        given.update(zip(list(given), args), **(kwargs or {}))
        self.is_found = self.is_found or _mixes_samples(operator, given, result)
        return result


def treats_samples_apart(call: Callable[[Any], Any], batch: Any) -> bool:
    """Whether each row of the result follows from its own row of the batch alone."""
    with suppress(Exception), torch.no_grad():
        rows = batch[:1].expand(_BATCH, *batch.shape[1:]).contiguous()
        with _Mixing() as mixing:
            result = call(rows)
        return len(result) == _BATCH and not mixing.is_found
    return False


def _mixes_samples(operator: Any, given: dict[str, Any], result: Any) -> bool:
    name = operator.overloadpacket.__name__
    inputs = [each for each in _tensors(given) if _places(each)]
    if not inputs or name.startswith("new_") or not (outputs := _tensors(result)):
        return False
    if len(_places(outputs[0])) != 1:  # They were pooled, or compared in pairs.
        return True
    if operator.is_view or torch.Tag.pointwise in operator.tags or name in (*_PRODUCTS, *_MOVING):
        return False
    first, dims = inputs[0], given.get("dim", given.get("dims"))
    if dims is not None and name != "stack":
        return _places(first)[0] in [each % first.dim() for each in tree_leaves(dims)]
    if "layer_norm" in name:
        return any(size % _BATCH == 0 for size in given["normalized_shape"])
    is_training = "batch_norm" in name and given.get("training")
    return bool(is_training) or _places(first) != [0]


def _tensors(value: Any) -> list[Any]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def _places(tensor: Any) -> list[int]:
    """The dimensions along which the samples lie."""
    return [dim for dim, size in enumerate(tensor.shape) if size and size % _BATCH == 0]


def state_of(model: Any) -> dict[tuple[int, str], Any]:
    """If a call changes it, checkpointing would change it twice. It rewinds only torch's draws."""
    return {(0, "draws"): draws_outside_torch()} | {
        (id(module), name): _version_of(module, value) if name in module._buffers else value
        for module in model.modules()
        for name, value in (*vars(module).items(), *module._buffers.items())
        if isinstance(value, (int, float)) or (name in module._buffers and value is not None)
    }


def _version_of(module: Any, buffer: Any) -> object:
    """A write through ``.data`` leaves no sign, so a class that names it counts as writing."""
    methods = (getattr(each, "__code__", None) for each in vars(type(module)).values())
    if any(code and "data" in code.co_names and code.co_name != "__init__" for code in methods):
        return object()
    return id(buffer), buffer.is_inference() or buffer._version
