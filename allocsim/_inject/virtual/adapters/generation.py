"""transformers' ``generate``: runs the model for only some of a long text's tokens.

For each of the others the cache of keys and values grows as it would, and a token is sampled. The
last tokens are real, and they take the most memory.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from torch.nn.modules import module as modules

from .. import factories
from ..journal import note_change, run_config
from ..patching import optional, patch
from ..source.tracer import untraced
from ..usage import BLOCK, usage
from ..users_code import is_users
from ..values.dispatch import unwatched

SHORT_TEXT = 32
"""So many new tokens all run."""
_REAL_AT_EACH_END, _REAL_EVERY = 3, 128
_GLOBAL_HOOKS = modules._global_forward_pre_hooks, modules._global_forward_hooks
_GROWING_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")

always: list[bool] = []
"""``estimate`` skips tokens although it runs every step."""


@optional("generate() runs the model for every token")
def skip_tokens(generation: Any) -> None:
    @patch(generation.GenerationMixin, "_sample", "input_ids", "stopping_criteria")
    def sample_quickly(sample: Any, model: Any, input_ids: Any, *args: Any, **options: Any) -> Any:
        longest = getattr(options.get("stopping_criteria"), "max_length", None) or 0
        count = longest - input_ids.shape[1]
        may_skip = count > SHORT_TEXT and (always or run_config().steps is None)
        if not may_skip or _runs_other_code(model):
            return sample(model, input_ids, *args, **options)
        # The loop looks this name up on the model, and so finds the instance's.
        vars(model)["__call__"] = _Decoder(model, count - 1)
        try:
            return sample(model, input_ids, *args, **options)
        finally:
            del vars(model)["__call__"]


def _runs_other_code(model: Any) -> bool:
    """A hook or a layer of the user's may keep something of each token."""
    hooks = [hook for each in _GLOBAL_HOOKS for hook in each.values()]
    forwards = []
    for module in model.modules():
        hooks += [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        forwards += [type(module).forward, module.forward]
    homes = (getattr(hook, "__module__", None) or "" for hook in hooks)
    codes = (getattr(each, "__code__", None) for each in forwards)
    return any(not home.startswith("transformers.") for home in homes) or any(
        is_users(code.co_filename) for code in codes if code
    )


class _Decoder:
    """Stands for the model in each pass after the prompt's."""

    def __init__(self, model: Any, passes: int) -> None:
        self._model, self._left, self._done = model, passes, 0
        self._last: tuple[type, dict[str, Any], Any] | None = None

    def __call__(self, **inputs: Any) -> Any:
        self._left, self._done = self._left - 1, self._done + 1
        is_due = (
            min(self._left + 1, self._done) <= _REAL_AT_EACH_END or not self._done % _REAL_EVERY
        )
        layers = _growing_layers(inputs.get("cache", inputs.get("past_key_values")))
        if is_due or self._last is None or not layers:
            return self._run(inputs, layers)
        note_change("change.generation")
        _grow(layers)
        kind, fields, (shape, dtype, device) = self._last
        return kind(**fields, logits=factories.empty(shape, dtype=dtype, device=device))

    def _run(self, inputs: dict[str, Any], layers: list[Any]) -> Any:
        before = usage().live - _size_of(layers)
        outputs = self._model(**inputs)
        left = usage().live - _size_of(layers) - before
        fields = dict(outputs)
        logits = fields.pop("logits")
        # A pass that leaves more than its logits behind can't be skipped.
        is_plain = logits.is_cuda and left <= logits.untyped_storage().nbytes() + BLOCK
        layout = logits.shape, logits.dtype, logits.device
        self._last = (type(outputs), fields, layout) if is_plain else None
        return outputs


def _size_of(layers: list[Any]) -> int:
    return sum(t.untyped_storage().nbytes() for each in layers for t in (each.keys, each.values))


@untraced
def _grow(layers: list[Any]) -> None:
    """Adds one token to each."""

    @cache
    def token(shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
        return factories.empty(shape, dtype=dtype, device=device)

    def token_for(held: Any) -> Any:
        return token((*held.shape[:-2], 1, held.shape[-1]), held.dtype, held.device)

    for layer in layers:
        keys, values = token_for(layer.keys), token_for(layer.values)
        with unwatched():
            layer.update(keys, values)
    token.cache_clear()


def _growing_layers(held: Any) -> list[Any]:
    """None of them, unless each of the cache's layers is of a known kind."""
    held = getattr(held, "self_attention_cache", held)
    if type(held).__name__ != "DynamicCache" or getattr(held, "offloading", False):
        return []
    # A recurrent layer's state has one size.
    layers = [each for each in getattr(held, "layers", ()) if hasattr(each, "keys")]
    is_known = all(type(each).__name__ in _GROWING_LAYERS for each in layers)
    return [each for each in layers if each.keys is not None] if is_known else []
