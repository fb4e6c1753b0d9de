"""The values of the device's storages, kept as copies on the host."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from .. import factories
from ..cuda_stubs import may_be_written, write_clock

Tensor = Any

DISCRETE = {torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64}
_NUMBERS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_TensorType = torch.Tensor
_MOST_DISCRETE_BYTES, _MOST_OTHERS = 32 << 20, 1 << 16
_MOST_GUESSED_BYTES = 1 << 20

# Unlike untyped_storage(), this adds no reference, by whose number autograd reuses a buffer.
_address = torch._C._storage_address


class Provenance(IntEnum):
    TRUE = 0
    MIRRORED = 1
    """A collective's result, which is true if the other ranks hold what this one does."""
    CHOSEN = 2
    """Spread evenly, as the experts or tokens that unknown scores would have picked."""
    GUESSED = 3
    """Computed as if every unknown number were 1."""
    ZERO = 4
    """Read by C++ code from memory that no tensor stands for."""


class Value(NamedTuple):
    host: Tensor
    provenance: Provenance


class _Content(NamedTuple):
    bytes: Any
    """A storage on the host, or None if every element is ``constant``."""
    constant: Tensor
    provenance: Provenance
    finalizer: Any
    time: int
    """When it was last known to hold, by ``write_clock``."""
    recipe: Any = None
    """Stands for the bytes, as ``recipes.py`` says."""
    is_shared: bool = False
    """A recipe needs the bytes as they are."""

    @property
    def held(self) -> Any:
        return self.recipe or (self.constant if self.bytes is None else self.bytes)


_contents: dict[int, _Content] = {}


def _content_at(address: int) -> _Content | None:
    """A custom kernel or a graph's replay may have written to whatever it was given."""
    content = _contents.get(address)
    if content is None or content.time == (now := write_clock()):
        return content
    storage = content.finalizer()
    if storage is not None and may_be_written(storage.data_ptr(), storage.nbytes(), content.time):
        if content.recipe:
            del _contents[address]
            return None
        content = content._replace(provenance=max(content.provenance, Provenance.GUESSED))
    _contents[address] = content = content._replace(time=now)
    return content


def is_small(tensor: Tensor) -> bool:
    return bool(tensor.numel() <= _most(tensor))


def is_worth_guessing(tensor: Tensor) -> bool:
    """Integers may decide sizes. Many plain bytes are other numbers in disguise, as in FSDP."""
    is_raw = tensor.dtype == torch.uint8 and tensor.numel() > _MOST_GUESSED_BYTES
    return tensor.dtype in DISCRETE and not is_raw


def _most(tensor: Tensor) -> int:
    return (
        _MOST_DISCRETE_BYTES // int(tensor.element_size())
        if tensor.dtype in DISCRETE
        else _MOST_OTHERS
    )


def is_constant(host: Tensor) -> bool:
    return host.numel() == 1 or not any(host.stride())


def guess(tensor: Tensor) -> Value:
    return Value(factories.ones((), dtype=tensor.dtype).expand(tensor.shape), Provenance.GUESSED)


def value_of(tensor: Tensor) -> Value | None:
    if tensor.layout != torch.strided:
        return None
    if not tensor.is_cuda:
        return Value(tensor.detach(), Provenance.TRUE)
    content = _content_at(_address(tensor))
    if content is None:
        return None if tensor.numel() else Value(_blank(tensor), Provenance.TRUE)
    if content.recipe:
        return None
    if content.bytes is None:
        fits = content.constant.dtype == tensor.dtype
        return Value(content.constant.expand(tensor.shape), content.provenance) if fits else None
    if content.bytes.nbytes() != (size := tensor.untyped_storage().nbytes()):
        if not 0 < size <= _most(tensor) * tensor.element_size():
            return None
        content.bytes.resize_(size)  # As resize_() did on the device, keeping what was there.
    return Value(_view(content.bytes, tensor), content.provenance)


def assign(tensor: Tensor, value: Value | None) -> None:
    """Sets a tensor's value, or with None forgets it. ``value.host`` is broadcast to its shape."""
    if tensor.layout != torch.strided:  # A sparse tensor's parts have their own values.
        return
    if not tensor.is_cuda:
        if value is not None:
            tensor.detach().copy_(value.host)
    elif tensor.dtype in DISCRETE and (value or is_worth_guessing(tensor)):
        _keep(tensor, value or guess(tensor))
    elif value is None or is_making_gradients():
        forget(tensor)
    else:
        _keep(tensor, value)


def has_recipe(tensor: Tensor) -> bool:
    content = _content_at(_address(tensor)) if tensor.layout == torch.strided else None
    return bool(content and content.recipe)


def is_part_of_large(tensor: Tensor) -> bool:
    """Whether it is a view of a known storage that has no bytes here to write into."""
    content = _content_at(_address(tensor)) if tensor.layout == torch.strided else None
    if content is None or content.bytes is not None:
        return False
    return bool(tensor.nbytes != tensor.untyped_storage().nbytes())


def true_contents() -> Iterator[tuple[Any, Any]]:
    """Each storage whose content is true, with its recipe, bytes or constant."""
    for content in filter(None, map(_content_at, list(_contents))):
        if content.provenance == Provenance.TRUE and (storage := content.finalizer()) is not None:
            yield storage, content.held


def keep_recipe(tensor: Tensor, recipe: Any) -> None:
    finalizer = _finalizer(tensor.untyped_storage(), address := _address(tensor))
    _contents[address] = _Content(None, None, Provenance.TRUE, finalizer, write_clock(), recipe)


def shared_content(tensor: Tensor) -> Any:
    """The recipe, bytes or constant of its storage, if that is true. Nothing will change it."""
    content = _content_at(address := _address(tensor))
    if content is None or content.provenance != Provenance.TRUE:
        return None
    if content.recipe:
        return content.recipe if content.recipe.size == tensor.untyped_storage().nbytes() else None
    if value_of(tensor) is None:
        return None
    _contents[address] = content._replace(is_shared=True)
    return content.held


def forget(tensor: Tensor) -> None:
    _contents.pop(_address(tensor), None)


def is_unknown_number(tensor: Any) -> bool:
    """Whether it is a floating-point tensor on the GPU, of which nothing is known."""
    return (
        isinstance(tensor, _TensorType)
        and tensor.is_cuda
        and tensor.dtype in _NUMBERS
        and _address(tensor) not in _contents
    )


def is_making_gradients() -> bool:
    return torch._C._current_graph_task_id() != -1 and not torch.is_grad_enabled()


def _keep(tensor: Tensor, value: Value) -> None:
    if tensor.numel() == 0:
        return
    storage, address = tensor.untyped_storage(), _address(tensor)
    size, old = storage.nbytes(), _content_at(address)
    _contents.pop(address, None)
    is_whole = tensor.numel() * tensor.element_size() == size
    provenance = (
        value.provenance if is_whole or old is None else max(value.provenance, old.provenance)
    )
    finalizer = _finalizer(storage, address)
    if size > _most(tensor) * tensor.element_size():
        if is_whole and is_constant(value.host):
            constant = value.host[(0,) * value.host.dim()].to(tensor.dtype, copy=True)
            _contents[address] = _Content(None, constant, provenance, finalizer, write_clock())
        return
    if old is not None and old.bytes is not None and old.bytes.nbytes() == size:
        host = old.bytes.clone() if old.is_shared else old.bytes
    elif old is not None and old.recipe and not is_whole:
        return
    elif is_whole or tensor.dtype in DISCRETE:  # The rest of it has yet to be written.
        host = torch.UntypedStorage(size) if is_whole else torch.UntypedStorage(size).fill_(0)
    else:
        return
    try:
        _view(host, tensor).copy_(value.host)
    except RuntimeError:  # Its elements overlap, or the host lacks its type.
        return
    _contents[address] = _Content(host, None, provenance, finalizer, write_clock())


def _finalizer(storage: Any, address: int) -> Any:
    return weakref.ref(storage, lambda _, forget=_contents.pop: forget(address, None))  # type: ignore[misc]


def _blank(tensor: Tensor) -> Tensor:
    return factories.empty(tensor.shape, dtype=tensor.dtype)


def _view(host: Any, tensor: Tensor) -> Tensor:
    return view_of(host, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))


def view_of(host: Any, dtype: Any, place: tuple[Any, ...]) -> Tensor:
    """``place`` has the offset, the shape and the strides."""
    return factories.empty(0, dtype=dtype).set_(host, *place)
