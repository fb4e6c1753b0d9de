"""What the clock may decide in the user's code. It differs in the real job."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from .calls import callbacks
from .dependence import Effect, decided
from .flow import Flow, nodes_of
from .memory_use import chosen_at, may_take_memory
from .syntax import Place, Source, name_of, statements_in
from .unreached import has_run, rest_of_block, sources, untaken_branches

_OF_TIME = ("time", "datetime", "timeit")
_NO_READINGS = ("sleep", "timedelta")
_AS_TEXT = ("strftime", "isoformat", "ctime", "asctime", "str", "format")
_WAITING = ("sleep", "wait")
_TIMERS = ("Timer", "call_later", "add_job", "do")


class NumberFlow(Flow):
    """A time or a draw as text only names a run. Both are read from the script's start."""

    def reaches(self, node: ast.AST | None) -> bool:
        is_text = name_of(getattr(node, "func", node)) in _AS_TEXT
        return not (is_text or isinstance(node, ast.JoinedStr)) and super().reaches(node)

    def decides(self, source: Source, node: ast.AST | None) -> bool:
        return self.reaches(node)


def effect_of_the_clock(has_threads: bool) -> Effect:
    """The real job takes far longer, so what waits for the clock may yet happen, and threads that
    a sleep kept apart may overlap. ``has_threads`` says that several have called a model.
    """
    calls = calls_run()
    bars = (node for _, node in nodes_of(sources()) if name_of(node) == "format_dict")  # tqdm's.
    flow = NumberFlow(sources(), {*bars, *(c for source, c in calls if _tells_time(source, c))})
    sleeps = [(source.file, call.lineno) for source, call in calls if name_of(call.func) == "sleep"]
    places = [*sleeps * has_threads, *chosen_at(flow), *_not_yet_due(flow, calls)]
    return Effect(places, decided(flow, untaken_branches()), [])


def calls_run() -> list[tuple[Source, ast.Call]]:
    return [(source, node) for source, node in nodes_of(sources()) if isinstance(node, ast.Call)]


def _tells_time(source: Source, call: ast.Call) -> bool:
    name = name_of(call.func)
    has_timeout = name == "wait" and bool(call.args or call.keywords)
    is_reading = source.package_of(call) in _OF_TIME and name not in _NO_READINGS
    return is_reading or has_timeout or name == "elapsed_time"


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
