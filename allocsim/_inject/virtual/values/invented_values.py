"""Results for operators that choose by unknown numbers, picked so as not to understate memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Optional

import torch

from .. import factories
from .host_copies import Provenance, Tensor, Value, is_small
from .operator_call import Call

Invented = Optional[Value]

# Choices begin this far along. Special tokens lie at a vocabulary's ends, and this stays clear of
# them also where several beams' vocabularies are laid end to end.
_FIRST_CHOICE = (math.sqrt(5) - 1) / 2


def _spread(call: Call, indices: Tensor) -> Invented:
    """Indices that cycle through the choices, so every expert gets its share and no text ends
    early.
    """
    scores = call["self"]
    if not scores.is_floating_point() or indices.dtype != torch.int64:
        return None
    if not is_small(indices) or not indices.numel() * scores.dim():
        return None
    dim = -1 if call.operator.name == "multinomial" else call["dim"]
    choices = scores.numel() if dim is None else scores.shape[dim]
    first = int(choices * _FIRST_CHOICE)
    if dim is None or indices.dim() < scores.dim():
        spread = factories.arange(indices.numel()).view(indices.shape)
    else:
        rows = indices.shape[: dim % scores.dim()] + indices.shape[dim % scores.dim() + 1 :]
        each = indices.shape[dim]
        starts = factories.arange(math.prod(rows)).view(*rows, 1) * (each if each < choices else 1)
        spread = (starts + factories.arange(each)).movedim(-1, dim)
    return Value((spread + first) % choices, Provenance.CHOSEN)


def _either_is_larger(call: Call, _: Tensor) -> Invented:
    """A comparison of two unknown numbers is true, so that a beam search keeps going."""
    return Value(factories.tensor(True), Provenance.GUESSED) if call.unknown == 2 else None


def _even_odds(call: Call, output: Tensor) -> Invented:
    if not is_small(output) or not output.numel() * output.dim():
        return None
    return Value(factories.tensor(1 / output.shape[call["dim"]]), Provenance.GUESSED)


def _nothing_overflowed(call: Call, output: Tensor) -> Invented:
    return Value(factories.zeros(()), Provenance.GUESSED) if output is call["found_inf"] else None


def succeeded(result: str) -> Invented:
    """A result of a solver, whose ``info`` says that the matrix was not singular."""
    return Value(factories.zeros(()), Provenance.GUESSED) if result == "info" else None


INVENTED_VALUES: dict[str, Callable[[Call, Tensor], Invented]] = {
    **dict.fromkeys(("argmax", "argmin", "max", "min", "multinomial", "sort", "topk"), _spread),
    **dict.fromkeys(("gt", "lt"), _either_is_larger),
    "_softmax": _even_odds,
    "_amp_foreach_non_finite_check_and_unscale_": _nothing_overflowed,
}
