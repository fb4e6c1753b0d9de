"""Describes a call's arguments, and makes fresh results like those of an earlier call."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch

from .. import factories
from ..usage import BLOCK
from ..values.host_copies import Provenance, Value, assign, value_of
from .state import Unprovable, bytes_of

PLAIN = (torch.Tensor, torch.nn.Parameter)


class _Pickler(pickle.Pickler):
    """Takes any structure apart into its tensors and the rest."""

    def __init__(self, structure: Any) -> None:
        super().__init__(file := io.BytesIO())
        self.parts: list[Any] = []
        self._places: dict[int, int] = {}
        try:
            self.dump(structure)
        except Exception as error:
            raise Unprovable from error
        self.skeleton = file.getvalue()

    def persistent_id(self, each: Any) -> int | None:
        if isinstance(each, (torch.nn.Module, FunctionType)):  # What it can see is not followed.
            raise Unprovable
        if not isinstance(each, (torch.Tensor, type)):
            return None
        if id(each) not in self._places:
            self._places[id(each)] = len(self.parts)
            self.parts.append(each)
        return self._places[id(each)]


def describe(arguments: Any) -> tuple[tuple[Any, ...], list[Any]]:
    """What a call's course can depend on, apart from values on the GPU. Then the tensors."""
    pickler = _Pickler(arguments)
    tensors = [each for each in pickler.parts if not isinstance(each, type)]
    kinds = (each for each in pickler.parts if isinstance(each, type))
    return (pickler.skeleton, *kinds, *map(_description, tensors)), tensors


def _description(tensor: Any) -> tuple[Any, ...]:
    if type(tensor) not in PLAIN or tensor.layout != torch.strided or tensor.is_nested:
        raise Unprovable
    content = bytes_of(tensor) if tensor.is_cpu else tensor.device
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, content


class _Tensor(NamedTuple):
    storage: int
    view: tuple[Any, ...]
    """Its offset, shape and strides."""
    dtype: Any
    requires_grad: bool
    value: Value | None


class Template:
    """A call's result, without its memory."""

    def __init__(self, result: Any, older: set[int]) -> None:
        """``older`` has the storages that existed before the call."""
        pickler = _Pickler(result)
        self._skeleton = pickler.skeleton
        self._storages: dict[int, tuple[int, Any]] = {}
        self._parts = [p if isinstance(p, type) else self._of(p, older) for p in pickler.parts]
        self._differentiable = [i for i, p in enumerate(pickler.parts) if _needs_gradient(p)]
        self.size = sum(size + BLOCK for size, _ in self._storages.values() if size)

    def _of(self, tensor: Any, older: set[int]) -> _Tensor:
        _description(tensor)
        storage, value = torch._C._storage_address(tensor), value_of(tensor)
        # A true value may differ from call to call. A made-up one may as well be made up again.
        is_true = value and value.provenance <= Provenance.MIRRORED and tensor.numel()
        if is_true or storage in older or not tensor.is_cuda:
            raise Unprovable
        self._storages[storage] = tensor.untyped_storage().nbytes(), tensor.device
        view = tensor.storage_offset(), tensor.shape, tensor.stride()
        value = value and value._replace(host=value.host.clone())
        return _Tensor(storage, view, tensor.dtype, tensor.requires_grad, value)

    def fill(self, inputs: list[Any], on_backward: Callable[[set[int]], None]) -> Any:
        """``on_backward`` gets the places of the results that a backward pass reaches. It lives
        as long as the graph would.
        """
        storages = {
            key: torch.UntypedStorage(size, device=device)
            for key, (size, device) in self._storages.items()
        }
        parts = [p if isinstance(p, type) else _made(p, storages[p.storage]) for p in self._parts]
        if places := self._differentiable:
            needing = [each for each in inputs if each.requires_grad]
            made = _Skipped.apply([parts[i] for i in places], on_backward, _ANCHOR, *needing)
            for place, tensor in zip(places, made):
                parts[place] = tensor
        unpickler = _Unpickler(io.BytesIO(self._skeleton))
        unpickler.parts = parts
        return unpickler.load()


def differentiable_in(result: Any) -> list[Any]:
    """In the order in which ``Template.fill`` numbers them."""
    return list(filter(_needs_gradient, _Pickler(result).parts))


def _needs_gradient(part: Any) -> bool:
    return not isinstance(part, type) and bool(part.requires_grad)


class _Unpickler(pickle.Unpickler):
    parts: list[Any]

    def persistent_load(self, place: int) -> Any:
        return self.parts[place]


def _made(like: _Tensor, storage: Any) -> Any:
    tensor = factories.empty(0, dtype=like.dtype, device=storage.device).set_(storage, *like.view)
    if like.value:
        assign(tensor, like.value)
    return tensor


_ANCHOR = factories.zeros((), device="cpu", requires_grad=True)


class _Skipped(torch.autograd.Function):  # type: ignore[misc]
    """Stands for the whole graph of a call."""

    @staticmethod
    def forward(ctx: Any, results: list[Any], on_backward: Any, _: Any, *inputs: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.on_backward, ctx.inputs = on_backward, [(t.shape, t.dtype, t.device) for t in inputs]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        ctx.on_backward({place for place, each in enumerate(gradients) if each is not None})
        made = (factories.empty(size, dtype=kind, device=on) for size, kind, on in ctx.inputs)
        return None, None, None, *made
