"""What an unseeded random number may decide in the user's code."""

from __future__ import annotations

import ast
import re

from .calls import values_of
from .dependence import Effect, decided
from .memory_use import sized_at
from .syntax import Source, name_of, variable_of
from .timing import NumberFlow, calls_run
from .unreached import sources, untaken_branches

_DRAWING = {"random", "numpy", "torch"}
_GENERATORS = ("default_rng", "RandomState", "Random", "SystemRandom")
_NUMBERS = ("random", "uniform", "rand", "randint", "randrange", "integers", "binomial")
_PICKING = ("sample", "choice", "choices")
_RESIZING = re.compile("Resize|Crop|Pad|Zoom|Scale$|ScaleJitter|MaxSize")
_TO_ONE_SIZE = re.compile("(Resize|Crop)$")


def effect_of_chance() -> Effect:
    """With no seed, another run may take a branch or a rare size that this one's draws didn't."""
    calls = calls_run()
    seeded = {source.package_of(call) for source, call in calls if "seed" in name_of(call.func)}
    # Another library's function, such as set_seed, seeds them all.
    unseeded = _DRAWING - seeded if seeded <= {*_DRAWING, None} else set()
    transforms = [
        (source.file, call.lineno)
        for source, call in calls
        if _resizes_by_chance(source, call)
        and ("torch" in unseeded or source.package_of(call) != "torchvision")
    ]
    free = [(s, c) for s, c in calls if s.package_of(c) in unseeded or _is_unseeded_object(c)]
    draws = NumberFlow(sources(), {call for source, call in free if _draws(source, call)})
    rare = NumberFlow(sources(), {call for _, call in free if _picks_by_weight(call)})
    picks = NumberFlow(sources(), {c for _, c in free if name_of(c.func) in _PICKING})
    padded = [(s.file, c.lineno) for s, c in calls if _pads(c) and picks.reaches(c)]
    return Effect([*sized_at(rare), *transforms, *padded], decided(draws, untaken_branches()), [])


def _draws(source: Source, call: ast.Call) -> bool:
    """Whether it draws a number. Random data, which decides nothing, is drawn outside a test."""
    name = name_of(call.func)
    if _picks_by_weight(call) or (source.package_of(call) == "random" and name in _NUMBERS):
        return True
    test = getattr(source.statement_of(call), "test", None)
    is_random = name in _NUMBERS or "rand" in ast.unparse(call.func)
    return bool(test and is_random and call in ast.walk(test))


def _is_unseeded_object(call: ast.Call) -> bool:
    """Whether it is a method of a generator of its own, which no global seed reaches."""
    owner = getattr(call.func, "value", None)
    made = [owner, *values_of(sources(), variable_of(owner))] if owner else []
    bare = (n for n in made if isinstance(n, ast.Call) and not (n.args or n.keywords))
    return any(name_of(each.func) in _GENERATORS for each in bare)


def _picks_by_weight(call: ast.Call) -> bool:
    """From a list that is written out, so one of its items may be rare."""
    name, keywords = name_of(call.func), {each.arg for each in call.keywords}
    has_weights = bool(keywords & {"p", "weights", "cum_weights"}) or (
        name == "choices" and len(call.args) > 1
    )
    if not (name in ("choice", "choices") and has_weights and call.args):
        return False
    options = [call.args[0], *values_of(sources(), variable_of(call.args[0]))]
    return any(isinstance(each, (ast.List, ast.Tuple)) for each in options)


def _pads(call: ast.Call) -> bool:
    """Whether it makes every sample as long as the longest."""
    asked = (getattr(each.value, "value", None) for each in call.keywords if each.arg == "padding")
    return name_of(call.func) == "pad_sequence" or str(next(asked, None)) in ("True", "longest")


def _resizes_by_chance(source: Source, call: ast.Call) -> bool:
    """Whether it is a library's transform that may seldom give a sample another size."""
    odds = [each.value for each in call.keywords if each.arg == "p"]
    odds += call.args[1:2] if name_of(call.func) in ("RandomApply", "RandomChoice") else ()
    if not odds or getattr(odds[0], "value", None) in (0, 0.5, 1):
        return False
    chain = getattr(source.parents[call], "elts", [call])
    for later in chain[chain.index(call) + 1 :]:
        is_sure = all(each.arg != "p" for each in getattr(later, "keywords", ()))
        if is_sure and _TO_ONE_SIZE.search(name_of(getattr(later, "func", None))):
            return False
    return any(_RESIZING.search(name_of(each)) for each in ast.walk(call))
