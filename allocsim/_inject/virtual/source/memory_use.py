"""Where the values of a flow may give a tensor its size, and whether code may take memory."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from ..users_code import is_users
from .calls import is_on_host, is_unknown_function, is_users_function
from .flow import Flow, nodes_of
from .syntax import (
    FUNCTIONS,
    LOOPS,
    Place,
    Source,
    name_of,
    own_nodes,
    statements_in,
    test_of,
    variable_of,
)
from .unreached import definitions, has_allocated, has_run

ROUNDING = ("int", "round", "ceil", "floor")
_SIZED_BEFORE = ("load", "load_state_dict", "backward")  # By what was saved, or what ran forward.


def sized_at(flow: Flow, may_be_empty: bool = False) -> Iterator[Place]:
    """The lines at which the values may give a tensor its size, or a loop its length."""
    for source, node in nodes_of(flow.files):
        if isinstance(node, ast.stmt) and _is_sized(flow, source, node, may_be_empty):
            yield source.file, node.lineno


def _is_sized(flow: Flow, source: Source, statement: ast.stmt, may_be_empty: bool) -> bool:
    if isinstance(statement, LOOPS):
        return flow.decides(source, test_of(statement)) and any(
            has_allocated(source, each)
            and (each.lineno > statement.lineno or may_take_memory(flow, source, [each]))
            for each in statement.body
        )
    nodes = list(own_nodes(statement))
    calls = [each for each in nodes if isinstance(each, ast.Call)]
    # A size of 0 allocates nothing.
    is_torchs = any(
        source.package_of(each) == "torch"
        or name_of(each.func).startswith(("new_", "repeat", "cuda"))
        or any(keyword.arg == "device" for keyword in each.keywords)
        for each in calls
    ) or (may_be_empty and any(isinstance(n, (ast.Subscript, ast.Call)) for n in nodes))
    if may_be_empty and any(n in flow.origins for n in calls if name_of(n.func) not in ROUNDING):
        return has_run(source, statement)  # A reshape or a split, which allocates nothing.
    may_have_run = has_run(source, statement) or not is_users(source.file)
    if isinstance(statement, (ast.If, *FUNCTIONS, ast.ClassDef, ast.With, ast.Try)) or not (
        has_allocated(source, statement) or (is_torchs and may_have_run)
    ):
        return False
    operands: list[ast.AST] = [
        each.slice
        for each in nodes
        if isinstance(each, ast.Subscript) and isinstance(each.ctx, ast.Load)
    ]
    if has_allocated(source, statement):
        operands += (each.iter for each in nodes if isinstance(each, ast.comprehension))
    for call in calls:
        if is_on_host(source, call) or name_of(call.func) in _SIZED_BEFORE:
            continue
        if is_users(source.file) and is_users_function(flow.files, call):  # It is judged inside.
            continue
        operands += [*call.args, *(k.value for k in call.keywords if k.arg != "device")]
        if flow.origins.isdisjoint(ast.walk(call.func)) and not definitions(name_of(call.func)):
            operands.append(getattr(call.func, "value", call.func))
    return any(flow.decides(source, each) for each in operands)


def chosen_at(flow: Flow) -> Iterator[Place]:
    """The lines at which the values pick a part of an expression, which no line's trace shows."""
    for source, node in nodes_of([each for each in flow.files if is_users(each.file)]):
        sides: list[ast.AST] = []
        if isinstance(node, ast.IfExp) and flow.decides(source, node.test):
            sides = [node.body, node.orelse]
        elif isinstance(node, ast.BoolOp):
            first = next((i for i, n in enumerate(node.values) if flow.decides(source, n)), None)
            sides = [] if first is None else [*node.values[first + 1 :]]
        elif tests := [
            t for each in getattr(node, "generators", ()) for t in (each.iter, *each.ifs)
        ]:
            is_filtered = any(flow.decides(source, each) for each in tests[1:])
            sides = [getattr(node, "elt", None) or node.value] * is_filtered  # type: ignore[attr-defined]
        elif isinstance(node, ast.Call) and flow.decides(source, node.func):
            sides = [node] * is_unknown_function(flow.files, source, node)
        if _may_take_memory(
            flow, source, (each for side in sides for each in ast.walk(side)), set()
        ):
            yield source.file, node.lineno  # type: ignore[attr-defined]


def may_take_memory(
    flow: Flow, source: Source, block: list[ast.stmt], seen: set[int] | None = None
) -> bool:
    """Whether statements that never ran may do more than count, log or save."""
    statements = (each for each in statements_in(block) if not isinstance(each, ast.Raise))
    nodes = (node for each in statements for node in own_nodes(each))
    return _may_take_memory(flow, source, nodes, set() if seen is None else seen)


def _may_take_memory(flow: Flow, source: Source, nodes: Iterable[ast.AST], seen: set[int]) -> bool:
    """``seen`` has the bodies of the functions that were looked into."""
    for node in nodes:
        if isinstance(node, ast.BinOp) and not isinstance(node.op, ast.Mod):
            sides = node.left, node.right
            if not any(
                isinstance(s, (ast.Constant, ast.JoinedStr)) or flow.reaches(s) for s in sides
            ):
                return True
        elif isinstance(node, (ast.Call, ast.Name)) and (own := _named_by(node)):
            new = [each for each in own if id(each[1]) not in seen]
            seen.update(id(body) for _, body in new)
            if any(may_take_memory(flow, *each, seen) for each in new):
                return True
        elif isinstance(node, ast.Call) and (not is_on_host(source, node) or keeps(flow, node)):
            return True
    return False


def _named_by(node: ast.Call | ast.Name) -> list[tuple[Source, list[ast.stmt]]]:
    """A function that is only named may be called by whatever gets it."""
    name = name_of(node.func) if isinstance(node, ast.Call) else variable_of(node)
    return definitions(name) if isinstance(name, str) else []


def keeps(flow: Flow, node: ast.AST) -> bool:
    """Whether it adds something else than the values themselves to a list or a table."""
    if isinstance(node, ast.Assign):
        key = getattr(node.targets[0], "slice", None)
        is_new_key = key and not isinstance(key, ast.Constant)
        return bool(is_new_key and any(isinstance(n, ast.Call) for n in ast.walk(node.value)))
    if not (isinstance(node, ast.Call) and name_of(node.func) in ("append", "extend")):
        return False
    return not all(flow.reaches(each) and not isinstance(each, ast.Tuple) for each in node.args)
