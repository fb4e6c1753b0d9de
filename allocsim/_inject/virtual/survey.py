"""Notes where the user's lines build, call and train their models, so that --fix can edit them.

The run that does this gives no figure, since looking at a frame's variables keeps them alive.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from itertools import islice
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ...run_record import Journal, Sighting, Site
from .backward import TORCH_FILES
from .equivalence import state_of, treats_samples_apart
from .journal import place_of, run_config, write_journal
from .loss_graph import about_loss, mark_as_mean
from .patching import optional, patch
from .steps import step_counter
from .users_code import INJECTED, is_users

Stack = tuple[Site, ...]

_LARGE = 1 << 20  # In elements.
_FEWEST_LAYERS = 6

_seen: set[tuple[str, Stack, str]] = set()
_built_at: Any = WeakIdKeyDictionary()  # A module may not have a hash until it is built.


class _Thread(threading.local):
    depth = 0
    has_called = False
    """A model has been called, with gradients on, since the last step."""


_thread = _Thread()


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _stack() -> Stack:
    # A dataclass's constructor has no file.
    written = (frame for frame in _frames() if not frame.f_code.co_filename.startswith("<"))
    return tuple(_site(frame) for frame in written if is_users(frame.f_code.co_filename))


def _site(frame: FrameType) -> Site:
    code, line, column = frame.f_code, frame.f_lineno, None
    if hasattr(code, "co_positions"):  # From Python 3.11 on.
        _, end, _, column = next(islice(code.co_positions(), frame.f_lasti // 2, None))
        line = end or line
    return Site(*place_of(code.co_filename, line), column)


def _caller() -> FrameType | None:
    """The user's frame, if nothing but torch lies between it and here."""
    others = (f for f in _frames() if not f.f_code.co_filename.startswith((TORCH_FILES, INJECTED)))
    frame = next(others, None)
    return frame if frame and is_users(frame.f_code.co_filename) else None


def _note(kind: str, stack: Stack | None = None, /, **facts: Any) -> None:
    stack = _stack() if stack is None else stack
    if stack and (key := (kind, stack, repr(facts))) not in _seen:
        _seen.add(key)
        write_journal(Journal(sightings=[Sighting(kind, stack, facts)]))


def _is_new(kind: str, stack: Stack) -> bool:
    is_new = (kind, stack, "") not in _seen
    _seen.add((kind, stack, ""))
    return is_new


def survey_job() -> None:
    @patch(nn.Module, "__init__")
    def construct(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if not torch.compiler.is_compiling():
            _built_at[module] = _stack()

    @patch(nn.Module, "__call__")
    def call(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch._C._current_graph_task_id() != -1:
            return original(module, *args, **kwargs)
        if type(module) is nn.MultiheadAttention and kwargs.get("need_weights", True) and _caller():
            _note("attention")
        is_model = not _thread.depth and any(p.is_cuda for p in islice(module.parameters(), 1))
        is_first = is_model and module.training and _is_new(f"state {id(module)}", _stack())
        before = state_of(module) if is_first else {}
        _thread.depth += 1
        try:
            result = original(module, *args, **kwargs)
            if before and not before.items() <= state_of(module).items():
                _note("changes_itself")
            if is_model:
                _note_call(module, (args, kwargs), result)
            return result
        finally:
            _thread.depth -= 1

    @patch(nn.functional, "cross_entropy", "target")
    def cross_entropy(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        loss = original(*args, **kwargs)
        if not torch.compiler.is_compiling():
            _note_loss(inspect.signature(original).bind(*args, **kwargs).arguments, loss)
        return loss

    @patch(torch.Tensor, "backward")
    def backward(original: Any, loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and _is_new("backward", _stack()):
            frame = next((f for f in _frames() if is_users(f.f_code.co_filename)), None)
            _note(
                "backward",
                **_variables({**frame.f_globals, **frame.f_locals} if frame else {}),
                **about_loss(loss),
            )
        return original(loss, *args, **kwargs)

    @patch(torch.optim.Optimizer, "__init__")
    def optimize(original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        kind, defaults = type(optimizer), optimizer.defaults
        _note(
            "optimizer",
            name=kind.__name__ if kind.__module__.startswith("torch.optim.") else None,
            is_direct=bool(_caller()),
            options=[each for each in ("fused", "foreach") if defaults.get(each, 0) is None],
            has_bitsandbytes=bool(find_spec("bitsandbytes")),
        )

    def zero_grad(original: Any, owner: Any, set_to_none: bool = True) -> None:
        if not torch.compiler.is_compiling() and (_thread.has_called or not set_to_none):
            _note("late_zero_grad")
        original(owner, set_to_none)

    patch(torch.optim.Optimizer, "zero_grad", "set_to_none")(zero_grad)
    patch(nn.Module, "zero_grad", "set_to_none")(zero_grad)

    @patch(torch.utils.data.DataLoader, "__init__")
    def load(original: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        if _caller():
            _note("loader", batch=loader.batch_size)

    step_counter().on_any_step.append(_note_step)


def _note_step(_optimizer: Any) -> None:
    _thread.has_called = False
    _note("step")


def _note_call(module: Any, arguments: Any, result: Any) -> None:
    stack, outputs = _stack(), _tensors_in(result)
    graph = [each.grad_fn for each in outputs if each.grad_fn]
    _thread.has_called |= bool(graph)
    if ("trained", stack, "{}") not in _seen:
        for node in graph:
            node.register_prehook(partial(_note_trained, stack))
    if not _is_new(f"call {bool(graph)} {id(module)}", stack):
        return
    batch = _batch_of(arguments)
    is_simple = not (module.training or arguments[1]) and len(arguments[0]) == 1 and _caller()
    is_batch_first = all(getattr(each, "batch_first", True) for each in module.modules())
    _note(
        "call",
        stack,
        has_graph=bool(graph),
        is_training=module.training,
        is_direct=bool(_caller()),
        is_half=torch.is_autocast_enabled() or next(module.parameters()).element_size() < 4,
        has_rnn=any(isinstance(each, nn.RNNBase) for each in module.modules()),
        has_batch_norm=any(hasattr(each, "running_mean") for each in module.modules()),
        batch=batch if is_batch_first else None,
        is_per_sample=bool(is_simple and isinstance(result, torch.Tensor))
        and treats_samples_apart(module, *arguments[0]),
    )
    pretrained = (each for each in module.modules() if hasattr(each, "name_or_path"))
    model = next((each for each in pretrained if hasattr(type(each), "from_pretrained")), module)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if model in _built_at:
        facts = _about_blocks(model) | _about_transformer(model)
        _note("model", _built_at[model], called_at=[each.line for each in stack], **facts)


def _note_trained(stack: Stack, _gradients: Any) -> None:
    _note("trained", stack)


def _note_loss(given: Mapping[str, Any], loss: Any) -> None:
    if given.get("weight") is None and given.get("reduction", "mean") == "mean":
        mark_as_mean(loss)
    is_plain = given.get("weight") is None and not given["target"].is_floating_point()
    if any(frame.f_code.co_name == "ForCausalLMLoss" for frame in _frames()):
        _note("language_loss")
    elif is_plain and given.get("reduction", "mean") == "mean" and _caller():
        usual = {"ignore_index": -100, "label_smoothing": 0}
        options = {
            name: given[name] for name in usual if given.get(name, usual[name]) != usual[name]
        }
        if given["input"].numel() > _LARGE:
            _note("loss", options=options)


def _tensors_in(value: Any) -> list[Any]:
    leaves = (each for leaf in tree_leaves(value) for each in _values_of(leaf))
    return [each for each in leaves if isinstance(each, torch.Tensor)]


def _values_of(leaf: Any) -> Any:
    return leaf.values() if isinstance(leaf, Mapping) else [leaf]


def _batch_of(value: Any) -> int | None:
    """The first dimension that all its tensors share."""
    sizes = {len(each) for each in _tensors_in(value) if each.dim()}
    return sizes.pop() if len(sizes) == 1 else None


def _variables(names: Mapping[str, Any]) -> dict[str, Any]:
    batches, results = {}, {}
    for name, value in names.items():
        form = "dict" if isinstance(value, Mapping) else "tensor"
        form = "list" if isinstance(value, (list, tuple)) else form
        held = list(value if form == "list" else _values_of(value))
        tensors = [each for each in held if isinstance(each, torch.Tensor)]
        if size := sum(each.numel() for each in tensors if each.grad_fn):
            results[name] = size
        elif tensors and len(tensors) == len(held) and not any(t.requires_grad for t in tensors):
            batches[name] = form, _batch_of(tensors)
    least = max(_LARGE, max(results.values(), default=0) // 8)
    return {"batches": batches, "results": [name for name in results if results[name] > least]}


def _about_blocks(model: Any) -> dict[str, Any]:
    """The outermost kinds of module that repeat, or else how to cut each long Sequential."""
    inner = {
        name: type(each).__name__
        for name, each in model.named_modules()
        if name
        and next(each.children(), None) is not None
        and next(each.parameters(), None) is not None
        if not isinstance(each, (nn.ModuleList, nn.ModuleDict))
    }
    counts = Counter(inner.values())
    repeated = {n: kind for n, kind in inner.items() if counts[kind] > 1 and kind != "Sequential"}
    if not repeated and counts["Sequential"] > 2:
        repeated = {name: kind for name, kind in inner.items() if kind == "Sequential"}
    outermost = (k for n, k in repeated.items() if not any(n.startswith(f"{o}.") for o in repeated))
    sequences = {
        name: segments
        for name, each in model.named_modules()
        if type(each) is nn.Sequential and (segments := _segments_of(list(each)))
    }
    return {"blocks": sorted(set(outermost)), "sequences": sequences}


def _segments_of(layers: list[Any]) -> int | None:
    """About the root of their number. No segment may begin by overwriting its input."""
    count = len(layers)
    for segments in sorted(range(2, count // 2 + 1), key=lambda n: abs(n * n - count)):
        firsts = layers[: count // segments * (segments - 1) : count // segments]
        if count >= _FEWEST_LAYERS and not any(getattr(each, "inplace", 0) for each in firsts):
            return segments
    return None


def _about_transformer(model: Any) -> dict[str, Any]:
    if not hasattr(model, "gradient_checkpointing_enable"):
        return {}
    return {
        "architecture": type(model).__name__,
        "can_checkpoint": bool(model.supports_gradient_checkpointing and model.training),
        "is_checkpointed": bool(model.is_gradient_checkpointing),
        "is_eager": model.config._attn_implementation == "eager",
        "can_adapt": bool(find_spec("peft")) and all(p.requires_grad for p in model.parameters()),
    }


@optional("--fix can't change the arguments of its Trainer")
def survey_training_arguments(module: Any) -> None:
    if run_config().surveys:

        @patch(module.TrainingArguments, "__post_init__")
        def check(original: Any, arguments: Any) -> None:
            original(arguments)
            _note(
                "transformers",
                name=type(arguments).__name__,
                batch=arguments.per_device_train_batch_size,
                evaluation_batch=arguments.per_device_eval_batch_size,
                accumulate=arguments.gradient_accumulation_steps,
            )


@optional("--fix can't change the arguments of its Trainer")
def survey_lightning(module: Any) -> None:
    if run_config().surveys:

        @patch(module.Trainer, "__init__")
        def construct(original: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
            original(trainer, *args, **kwargs)
            _note("lightning", accumulate=trainer.accumulate_grad_batches)
