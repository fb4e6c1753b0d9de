"""Everything that a model's call can see, apart from its arguments.

That is each object that the model refers to, and each global that the user's code among them names.
A reference to any of them would keep tensors alive. So ``Layout`` keeps only the way to them, and
compares their addresses.
"""

from __future__ import annotations

import ctypes
import dis
import gc
import logging
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from operator import attrgetter, itemgetter
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from ..users_code import is_users

_MOST_OBJECTS, _LARGEST_ARRAY = 300_000, 1 << 16
_SCALARS = (int, float, complex, str, bytes, type(None), torch.dtype, torch.device, range)
_OF_A_TENSOR = attrgetter("requires_grad", "nbytes", "dtype")
_GLOBAL_HOOKS = [v for k, v in vars(torch.nn.modules.module).items() if k.startswith("_global_")]
_SETTINGS = (
    *(torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype),
    *(torch.is_autocast_enabled, torch.is_autocast_cache_enabled, torch._C._cuda_getDevice),
    *(torch._C._get_cudnn_enabled, torch._C._get_cudnn_benchmark, torch._C._get_math_sdp_enabled),
    *(torch._C._get_flash_sdp_enabled, torch._C._get_mem_efficient_sdp_enabled),
    *(torch._C._get_cudnn_sdp_enabled, torch._C._get_cudnn_deterministic),
    *(torch._C._get_deterministic_algorithms, lambda: torch.get_autocast_dtype("cuda")),
    lambda: torch._C._cuda_getCurrentStream(torch._C._cuda_getDevice()),
    # Dispatch modes, functorch's transforms and the JIT's tracer.
    lambda: repr(torch._C._dispatch_tls_local_include_set()),
)


class Unprovable(Exception):  # noqa: N818
    """The call involves something whose changes can't be seen."""


def settings() -> tuple[Any, ...]:
    """PyTorch's own switches that can change what an operator allocates."""
    if _has_saving_hooks():  # As in checkpointing, which will call the model again.
        raise Unprovable
    return tuple([read() for read in _SETTINGS])


def _has_saving_hooks() -> bool:
    """Only the newest releases tell. The others refuse to disable them while one is set."""
    autograd = torch._C._autograd
    if not autograd._saved_tensors_hooks_is_enabled():
        return False
    try:
        autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        return True
    finally:
        autograd._saved_tensors_hooks_enable()
    return False


def side_effects() -> tuple[Any, ...]:
    """What shows that a call has drawn on the host, or left a hook for its backward pass.

    A draw on the GPU matters only if it is read.
    """
    return draws_outside_torch(), bytes_of(torch.get_rng_state()), RemovableHandle.next_id


def draws_outside_torch() -> tuple[Any, ...]:
    """The states of Python's and NumPy's global generators."""
    numpy = sys.modules.get("numpy.random")
    of_numpy = numpy and (state := numpy.get_state()) and (state[1].tobytes(), *state[2:])
    return random.getstate(), of_numpy


def bytes_of(array: Any) -> bytes:
    """The content of a small tensor on the host, or of a NumPy array."""
    if array.nbytes > _LARGEST_ARRAY:
        raise Unprovable
    if not isinstance(array, torch.Tensor):
        return bytes(array.tobytes())
    dense = array.detach().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


class _Level(NamedTuple):
    """The objects at one distance from the model. Each function picks some of them."""

    names: list[tuple[dict[str, Any], str]]
    containers: Callable[[Any], Sequence[Any]]
    tensors: Callable[[Any], Sequence[Any]]
    arrays: Callable[[Any], Sequence[Any]]


class State(NamedTuple):
    addresses: int
    """A hash. While it stays the same, so does the layout."""
    details: int
    tensors: list[Any]


class Layout:
    def __init__(self, module: Any) -> None:
        self._levels: list[_Level] = []
        self._scalars: list[Any] = []
        """Kept alive, so that no other value takes the address of one."""
        level, names = [module, *_GLOBAL_HOOKS], []  # type: ignore[var-annotated]
        seen = {
            *map(id, level),
            *(id(getattr(m, "__dict__", m)) for m in list(sys.modules.values())),
        }
        while level or names:
            found = _referents(level, names)
            if len(seen) + len(found) > _MOST_OBJECTS:
                raise Unprovable
            places: dict[str, list[int]] = {"container": [], "tensor": [], "array": []}
            next_names = []
            for place, each in enumerate(found):
                if issubclass(type(each), _SCALARS):
                    self._scalars.append(each)
                elif id(each) not in seen:
                    seen.add(id(each))
                    places.get(_kind_of(each), []).append(place)
                    next_names += _names_in(each)
                    if isinstance(each, FunctionType):
                        seen.add(id(each.__globals__))
            self._levels.append(_Level(names, *map(_picker, places.values())))
            level, names = list(self._levels[-1].containers(found)), next_names

    def read(self, module: Any) -> State | None:
        """None if the objects no longer lie as they did."""
        # DDP notes whether its last call synchronised, which only decides a broadcast of buffers.
        if vars(module).get("require_forward_param_sync") is not False:
            return self._read(module)
        module.require_forward_param_sync = True
        try:
            return self._read(module)
        finally:
            module.require_forward_param_sync = False

    def _read(self, module: Any) -> State | None:
        level: Sequence[Any] = [module, *_GLOBAL_HOOKS]
        addresses, tensors, arrays = [], [], []  # type: ignore[var-annotated]
        try:
            for each in self._levels:
                found = tuple(_referents(level, each.names))
                # A tuple is an array of addresses, and this is ten times as fast as id().
                addresses.append(ctypes.string_at(id(found) + tuple.__basicsize__, 8 * len(found)))
                level = each.containers(found)
                tensors += each.tensors(found)
                arrays += each.arrays(found)
            details = hash((*map(_OF_A_TENSOR, tensors), *map(bytes_of, arrays)))
        except (AttributeError, IndexError, RuntimeError):
            return None
        return State(hash(tuple(addresses)), details, tensors)


def _referents(level: Sequence[Any], names: list[tuple[dict[str, Any], str]]) -> list[Any]:
    return gc.get_referents(*level) + [space.get(name) for space, name in names]


def _picker(places: list[int]) -> Callable[[Any], Sequence[Any]]:
    return itemgetter(*places) if places[1:] else lambda found: [found[i] for i in places]


def _kind_of(each: Any) -> str:
    kind = type(each)
    if issubclass(kind, torch.Tensor):
        return "array" if each.is_cpu else "tensor"
    if hasattr(kind, "__array_interface__") and hasattr(kind, "tobytes"):
        return "array"
    if issubclass(kind, type):
        return "container" if is_users_class(each) else "constant"
    if issubclass(kind, (ModuleType, CodeType, logging.Logger)):
        return "constant"
    if each is random._inst:
        return "constant"
    # An iterator or a generator of random numbers changes unseen.
    if any(
        hasattr(kind, name) for name in ("__next__", "getrandbits", "random_raw", "initial_seed")
    ):
        raise Unprovable
    return "container"


def is_users_class(kind: type) -> bool:
    return _is_users_module(sys.modules.get(kind.__module__))


def _is_users_module(module: Any) -> bool:
    if module is None:  # It was loaded from a path.
        return True
    file = vars(module).get("__file__")
    return is_users(file) if isinstance(file, str) else module.__name__ == "__main__"


def _names_in(each: Any) -> list[tuple[dict[str, Any], str]]:
    """The globals that a function of the user's names, or all of a module of theirs."""
    if type(each) is FunctionType and is_users(each.__code__.co_filename):
        return [(each.__globals__, name) for name in _globals_of(each.__code__)]
    if type(each) is ModuleType and _is_users_module(each):
        return [(vars(each), name) for name in vars(each) if not name.startswith("__")]
    return []


@cache
def _globals_of(code: CodeType) -> list[str]:
    def named(code: CodeType) -> Iterator[str]:
        yield from (i.argval for i in dis.get_instructions(code) if i.opname.endswith("_GLOBAL"))
        for inner in code.co_consts:
            yield from named(inner) if isinstance(inner, CodeType) else ()

    return sorted(set(named(code)))
