"""What the clock or chance may decide in the user's code. Both differ in the real job."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from .calls import callbacks, values_of
from .dependence import Effect, decided
from .flow import Flow, nodes_of
from .memory_use import chosen_at, may_take_memory, sized_at
from .syntax import Place, Source, name_of, statements_in, variable_of
from .unreached import has_run, rest_of_block, sources, untaken_branches

_OF_TIME = ("time", "datetime", "timeit")
_NO_READINGS = ("sleep", "timedelta")
_AS_TEXT = ("strftime", "isoformat", "ctime", "asctime", "str", "format")
_WAITING = ("sleep", "wait")
_TIMERS = ("Timer", "call_later", "add_job", "do")
_DRAWING = {"random", "numpy", "torch"}
_GENERATORS = ("default_rng", "RandomState", "Random", "SystemRandom")
_NUMBERS = ("random", "uniform", "rand", "randint", "randrange", "integers", "binomial")
_PICKING = ("sample", "choice", "choices")
_RESIZING = re.compile("Resize|Crop|Pad|Zoom|Scale$|ScaleJitter|MaxSize")
_TO_ONE_SIZE = re.compile("(Resize|Crop)$")


class _ClockFlow(Flow):
    """The time as text only names a run. The clock is read from the script's start."""

    def reaches(self, node: ast.AST | None) -> bool:
        is_text = name_of(getattr(node, "func", node)) in _AS_TEXT
        return not (is_text or isinstance(node, ast.JoinedStr)) and super().reaches(node)

    def decides(self, source: Source, node: ast.AST | None) -> bool:
        return self.reaches(node)


def effect_of_the_clock(has_threads: bool) -> Effect:
    """The real job takes far longer, so what waits for the clock may yet happen, and threads that
    a sleep kept apart may overlap. ``has_threads`` says that several have called a model.
    """
    calls = _calls()
    bars = (node for _, node in nodes_of(sources()) if name_of(node) == "format_dict")  # tqdm's.
    flow = _ClockFlow(sources(), {*bars, *(c for source, c in calls if _tells_time(source, c))})
    sleeps = [(source.file, call.lineno) for source, call in calls if name_of(call.func) == "sleep"]
    places = [*sleeps * has_threads, *chosen_at(flow), *_not_yet_due(flow, calls)]
    return Effect(places, decided(flow, untaken_branches()), [])


def effect_of_chance() -> Effect:
    """With no seed, another run may take a branch or a rare size that this one's draws didn't."""
    calls = _calls()
    seeded = {source.package_of(call) for source, call in calls if "seed" in name_of(call.func)}
    # Another library's function, such as set_seed, seeds them all.
    unseeded = _DRAWING - seeded if seeded <= {*_DRAWING, None} else set()
    transforms = [
        (source.file, call.lineno)
        for source, call in calls
        if _resizes_by_chance(source, call)
        and ("torch" in unseeded or source.package_of(call) != "torchvision")
    ]
    calls = [(s, c) for s, c in calls if s.package_of(c) in unseeded or _is_unseeded_object(c)]
    draws = _ClockFlow(sources(), {call for source, call in calls if _draws(source, call)})
    rare = _ClockFlow(sources(), {call for _, call in calls if _picks_by_weight(call)})
    picks = _ClockFlow(sources(), {c for _, c in calls if name_of(c.func) in _PICKING})
    padded = [(s.file, c.lineno) for s, c in _calls() if _pads(c) and picks.reaches(c)]
    return Effect([*sized_at(rare), *transforms, *padded], decided(draws, untaken_branches()), [])


def _calls() -> list[tuple[Source, ast.Call]]:
    return [(source, node) for source, node in nodes_of(sources()) if isinstance(node, ast.Call)]


def _tells_time(source: Source, call: ast.Call) -> bool:
    name = name_of(call.func)
    has_timeout = name == "wait" and bool(call.args or call.keywords)
    is_reading = source.package_of(call) in _OF_TIME and name not in _NO_READINGS
    return is_reading or has_timeout or name == "elapsed_time"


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


def _not_yet_due(flow: Flow, calls: list[tuple[Source, ast.Call]]) -> Iterator[Place]:
    """The sleeps that outlasted the job, and the timers that never rang."""
    files = flow.files
    for source, call in calls:
        name = name_of(call.func)
        if name in _WAITING:
            blocks = [(source, rest_of_block(source, source.statement_of(call)))]
        elif name in _TIMERS or (name == "signal" and "SIGALRM" in ast.unparse(call)):
            given = [*call.args, *(each.value for each in call.keywords)]
            functions = [each for each in callbacks(files, given) if hasattr(each, "name")]
            blocks = [(each, f.body) for f in functions for each in files if f in each.parents]
        else:
            continue
        # A lambda, or a method such as Event.set, has no line that would show that it ran.
        if not blocks or any(_is_pending(flow, *each) for each in blocks):
            yield source.file, call.lineno


def _is_pending(flow: Flow, source: Source, block: list[ast.stmt]) -> bool:
    """Whether it never ran, and may take memory or raise a flag that the training loop reads."""
    if any(has_run(source, each) and each.lineno not in source.shared_lines for each in block):
        return False
    sets = any(isinstance(each, (ast.Assign, ast.AugAssign)) for each in statements_in(block))
    return sets or may_take_memory(flow, source, block)
