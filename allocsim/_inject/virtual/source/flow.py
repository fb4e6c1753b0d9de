"""Follows values by name through the files that ran. It errs towards saying that they arrive."""

from __future__ import annotations

import ast
import sys
from collections.abc import Hashable, Iterator
from functools import cache
from itertools import chain

from ..users_code import is_users
from .syntax import (
    FUNCTIONS,
    LOOPS,
    Place,
    Source,
    lines_of,
    name_of,
    own_nodes,
    statements_in,
    text_in,
    variable_of,
)
from .tracer import hits, is_displaced
from .unreached import allocated_at, definitions, has_run

# Any call but these may take memory on the GPU.
_HOST_PACKAGES = {
    *getattr(sys, "stdlib_module_names", ("builtins", "json", "logging", "math", "os", "time")),
    *("matplotlib", "mlflow", "numpy", "sklearn", "wandb"),
} - {"copy"}
_LOGGING = (
    "debug",
    "info",
    "warning",
    "error",
    "log",
    "write",
    "flush",
    "format",
    "add_scalar",
    "add_scalars",
    "set_postfix",
    "set_description",
    "get_last_lr",
    "zero_grad",
)
_SAVING = (
    "save",
    "state_dict",
    "items",
    "detach",
    "cpu",
    "save_pretrained",
    "mkdir",
    "exists",
    "item",
)
_WRITING = ("save", "savez", "savetxt", "to_csv", "to_json", "to_parquet", "write_text")
_LOGS = ("basicConfig", "FileHandler")
_WRITING_MODES = ("w", "a", "wb", "ab", "wt")
ROUNDING = ("int", "round", "ceil", "floor")


class Flow:
    """The names that depend on the given nodes."""

    def __init__(
        self,
        files: list[Source],
        origins: set[ast.AST],
        follows_sizes: bool = False,
        may_be_empty: bool = False,
    ) -> None:
        self._follows_sizes, self._may_be_empty = follows_sizes, may_be_empty
        self._files, self._origins = files, origins
        self._names: set[Hashable] = set()
        reached = [(source, node) for source in files for node in origins if node in source.parents]
        for source, node in reached:  # Each new name adds its uses.
            for name in self._passed_on(source, node):
                if name not in self._names and "device" not in str(name):
                    self._names.add(name)
                    reached += ((each, use) for each in files for use in each.uses.get(name, ()))

    def reaches(self, node: ast.AST | None) -> bool:
        if node is None:
            return False
        if isinstance(node, ast.JoinedStr):  # Text decides nothing, unless it names a file.
            return any(variable_of(each) in self._names for each in node.values)
        if name_of(node) in ("shape", "size"):
            return self._follows_sizes and node in self._origins
        if node in self._origins or variable_of(node) in self._names:
            return True
        return any(map(self.reaches, ast.iter_child_nodes(node)))

    def _passed_on(self, source: Source, node: ast.AST) -> Iterator[Hashable]:
        """The names that get the node's value, in its statement."""
        for each in chain([node], source.enclosing(node)):
            if _may_have_run(source, each):
                yield from self._assigned(source, each)
            if isinstance(each, ast.stmt):
                yield from _paths_written(source, each)
                return

    def _assigned(self, source: Source, node: ast.AST) -> Iterator[Hashable]:
        if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.NamedExpr)):
            yield from _targets(node) if self.reaches(node.value) else ()
        elif isinstance(node, (ast.For, ast.comprehension)) and self.reaches(node.iter):
            yield from _targets(node)
        elif isinstance(node, ast.withitem) and self.reaches(node.context_expr):
            yield from _names_in(node.optional_vars)
        elif isinstance(node, ast.If) and self.reaches(node.test):
            for inner in statements_in((*node.body, *node.orelse)):
                if isinstance(inner, ast.Return):
                    yield from _function_of(source, node)
                elif not any(isinstance(each, ast.Call) for each in ast.walk(inner)):
                    yield from _targets(inner)
        elif isinstance(node, (ast.Return, ast.Yield, ast.YieldFrom)) and self.reaches(node.value):
            yield from _function_of(source, node)
        elif isinstance(node, ast.Call) and (given := [*node.args, *node.keywords]):
            name = name_of(node.func)
            if not any(map(self.reaches, given)):
                return
            if name in ("append", "extend") or name.endswith("_"):  # Such as copy_.
                yield from _names_in(getattr(node.func, "value", node))
            yield from (n for k in node.keywords if k.arg == "out" for n in _names_in(k.value))
            functions = [f for each in self._files for f in each.functions.get(name, ())]
            if not functions and source.package_of(node) is None:  # It may be an object's own.
                functions = [f for each in self._files for f in each.functions.get("__call__", ())]
            for function in functions:
                names = [each.arg for each in function.args.args if each.arg != "self"]
                pairs = [*zip(names, node.args), *((k.arg, k.value) for k in node.keywords)]
                yield from ((function, name) for name, value in pairs if self.reaches(value))

    def sized_at(self) -> Iterator[Place]:
        """The lines at which the values may give a tensor its size, or a loop its length."""
        for source, node in nodes_of(self._files):
            if isinstance(node, ast.stmt) and self._is_sized(source, node):
                yield source.file, node.lineno

    def _is_sized(self, source: Source, statement: ast.stmt) -> bool:
        if isinstance(statement, LOOPS):
            test = statement.iter if isinstance(statement, ast.For) else statement.test
            return self.reaches(test) and has_allocated(source, statement)
        nodes = list(own_nodes(statement))
        calls = [each for each in nodes if isinstance(each, ast.Call)]
        # A size of 0 allocates nothing.
        is_torchs = any(
            source.package_of(each) == "torch"
            or name_of(each.func).startswith(("new_", "repeat", "cuda"))
            or any(keyword.arg == "device" for keyword in each.keywords)
            for each in calls
        ) or (self._may_be_empty and any(isinstance(n, (ast.Subscript, ast.Call)) for n in nodes))
        if self._may_be_empty and any(
            n in self._origins for n in calls if name_of(n.func) not in ROUNDING
        ):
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
        for call in (each for each in calls if not _is_on_host(source, each)):
            operands += [*call.args, *(k for k in call.keywords if k.arg != "device")]
            if self._origins.isdisjoint(ast.walk(call.func)) and name_of(call.func) != "item":
                operands.append(getattr(call.func, "value", ast.Pass()))
        return any(map(self.reaches, operands))

    def may_take_memory(self, source: Source, block: list[ast.stmt], depth: int = 0) -> bool:
        """Whether statements that never ran may do more than count, log or save."""
        for statement in statements_in(block):
            for node in own_nodes(statement) if not isinstance(statement, ast.Raise) else ():
                if isinstance(node, ast.BinOp):
                    sides = node.left, node.right
                    if not any(
                        isinstance(s, (ast.Constant, ast.JoinedStr)) or self.reaches(s)
                        for s in sides
                    ):
                        return True
                elif isinstance(node, ast.Call) and (own := definitions(name_of(node.func))):
                    if depth > 3 or any(self.may_take_memory(*each, depth + 1) for each in own):
                        return True
                elif isinstance(node, ast.Call) and (
                    not _is_on_host(source, node) or self.keeps(node)
                ):
                    return True
        return False

    def keeps(self, node: ast.AST) -> bool:
        """Whether it adds something else than the values themselves to a list or a table."""
        if isinstance(node, ast.Assign):
            return isinstance(node.targets[0], ast.Subscript) and isinstance(node.value, ast.Call)
        if not (isinstance(node, ast.Call) and name_of(node.func) in ("append", "extend")):
            return False
        return not all(self.reaches(each) and not isinstance(each, ast.Tuple) for each in node.args)


def _paths_written(source: Source, statement: ast.stmt) -> Iterator[Hashable]:
    """A value that goes into a file may come back wherever its path is named.

    A path is known by its last piece of text, or else by its variable.
    """
    blocks = (each for each in source.enclosing(statement) if isinstance(each, ast.With))
    nodes = [
        *(item.context_expr for block in blocks for item in block.items),
        *own_nodes(statement),
    ]
    if isinstance(statement, ast.Expr):  # It may write to a log, or to a file that stays open.
        nodes += _lasting_files(source)
    return filter(None, (_path_of(source, each) for each in nodes if isinstance(each, ast.Call)))


@cache
def _lasting_files(source: Source) -> list[ast.AST]:
    kept = (n.value for n in source.parents if isinstance(n, ast.Assign))
    calls = (n for n in source.parents if isinstance(n, ast.Call))
    opened = [n for n in kept if isinstance(n, ast.Call) and name_of(n.func) == "open"]
    return [*opened, *(n for n in calls if name_of(n.func).endswith(_LOGS))]


def _path_of(source: Source, call: ast.Call) -> Hashable:
    """Of the file that the call writes, if any."""
    named = [k.value for k in call.keywords if k.arg == "filename"]
    name, given = name_of(call.func), [*named, *call.args, *(k.value for k in call.keywords)]
    modes = [each for each in given if text_in(each) in _WRITING_MODES]
    is_saved = name in _WRITING and source.package_of(call) != "torch"
    is_log = name.endswith(_LOGS) and (named or call.args)
    if not (is_saved or is_log or (name == "open" and modes)):
        return None
    is_of_path = name == "write_text" or given[:1] == modes[:1]  # As in path.open("w").
    path = getattr(call.func, "value", call) if is_of_path else given[0]
    texts = [each for each in ast.walk(path) if isinstance(each, ast.Constant) and text_in(each)]
    return variable_of(max(texts, key=lambda each: each.col_offset) if texts else path)


def _is_on_host(source: Source, call: ast.Call) -> bool:
    is_plain = name_of(call.func) in (*_LOGGING, *_SAVING, "append", "extend")
    return is_plain or source.package_of(call) in _HOST_PACKAGES


def has_allocated(source: Source, statement: ast.stmt) -> bool:
    return any((source.file, line) in allocated_at for line in lines_of(statement))


def nodes_of(files: list[Source]) -> Iterator[tuple[Source, ast.AST]]:
    """Only what ran can have passed a value on."""
    return ((each, node) for each in files for node in each.parents if _may_have_run(each, node))


def _may_have_run(source: Source, node: ast.AST) -> bool:
    ran = hits.get(source.file)
    if not ran or not isinstance(node, (ast.stmt, ast.expr)) or is_displaced():
        return True
    return not ran.isdisjoint(lines_of(node))


def _function_of(source: Source, node: ast.AST) -> list[str]:
    """What ``__iter__`` gives is known by its class's name."""
    functions = (each for each in source.enclosing(node) if isinstance(each, FUNCTIONS))
    named = (source.parents[each] if each.name == "__iter__" else each for each in functions)
    return [each.name for each in named if hasattr(each, "name")]


def _targets(node: ast.AST) -> Iterator[Hashable]:
    for target in getattr(node, "targets", [getattr(node, "target", None)]):
        yield from _names_in(target)


def _names_in(target: ast.AST | None) -> Iterator[Hashable]:
    if isinstance(target, (ast.Tuple, ast.List)):
        yield from (name for each in target.elts for name in _names_in(each))
    elif isinstance(target, (ast.Subscript, ast.Starred)):
        yield from _names_in(target.value)
    elif target and (name := variable_of(target)):
        yield name
