"""The user's own lines that the real job may run, and that this run didn't."""

from __future__ import annotations

import ast
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..journal import text_of
from ..users_code import is_users
from .syntax import (
    LOOPS,
    Place,
    Source,
    blocks_of,
    lines_of,
    name_of,
    own_nodes,
    source_of,
    statements_in,
    test_of,
)
from .tracer import hits, is_displaced

_JUMPS = (ast.Continue, ast.Break, ast.Return, ast.Raise)
_IDLE = (ast.Pass, ast.Break, ast.Continue, ast.Raise, ast.Global, ast.Nonlocal, ast.Try)

allocated_at: set[Place] = set()
"""The user's lines that are in the stack of an allocation."""
read_at: set[Place] = set()
"""Those that have read a made-up value from the GPU."""


class Untaken(NamedTuple):
    """One side of an ``if`` that ran, or the body of a loop that went through nothing."""

    source: Source
    test: ast.expr
    block: list[ast.stmt]


def sources() -> list[Source]:
    """The user's files of which a line has run."""
    files = {*hits, *(file for file, _ in allocated_at)}
    return list(filter(None, map(source_of, sorted(files))))


def untaken_branches() -> Iterator[Untaken]:
    for source in sources():
        ran = hits.get(source.file, set())
        for node in source.parents:
            test = test_of(node)
            if test is None or (ran.isdisjoint(lines_of(test)) and not is_displaced()):
                continue
            sides = blocks_of(node)
            if isinstance(node, ast.If) and any(isinstance(s[-1], _JUMPS) for s in sides):
                sides.append(rest_of_block(source, node))
            for side in filter(None, sides):
                has_side_run = any(has_run(source, each) for each in statements_in(side))
                if not has_side_run or _is_hidden_by_its_test(source, node, side[0]):
                    yield Untaken(source, test, side)


def _is_hidden_by_its_test(source: Source, branch: ast.AST, first: ast.stmt) -> bool:
    """Whether they share a line, whose allocations may all be the test's."""
    if not (isinstance(branch, ast.If) and first.lineno in lines_of(branch.test)):
        return False
    calls = (each for each in ast.walk(branch.test) if isinstance(each, ast.Call))
    has_call = any(source.package_of(each) not in ("random", "time", "numpy") for each in calls)
    return has_call or (source.file, first.lineno) in read_at


def has_run(source: Source, statement: ast.stmt) -> bool:
    """A body that shares its line with its test counts only if it has allocated."""
    parent = source.parents[statement]
    if isinstance(parent, (ast.If, *LOOPS)) and parent.lineno == statement.lineno:
        return (source.file, statement.lineno) in allocated_at
    return not hits.get(source.file, set()).isdisjoint(lines_of(statement))


def has_allocated(source: Source, node: ast.stmt | ast.expr) -> bool:
    return any((source.file, line) in allocated_at for line in lines_of(node))


def lines_run() -> Iterator[Place]:
    for source in sources():
        statements = (each for each in source.parents if isinstance(each, ast.stmt))
        lines = {each.lineno: has_run(source, each) for each in statements}  # The innermost last.
        yield from ((source.file, line) for line, has in lines.items() if has)


def not_reached(is_cut_short: bool, decided: Sequence[Untaken] = ()) -> list[str]:
    """``decided`` has the branches that a made-up value kept from running."""
    if is_displaced():
        return []
    branches = [*decided, *filter(_may_turn, untaken_branches() if is_cut_short else ())]
    blocks = [*_blocks_ahead(), *((each.source, each.block) for each in branches)]
    settled = (each for each in untaken_branches() if not (each in branches or _may_turn(each)))
    unrun = _unrun(blocks, {s for each in settled for s in statements_in(each.block)})
    return as_text({*unrun} - {(each.source.file, each.test.lineno) for each in decided})


def as_text(places: Iterable[Place]) -> list[str]:
    return list(dict.fromkeys(text_of(*place) for place in sorted(places)))


def _blocks_ahead() -> Iterator[tuple[Source, list[ast.stmt]]]:
    """What follows the point that the main thread has come to, or at which it failed."""
    if hasattr(sys, "last_traceback"):
        frames = traceback.walk_tb(sys.last_traceback)
    else:
        frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    for frame, line in frames:
        file = frame.f_code.co_filename
        if is_users(file) and (source := source_of(file)) and (node := source.statement_at(line)):
            if isinstance(node, (*LOOPS, ast.With)):
                yield source, node.body
            for each in (node, *source.enclosing(node)):
                if isinstance(each, ast.stmt) and not hasattr(each, "name"):
                    yield source, rest_of_block(source, each)


def rest_of_block(source: Source, statement: ast.stmt) -> list[ast.stmt]:
    block = next((b for b in blocks_of(source.parents[statement]) if statement in b), None)
    return block[block.index(statement) + 1 :] if block else []


def _may_turn(branch: Untaken) -> bool:
    """Whether a later iteration may take it, unlike one that an option settles."""
    source, test = branch.source, branch.test
    around = list(source.enclosing(source.parents[test]))
    loops = [each for each in around if isinstance(each, LOOPS)]
    if not loops and isinstance(around[-1], ast.Module):
        return False
    stores = (n for loop in loops[-1:] for n in ast.walk(loop) if hasattr(n, "ctx"))
    changing = {name_of(each) for each in stores if isinstance(each.ctx, ast.Store)}
    return any(
        isinstance(node, (ast.Call, ast.BinOp, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.In))
        or (isinstance(node, ast.Constant) and type(node.value) is int)
        or name_of(node) in changing
        for node in ast.walk(test)
    )


def _unrun(blocks: list[tuple[Source, list[ast.stmt]]], settled: set[ast.stmt]) -> Iterator[Place]:
    """The blocks' lines that never ran, and those of the functions that they name."""
    seen: set[str] = set()
    while blocks:
        source, block = blocks.pop()
        for statement in statements_in(block):
            is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
            if not (
                is_text
                or statement in settled
                or isinstance(statement, _IDLE)
                or has_run(source, statement)
            ):
                yield source.file, statement.lineno
                names = set(map(name_of, own_nodes(statement))) - seen
                seen |= names
                blocks += (each for name in names for each in definitions(name))


def definitions(name: str) -> list[tuple[Source, list[ast.stmt]]]:
    return [(each, f.body) for each in sources() for f in each.functions.get(name, ())]
