"""The user's own lines that could use the GPU, and that the real job may run but this run didn't.

A branch that an option settles, such as ``if args.fp16``, would not run there either.
"""

from __future__ import annotations

import ast
import re
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..users_code import is_users
from .syntax import LOOPS, Source, blocks_of, lines_of, name_of, own_nodes, source_of
from .tracer import hits

Place = tuple[str, int]

_CLOCK = re.compile(r"\btime\(|elapsed|perf_counter|monotonic|\bnow\b")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)

allocated_at: set[Place] = set()
"""The user's lines that are in the stack of an allocation."""


def unreached(has_skipped: bool, invented_at: Iterable[Place]) -> list[str]:
    """``invented_at`` has the lines at which a made-up value decides a branch."""
    places, decided = set(lines_ahead()), set(invented_at)
    for file, source, branch, block in untaken_branches():
        # The real job's clock runs on, whatever was skipped.
        is_timed = _CLOCK.search(ast.unparse(branch.test)) and _may_turn(source, branch, hits[file])
        if is_timed or any((file, line) in decided for line in lines_of(branch.test)):
            places.update(_unrun(file, source, block))
    return as_text(places.union(lines_due_later() if has_skipped else ()))


def lines_due_later() -> Iterator[Place]:
    """Those in branches that a later iteration of a loop may take."""
    for file, source, branch, block in untaken_branches():
        if _may_turn(source, branch, hits[file]):
            yield from _unrun(file, source, block)


def as_text(places: Iterable[Place]) -> list[str]:
    return list(dict.fromkeys(f"{Path(file).name}:{line}" for file, line in sorted(places)))


def lines_ahead() -> list[Place]:
    """What follows the point that the main thread has come to, or at which it failed."""
    if hasattr(sys, "last_traceback"):
        frames = traceback.walk_tb(sys.last_traceback)
    else:
        frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    places: list[Place] = []
    for frame, line in frames:
        file = frame.f_code.co_filename
        if is_users(file) and (source := source_of(file)) and (node := source.statement_at(line)):
            places += _unrun(file, source, _following(source, node))
    return places


def _following(source: Source, statement: ast.stmt) -> Iterator[ast.stmt]:
    inner: ast.AST = statement
    if isinstance(statement, (*LOOPS, ast.With)):
        yield from statement.body
    for outer in source.enclosing(statement):
        for block in blocks_of(outer):
            if isinstance(inner, ast.stmt) and inner in block:
                yield from block[block.index(inner) + 1 :]
        inner = outer


def untaken_branches() -> Iterator[tuple[str, Source, ast.If, list[ast.stmt]]]:
    """Each ``if`` that ran, with each of its sides that didn't."""
    for file, ran in list(hits.items()):
        if not ran or (source := source_of(file)) is None:
            continue
        for branch in source.parents:
            if isinstance(branch, ast.If) and not ran.keys().isdisjoint(lines_of(branch.test)):
                sides = [branch.body, branch.orelse]
                if isinstance(branch.body[-1], (ast.Continue, ast.Break, ast.Return)):
                    sides.append(_rest_of_block(source, branch))
                for side in filter(None, sides):
                    # A count can't tell a body from its test where they share a line.
                    if side[0].lineno == branch.test.end_lineno or not _has_any_run(side, ran):
                        yield file, source, branch, side


def _rest_of_block(source: Source, branch: ast.If) -> list[ast.stmt]:
    block = next((b for b in blocks_of(source.parents[branch]) if branch in b), None)
    return block[block.index(branch) + 1 :] if block else []


def _has_any_run(block: list[ast.stmt], ran: dict[int, int]) -> bool:
    return any(line in ran for statement in block for line in lines_of(statement))


def _may_turn(source: Source, branch: ast.If, ran: dict[int, int]) -> bool:
    """Whether a later iteration may go the other way: the test is in a loop, and about numbers."""
    is_repeated = ran.get(branch.test.lineno, 0) > 1
    if not is_repeated and not any(isinstance(n, LOOPS) for n in source.enclosing(branch)):
        return False
    for node in ast.walk(branch.test):
        if isinstance(node, ast.Mod) or (
            isinstance(node, ast.Call) and name_of(node.func) not in ("isinstance", "hasattr")
        ):
            return True
        if isinstance(node, ast.Compare) and not isinstance(node.ops[0], (ast.Is, ast.IsNot)):
            constants = (n.value for n in ast.walk(node) if isinstance(n, ast.Constant))
            if not any(isinstance(each, str) for each in constants) or isinstance(
                node.ops[0], _ORDERINGS
            ):
                return True
    return False


def _unrun(file: str, source: Source, block: Iterable[ast.stmt]) -> Iterator[Place]:
    """The block's lines that could use the GPU and never ran, and those of what it would call."""
    waiting = [(file, source, list(block))]
    seen: set[str] = set()
    while waiting:
        file, source, body = waiting.pop()
        for statement in source.gpu_statements(body):
            if has_run((file, statement.lineno)):
                continue
            yield file, statement.lineno
            calls = (n for n in own_nodes(statement) if isinstance(n, ast.Call))
            for name in {name_of(call.func) for call in calls} - seen:
                seen.add(name)
                waiting += _definitions(name)


def has_run(place: Place) -> bool:
    """A line that holds a branch and its body counts only if it has allocated."""
    file, line = place
    source = source_of(file)
    if source and line in source.one_line_branches:
        return place in allocated_at
    return line in hits.get(file, ())


def _definitions(name: str) -> Iterator[tuple[str, Source, list[ast.stmt]]]:
    for file in list(hits):
        if source := source_of(file):
            for function in source.functions.get(name, ()):
                if not _has_any_run(function.body, hits[file]):
                    yield file, source, function.body
