"""What a made-up value can decide in the user's code."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..users_code import is_users
from .calls import STARTING_PROGRAMS, definitions_of, is_on_host, is_users_function, keeps_sizes
from .flow import Flow, nodes_of
from .memory_use import ROUNDING, chosen_at, keeps, may_take_memory, sized_at
from .paths import path_read, texts_of
from .syntax import (
    LOOPS,
    Place,
    Source,
    lines_of,
    name_of,
    own_nodes,
    source_of,
    text_in,
    variable_of,
)
from .tracer import doubt_all_lines
from .unreached import Untaken, has_allocated, has_run, sources, untaken_branches

_COUNTS = ("shape", "size", "numel", "nelement", "_nnz")
_RESHAPING = ("view", "reshape", "unflatten")
_DIVIDING = ("chunk", "tensor_split", "split", "divmod", "narrow")
# Of fractions these make fractions, and as many as the shapes say. Any other call may not.
_KEEPING_FRACTIONS = (
    *("cpu", "numpy", "tolist", "item", "detach", "float", "half", "to", "clone", "array", "list"),
    *("cat", "concatenate", "stack", "vstack", "flatten", "squeeze", "from_numpy", "tensor"),
    *("mean", "sum", "std", "min", "max", "abs", "exp", "sqrt", "softmax", "sigmoid", "normalize"),
    *(
        "median",
        "str",
        "format",
        "join",
        "append",
        "extend",
        "update",
        "len",
        "zip",
        "dict",
        "items",
        "values",
        *_RESHAPING,
    ),
)
_SIZED_BY_FRACTIONS = ("arange", "interpolate", "upsample", "Upsample")
_TRAINERS_LOGS = ("metrics", "logs", "log_history", "best_metric")
_OF_A_PLATEAU = ("get_last_lr", "_last_lr", "num_bad_epochs")
_STARTING = ("subprocess", "multiprocessing", "concurrent", "joblib")


class Effect(NamedTuple):
    """What a made-up value may have decided."""

    sizes: list[Place]
    branches: list[Untaken]
    """Those that didn't run, and may take memory."""
    exits: list[Place]
    """The lines at which it made the script leave a loop."""

    paths: Sequence[str] = ()
    """The texts that name the files into which it went."""

    @property
    def places(self) -> list[Place]:
        tests = ((each.source.file, each.test.lineno) for each in self.branches)
        return [*self.sizes, *tests, *self.exits]


def effect_of_read(file: str, line: int, is_whole_number: bool) -> Effect:
    if (source := source_of(file)) is None or (statement := source.statement_at(line)) is None:
        return Effect([(file, line)] if is_whole_number else [], [], [])
    sharing = _on_its_line(source, statement)
    nodes = [each for each in sharing if isinstance(each, ast.expr)]
    conversions = ("item", "tolist", "numpy", "cpu", "int", "float", "bool")
    origins = {n for n in nodes if isinstance(n, ast.Call) and name_of(n.func) in conversions}
    if not origins:  # A test has read it, or an operator, perhaps as a size.
        tests = [n.test for n in sharing if hasattr(n, "test")]
        origins = {*tests} or {n for n in nodes if not isinstance(getattr(n, "ctx", 0), ast.Store)}  # type: ignore[misc]
    if is_users(file):
        return _effect(
            list({source: 0, **dict.fromkeys(sources())}),
            {*origins},
            is_whole_number,
            list(untaken_branches()),
        )
    # In a library, nothing tells which lines ran. The rest of the reading function may have.
    branches = (n for n in source.parents if isinstance(n, ast.If) and line in lines_of(n.test))
    sides = [Untaken(source, n.test, [*n.body, *n.orelse]) for n in branches]
    effect = _effect([source], {*origins}, is_whole_number, sides)
    last = getattr([statement, *source.enclosing(statement)][-1], "end_lineno", None) or line
    return effect._replace(sizes=[at for at in effect.sizes if statement.lineno <= at[1] <= last])


def effect_of_a_call(file: str, line: int, is_whole_number: bool) -> Effect:
    """A library read the value. The user gets it as a call's result, or in a trainer's logs."""
    if (source := source_of(file)) is None or (statement := source.statement_at(line)) is None:
        return Effect([], [], [])
    files = list({source: 0, **dict.fromkeys(sources())})
    calls = [n for n in _on_its_line(source, statement) if isinstance(n, ast.Call)]
    # The outermost one's result holds those of the calls inside it.
    origins = [n for n in calls if not (is_on_host(source, n) or is_users_function(files, n))][:1]
    named = (node for _, node in nodes_of(files) if name_of(node) in _TRAINERS_LOGS)
    logs = [n for n in named if isinstance(n, ast.Attribute) or _is_a_parameter(files, n)]
    effect = _effect(files, {*(origins or calls), *logs}, is_whole_number, list(untaken_branches()))
    return _beside(effect, file, statement)


def _is_a_parameter(files: list[Source], node: ast.AST) -> bool:
    uses = (use for each in files for use in each.uses.get(variable_of(node), ()))
    return any(isinstance(use, ast.arg) for use in uses)


def effect_of_files(paths: set[str]) -> Effect:
    """Another of the job's processes has put made-up values into the files that these name."""
    files = sources()
    loads = {n for _, n in nodes_of(files) if not paths.isdisjoint(texts_of(files, path_read(n)))}
    return effect_of_inputs(loads)


def effect_of_inputs(origins: set[ast.AST]) -> Effect:
    """The real job gets other values there, of any kind and at any time."""
    if not origins:
        return Effect([], [], [])
    doubt_all_lines()
    return _effect(sources(), origins, True, list(untaken_branches()))


def effect_of_starting() -> Effect:
    """A process that this one started may have got the values, as arguments or by any other way."""
    starts = (
        (source.file, node.lineno)
        for source, node in nodes_of(sources())
        if isinstance(node, ast.Call)
        and (source.package_of(node) in _STARTING or name_of(node.func) in STARTING_PROGRAMS)
    )
    return Effect([*starts], [], [])


def effect_of_a_plateau() -> Effect:
    """``ReduceLROnPlateau`` makes the learning rate of the losses that it is given."""
    files = sources()
    if not any("plateau" in str(name).lower() for each in files for name in each.uses):
        return Effect([], [], [])
    nodes = [node for _, node in nodes_of(files)]
    rates = {n for n in nodes if isinstance(n, ast.Subscript) and text_in(n.slice) == "lr"}
    states = {n for n in nodes if name_of(n) in _OF_A_PLATEAU}
    return _effect(files, {*rates, *states}, False, list(untaken_branches()))


def _beside(effect: Effect, file: str, statement: ast.stmt) -> Effect:
    own = {(file, each) for each in lines_of(statement)}
    return effect._replace(sizes=[place for place in effect.sizes if place not in own])


def effect_of_gathering(file: str, line: int) -> Effect:
    """The objects come back as a call's result, or in a list that the call is given."""
    if (source := source_of(file)) is None or (statement := source.statement_at(line)) is None:
        return Effect([], [], [])
    nodes, files = _on_its_line(source, statement), sources()
    calls = [n for n in nodes if isinstance(n, ast.Call) and "gather" in name_of(n.func)]
    lists = [k.value for call in calls for k in call.keywords if "list" in (k.arg or "")]
    for call in calls:
        lists += call.args[:1] if name_of(call.func) == "all_gather_object" else call.args[1:2]
    names = {variable_of(n) for each in lists for n in ast.walk(each)} - {""}
    uses = (use for each in files for name in names for use in each.uses.get(name, ()))
    origins: set[ast.AST] = {*calls, *uses}
    origins |= _counts(files, Flow(files, origins))
    # The call's own buffers are right on the rank with the largest object.
    return _beside(_effect(files, origins, True, list(untaken_branches())), file, statement)


def effect_of_fewer(file: str, line: int) -> Effect:
    """An operator there kept every element. With fewer, a job needs more only through their count:
    in another branch, or for what is left over.
    """
    if (source := source_of(file)) is None or (statement := source.statement_at(line)) is None:
        return Effect([], [], [])
    files = list({source: 0, **dict.fromkeys(sources())})
    made = {n for n in _on_its_line(source, statement) if isinstance(n, (ast.Call, ast.Subscript))}
    kept = Flow(files, {*made})
    # The sum of as many ones is their count too.
    reads = {n for n in _calls(files, "item", "tolist") if kept.reaches(n.func)}
    flow = Flow(files, _counts(files, kept) | reads, follows_sizes=True)
    nodes = [node for _, node in nodes_of(files)]
    quotients = Flow(files, {n for n in nodes if _is_by(n, ast.Div) and flow.reaches(n.right)})  # type: ignore[attr-defined]
    rests = {n for n in nodes if any(map(flow.reaches, _against(n)))}
    rests.update(n for n in _calls(files, *ROUNDING) if quotients.reaches(n))
    sizes = sized_at(Flow(files, rests), may_be_empty=True)
    return Effect([*sizes], decided(flow, untaken_branches()), [])


def _is_by(node: ast.AST, *operators: type) -> bool:
    return isinstance(node, (ast.BinOp, ast.UnaryOp)) and isinstance(node.op, operators)


def _against(node: Any) -> list[Any]:
    """The operands whose fall may make the node's value or size rise."""
    if _is_by(node, ast.Sub, ast.FloorDiv, ast.RShift):
        return [node.right]
    if _is_by(node, ast.Mod, ast.BitXor, ast.BitAnd, ast.USub, ast.Invert):
        return [node]
    if isinstance(node, ast.Slice):
        return [node.lower, node.step]
    if isinstance(node, ast.Call):
        is_inferred = name_of(node.func) in _RESHAPING and "-1" in ast.unparse(node)
        return node.args if is_inferred or name_of(node.func) in _DIVIDING else []
    return []


def _calls(files: list[Source], *names: str) -> Iterator[ast.Call]:
    found = (node for _, node in nodes_of(files) if isinstance(node, ast.Call))
    return (each for each in found if not names or name_of(each.func) in names)


def _counts(files: list[Source], flow: Flow) -> set[ast.AST]:
    """The nodes that take the length or the shape of what the flow reaches."""
    found = (node for _, node in nodes_of(files) if isinstance(node, ast.Attribute))
    shapes = {each for each in found if each.attr in _COUNTS and flow.reaches(each.value)}
    return {*shapes, *(n for n in _calls(files, "len") if any(map(flow.reaches, n.args)))}


def _on_its_line(source: Source, statement: ast.stmt) -> list[ast.AST]:
    """Several statements may share it."""
    found = (n for n in source.parents if isinstance(n, ast.stmt) and n.lineno == statement.lineno)
    return [node for each in found for node in (each, *own_nodes(each))]


def _effect(
    files: list[Source], origins: set[ast.AST], is_whole_number: bool, untaken: list[Untaken]
) -> Effect:
    flow, sizes, exits = Flow(files, origins), [], []
    for source, node in nodes_of(files):
        if isinstance(node, ast.While) and flow.decides(source, node.test):
            exits += [(source.file, node.lineno)] if has_run(source, node) else []
        elif isinstance(node, ast.If) and flow.decides(source, node.test):
            exits += [(source.file, node.lineno)] if _has_left_early(source, node) else []
            # How often it runs is made up, and each time may leave more.
            if any(has_allocated(source, each) for each in (*node.body, *node.orelse)) and any(
                keeps(flow, each) for each in ast.walk(node)
            ):
                sizes.append((source.file, node.lineno))
        # Made-up keys are all the same, so each entry replaces the last.
        elif isinstance(node, ast.Assign) and keeps(flow, node) and has_allocated(source, node):
            key = node.targets[0].slice  # type: ignore[attr-defined]
            sizes += [(source.file, node.lineno)] * flow.decides(source, key)
    # Only a whole number can be a size: one that was read, or made of a fraction.
    made = set(_whole_numbers(flow))
    counts = _counts(files, Flow(files, made))
    whole = Flow(files, {*(origins if is_whole_number else ()), *made, *counts}, follows_sizes=True)
    sizes += [*sized_at(whole), *chosen_at(whole)]
    paths = [text for each in flow.paths for text in texts_of(files, each)]
    branches = [*decided(flow, [*untaken, *_handlers(flow)]), *decided(whole, untaken)]
    return Effect(sizes, branches, exits, paths)


def _whole_numbers(flow: Flow) -> Iterator[ast.AST]:
    """The nodes that may make one of the flow's values, or make as many values as those say."""
    for source, node in nodes_of(flow.files):
        if isinstance(node, ast.Compare) or _is_by(node, ast.FloorDiv, ast.Not):
            yield from [node] * flow.decides(source, node)
        elif isinstance(node, ast.Call) and flow.decides(source, node):
            name = name_of(node.func)
            if name in _SIZED_BY_FRACTIONS:
                yield from filter(flow.reaches, (*node.args, *(k.value for k in node.keywords)))
            elif (
                name in _KEEPING_FRACTIONS or keeps_sizes(node) or definitions_of(flow.files, node)
            ):
                continue
            elif name in ROUNDING:
                yield from [node] * (len(node.args) < 2)  # round(loss, 3) is a fraction.
            elif node not in flow.origins:
                yield from [node] * (is_on_host(source, node) or not _is_on_gpu(source, node))


def _is_on_gpu(source: Source, call: ast.Call) -> bool:
    """What it makes there is followed as a tensor is, until it is read again."""
    statement = source.statement_of(call)
    return getattr(statement, "value", None) is call and has_allocated(source, statement)


def _handlers(flow: Flow) -> Iterator[Untaken]:
    """Those that didn't run, and would catch what a test of the values may raise."""
    raised: dict[str, ast.expr] = {}
    for source, node in nodes_of(flow.files):
        if isinstance(node, (ast.If, ast.Assert)) and flow.decides(source, node.test):
            errors = (n.exc for n in ast.walk(node) if isinstance(n, ast.Raise) and n.exc)
            names = [name_of(getattr(each, "func", each)) for each in errors]
            names += ["AssertionError"] * isinstance(node, ast.Assert)
            raised.update(dict.fromkeys([*names, *("Exception", "") * bool(names)], node.test))
    for source in flow.files if raised else ():
        for node in source.parents:
            if isinstance(node, ast.ExceptHandler) and not has_run(source, node.body[0]):
                caught = getattr(node.type, "elts", [node.type])
                tests = (raised[name] for name in map(name_of, caught) if name in raised)
                yield from (Untaken(source, test, node.body) for test in tests)


def decided(flow: Flow, untaken: Iterable[Untaken]) -> list[Untaken]:
    found = (each for each in untaken if flow.decides(each.source, each.test))
    return [each for each in found if may_take_memory(flow, each.source, each.block)]


def _has_left_early(source: Source, branch: ast.If) -> bool:
    """Whether it has ended the script, or a loop that takes memory."""
    loop = next((each for each in source.enclosing(branch) if isinstance(each, LOOPS)), None)
    jumps = (ast.Break, ast.Return) if loop and has_allocated(source, loop) else ()
    return any(
        (isinstance(last, (*jumps, ast.Raise)) or "exit(" in ast.unparse(last)[:9])
        # One that shares its test's line can't be told from it. An error would have shown.
        and (has_run(source, last) or (last.lineno == branch.lineno and isinstance(last, jumps)))
        and not (last.lineno == branch.lineno and _raises_an_error(last))
        for last in (*branch.body[-1:], *branch.orelse[-1:])
    )


def _raises_an_error(statement: ast.stmt) -> bool:
    error = getattr(statement, "exc", None)
    return name_of(getattr(error, "func", error)).endswith(("Error", "Exception"))


def is_in_a_while_loop(file: str, line: int) -> bool:
    if (source := source_of(file)) is None or (statement := source.statement_at(line)) is None:
        return True
    return any(isinstance(node, ast.While) for node in (statement, *source.enclosing(statement)))
