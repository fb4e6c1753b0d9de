"""Follows values by name through the files that ran. It errs towards saying that they arrive."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any

from .calls import (
    arguments_of,
    callbacks,
    definitions_of,
    is_unknown_function,
    is_users_function,
    keeps_sizes,
    parameters_of,
    values_of,
)
from .paths import is_opened_to_write, paths_written, searches_for
from .syntax import (
    FUNCTIONS,
    Source,
    blocks_of,
    lines_of,
    name_of,
    own_nodes,
    statements_in,
    test_of,
    text_in,
    variable_of,
)
from .tracer import may_have_run
from .unreached import has_allocated

_ASSIGNMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.NamedExpr)
_GIVING_PARTS = (
    "get",
    "setdefault",
    "values",
    "items",
    "parameters",
    "named_parameters",
    "modules",
)
_STATISTICS = ("sum", "count", "mean", "min", "max", "std", "var", "median")
_GIVING_VALUES = ("__iter__", "__next__", "__getitem__", "__len__", "__call__")
_RESULTS = (ast.Return, ast.Yield, ast.YieldFrom)


class Flow:
    """The names that depend on the given nodes, by what they are given or by a branch."""

    def __init__(
        self, files: list[Source], origins: Iterable[ast.AST], follows_sizes: bool = False
    ) -> None:
        self.files, self.origins, self._follows_sizes = files, set(origins), follows_sizes
        self.names: set[Hashable] = set()
        """Variables, paths, and the calls that search for a file which may be missing."""
        self.paths: set[Hashable] = set()
        self._changed: set[Hashable] = set()
        self._decided: set[ast.AST] = set()
        reached = [(each, node) for each in files for node in self.origins if node in each.parents]
        for source, node in reached:  # Each new name adds its uses.
            for name in self._passed_on(source, node):
                if name and name not in self.names:
                    self.names.add(name)
                    reached += ((each, use) for each in files for use in each.uses.get(name, ()))
                    reached += ((each, name) for each in files if name in each.parents)

    def reaches(self, node: ast.AST | None) -> bool:
        if node is None or name_of(node) in ("device", "dtype"):
            return False
        if isinstance(node, ast.Attribute) and node.attr in ("shape", "size"):
            return (self._follows_sizes and node in self.origins) or node.attr in self.names
        if node in self.origins or node in self.names or variable_of(node) in self.names:
            return True
        parts = ast.iter_child_nodes(node)
        if isinstance(node, ast.Call):
            name = name_of(node.func)
            if name == "isinstance" or (name == "len" and not self._follows_sizes):
                return False
            if name in self._library_functions:
                parts = chain(node.args, node.keywords, ast.iter_child_nodes(node.func))
        return any(map(self.reaches, parts))

    @cached_property
    def _library_functions(self) -> set[str]:
        """Their names are also those of a meter's fields, as with ``sum`` and ``deque``."""
        names = {*_STATISTICS, *(name for each in self.files for name in each.imports)}
        return names - {name for each in self.files for name in (*each.functions, *each.classes)}

    def decides(self, source: Source, node: Any) -> bool:
        """Whether the node may have been evaluated with such a value in it."""
        return self.reaches(node) and may_have_run(source.file, lines_of(node), in_doubt=True)

    def _passed_on(self, source: Source, node: ast.AST) -> Iterator[Hashable]:
        """The names that get the node's value, in its statement."""
        for each in chain([node], source.enclosing(node)):
            if has_run_at_all(source, each):
                yield from self._assigned(source, each)
            if isinstance(each, ast.stmt):
                yield from self._paths(source, each)
                return

    def _paths(self, source: Source, statement: ast.stmt) -> list[Hashable]:
        self.paths.update(found := list(paths_written(source, statement)))
        return found

    def _assigned(self, source: Source, node: Any) -> Iterator[Hashable]:
        if isinstance(node, _ASSIGNMENTS):
            keys = (getattr(each, "slice", None) for each in _targets(node))
            if any(map(self.reaches, (node.value, *keys))):
                yield from self._stored(_targets(node))
        elif isinstance(node, (ast.For, ast.comprehension)) and self.reaches(node.iter):
            yield from self._stored([node.target])
        elif isinstance(node, ast.withitem) and self.reaches(node.context_expr):
            yield from self._stored([node.optional_vars] * (not is_opened_to_write(node)))
        elif isinstance(node, _RESULTS) and self.reaches(node.value):
            yield from _function_of(source, node)
        elif isinstance(node, ast.arguments) and any(map(self.reaches, node.defaults)):
            yield from map(variable_of, parameters_of(source.parents[node]))
        elif isinstance(node, ast.Call) and self.reaches(node):
            yield from self._given(source, node)
        if node not in self._decided and self.decides(source, test_of(node)):
            yield from self._written_in(source, node)

    def _given(self, source: Source, call: ast.Call) -> Iterator[Hashable]:
        """The parameters and the objects that get what the call is given."""
        given = [*call.args, *(each.value for each in call.keywords)]
        functions = definitions_of(self.files, call)
        for function in functions:
            pairs = arguments_of(function, call)
            yield from (variable_of(parameter) for parameter, value in pairs if self.reaches(value))
        unknown = [*callbacks(self.files, given)] if not keeps_sizes(call) else []
        is_read_by_it = call in self.origins and name_of(call.func).startswith(("add", "update"))
        if is_read_by_it or any(map(self.reaches, given)):
            if is_unknown_function(self.files, source, call):
                unknown += self._callbacks
            if name_of(call.func) == "send":  # A generator gets it as the value of a `yield`.
                yield from (n for _, n in nodes_of(self.files) if isinstance(n, ast.Yield))
            if given and isinstance(source.parents[call], ast.Expr):
                yield from self._side_effects(source, call)
            yield from self._change(k.value for k in call.keywords if k.arg == "out")
            classes = (c for each in self.files for c in each.classes.get(name_of(call.func), ()))
            fields = (n for each in classes for n in each.body if isinstance(n, ast.AnnAssign))
            yield from (variable_of(each.target) for each in fields if not functions)
        yield from (variable_of(each) for function in unknown for each in parameters_of(function))

    @cached_property
    def _callbacks(self) -> list[Any]:
        called = (f for each in self.files for f in each.functions.get("__call__", ()))
        return [*callbacks(self.files, [node for _, node in nodes_of(self.files)]), *called]

    def _side_effects(self, source: Source, call: ast.Call) -> Iterator[Hashable]:
        """A library's method may change its object, and its function the first argument."""
        if not (keeps_sizes(call) or is_users_function(self.files, call)):
            owner = getattr(call.func, "value", None)
            yield from self._change(call.args[:1] if source.package_of(call) else [owner])

    def _written_in(self, source: Source, node: ast.AST) -> Iterator[Hashable]:
        """What a branch may change, or a function that it calls."""
        self._decided.add(node)
        for statement in statements_in(each for block in blocks_of(node) for each in block):
            names: list[Hashable] = []
            if isinstance(statement, ast.Delete) or _replaces_a_value(source, statement):
                names += self._stored(_targets(statement))
            elif isinstance(statement, ast.Return) and not isinstance(node, FUNCTIONS):
                names += _function_of(source, statement)
            for call in (each for each in own_nodes(statement) if isinstance(each, ast.Call)):
                if source.parents[call] is statement and isinstance(statement, ast.Expr):
                    names += self._side_effects(source, call)
                    names += self._paths(source, statement) if name_of(call.func) != "save" else ()
                    names += searches_for(self.files, source, call)
                for function in set(definitions_of(self.files, call)) - self._decided:
                    home = next(each for each in self.files if function in each.parents)
                    names += self._written_in(home, function)
            yield from (n for n in names if not (isinstance(n, tuple) and n[0] is node))

    def _stored(self, targets: Iterable[Any]) -> Iterator[Hashable]:
        for target in targets:
            if isinstance(target, (ast.Tuple, ast.List)):
                yield from self._stored(target.elts)
            elif isinstance(target, ast.Subscript):
                is_rate = text_in(target.slice) == "lr"  # It gives its optimizer no other size.
                yield from [variable_of(target.slice)] if is_rate else self._change([target.value])
            elif target:
                yield variable_of(target.value if isinstance(target, ast.Starred) else target)
                yield from self._change([self._owner(target)])

    def _owner(self, node: ast.AST) -> ast.AST | None:
        """Of an attribute that none of the user's classes has, which a library may read."""
        is_foreign = isinstance(node, ast.Attribute) and node.attr not in self._fields
        owner: Any = getattr(node, "value", node)
        is_module = any(name_of(owner) in each.imports for each in self.files)
        return owner if is_foreign and not is_module else None

    @cached_property
    def _fields(self) -> set[str]:
        stores = ((s, n) for s in self.files for n in s.parents if hasattr(n, "ctx"))
        return {
            name_of(node)
            for source, node in stores
            if name_of(getattr(node, "value", node)) == "self"
            or isinstance(source.parents.get(source.parents[node]), ast.ClassDef)
        }

    def _change(self, objects: Iterable[Any]) -> Iterator[Hashable]:
        """An object changes under each of its names, and so does whatever holds it."""
        for holder in (each for node in objects for each in _holders(node)):
            if (variable := variable_of(holder)) not in self._changed:
                self._changed.add(variable)
                yield from (variable, "getenv") if variable == "environ" else [variable]
                yield from self._change([self._owner(holder), *values_of(self.files, variable)])


def _replaces_a_value(source: Source, statement: ast.stmt) -> bool:
    """A new tensor on the GPU has been counted, but one that it replaces may be larger."""
    if not isinstance(statement, _ASSIGNMENTS) or statement.value is None:
        return False
    stored = {variable_of(n) for each in _targets(statement) for n in ast.walk(each)} - {""}
    is_own = not stored.isdisjoint(map(variable_of, ast.walk(statement.value)))
    is_new = has_allocated(source, statement) and statement.lineno not in source.shared_lines
    return is_own or isinstance(statement, ast.AugAssign) or not is_new


def _holders(node: Any) -> Iterator[ast.AST]:
    """The variables whose objects an expression may give, or a part of them."""
    if isinstance(node, (ast.Name, ast.Attribute)):
        yield node
    elif isinstance(node, (ast.Subscript, ast.Starred)):
        yield from _holders(node.value)
    elif isinstance(node, ast.Call):
        is_wrapper = name_of(node.func) in ("zip", "enumerate", "reversed", "getattr", "vars")
        owner = getattr(node.func, "value", None) if name_of(node.func) in _GIVING_PARTS else None
        yield from (
            each for part in (node.args if is_wrapper else [owner]) for each in _holders(part)
        )
    elif isinstance(node, (ast.Tuple, ast.List, ast.Dict, ast.IfExp, ast.BoolOp)):
        yield from (each for part in ast.iter_child_nodes(node) for each in _holders(part))


def nodes_of(files: list[Source]) -> Iterator[tuple[Source, ast.AST]]:
    """Only what ran can have passed a value on."""
    return ((each, node) for each in files for node in each.parents if has_run_at_all(each, node))


def has_run_at_all(source: Source, node: ast.AST) -> bool:
    return not isinstance(node, (ast.stmt, ast.expr)) or may_have_run(source.file, lines_of(node))


def _function_of(source: Source, node: ast.AST) -> list[str]:
    """What a method such as ``__iter__`` gives is known by its class's name."""
    functions = (each for each in source.enclosing(node) if isinstance(each, FUNCTIONS))
    named = (source.parents[each] if each.name in _GIVING_VALUES else each for each in functions)
    return [each.name for each in named if hasattr(each, "name")]


def _targets(node: Any) -> list[Any]:
    return getattr(node, "targets", None) or [node.target]
