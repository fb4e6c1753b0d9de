"""The syntax tree of a source file."""

from __future__ import annotations

import ast
import linecache
import sys
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from functools import cache

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LOOPS = (ast.For, ast.While)

Place = tuple[str, int]

_locals: dict[ast.AST, Hashable] = {}


class Source:
    def __init__(self, file: str, tree: ast.Module) -> None:
        self.file = file
        self.parents = {c: node for node in ast.walk(tree) for c in ast.iter_child_nodes(node)}
        self.functions: dict[str, list[ast.FunctionDef | ast.AsyncFunctionDef]] = {}
        self.classes: dict[str, list[ast.ClassDef]] = {}
        self.imports: dict[str, str] = {}
        """The package from which each name comes."""
        for node in self.parents:
            if isinstance(node, FUNCTIONS):
                self.functions.setdefault(node.name, []).append(node)
            elif isinstance(node, ast.ClassDef):
                self.classes.setdefault(node.name, []).append(node)
            elif isinstance(node, (ast.Import, ast.ImportFrom)):
                for alias in node.names:
                    package = (getattr(node, "module", None) or alias.name).partition(".")[0]
                    self.imports[(alias.asname or alias.name).partition(".")[0]] = package
            if isinstance(node, (*FUNCTIONS, ast.Lambda)) or hasattr(node, "generators"):
                _note_locals(node, self.parents[node])
        self.uses: dict[Hashable, list[ast.AST]] = {}
        """The nodes that name each variable."""
        for node in self.parents:
            self.uses.setdefault(variable_of(node), []).append(node)
        starts = Counter(each.lineno for each in self.parents if isinstance(each, ast.stmt))
        self.shared_lines = {line for line, count in starts.items() if count > 1}
        """Neither the trace of lines nor an allocation's stack tells their statements apart."""

    def package_of(self, call: ast.Call) -> str | None:
        root = call.func
        while isinstance(root, ast.Attribute):
            root = root.value
        name = getattr(root, "id", "")
        is_builtin = root is call.func and name not in self.functions and name in _BUILTINS
        return self.imports.get(name, "builtins" if is_builtin else None)

    def statement_at(self, line: int) -> ast.stmt | None:
        """The innermost one."""
        around = (n for n in self.parents if isinstance(n, ast.stmt) and line in lines_of(n))
        return max(around, key=lambda node: (node.lineno, node.col_offset), default=None)

    def statement_of(self, node: ast.expr) -> ast.stmt:
        return next(each for each in self.enclosing(node) if isinstance(each, ast.stmt))

    def enclosing(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes around this one, up to and with its function or module."""
        while node in self.parents:
            node = self.parents[node]
            yield node
            if isinstance(node, FUNCTIONS):
                return


_BUILTINS = vars(sys.modules["builtins"])


@cache
def source_of(file: str) -> Source | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            tree = ast.parse("".join(linecache.getlines(file)))
        except (SyntaxError, ValueError):
            return None
    return Source(file, tree) if tree.body else None


def name_of(node: ast.AST | None) -> str:
    """The last part of a dotted name."""
    return getattr(node, "id", None) or getattr(node, "attr", "")


def variable_of(node: ast.AST) -> Hashable:
    """A local variable is its function's own. Anything else is known by its name or its text."""
    return _locals.get(node) or name_of(node) or (text_in(node) and repr(text_in(node)))


def text_in(node: ast.AST) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _note_locals(function: ast.AST, parent: ast.AST) -> None:
    """An inner function's turn comes later, and it takes its own names back.

    The methods of a class share their ``self``.
    """
    nodes = [each for each in ast.walk(function) if isinstance(each, (ast.Name, ast.arg))]
    names = {each: getattr(each, "arg", None) or name_of(each) for each in nodes}
    bound = {names[n] for n in nodes if not isinstance(getattr(n, "ctx", None), ast.Load)}
    bound -= {name for each in ast.walk(function) for name in getattr(each, "names", ())}
    if loops := getattr(function, "generators", ()):  # A comprehension owns only their targets.
        bound = {name_of(n) for each in loops for n in ast.walk(each.target)}
    for node, name in names.items():
        if name in bound:
            _locals[node] = parent if name == "self" else function, name


def lines_of(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def test_of(node: ast.AST) -> ast.expr | None:
    """What decides which of a statement's blocks run, and how often."""
    found = (getattr(node, name, None) for name in ("test", "iter", "subject"))
    return next(filter(None, found), None) if blocks_of(node) else None


def blocks_of(node: ast.AST) -> list[list[ast.stmt]]:
    """The lists of statements directly inside, but for the handlers of exceptions."""
    blocks = [getattr(node, name, None) for name in ("body", "orelse", "finalbody")]
    blocks += [each.body for each in getattr(node, "cases", ())]
    return [block for block in blocks if isinstance(block, list) and block]


def statements_in(block: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """All that running the block may run, without the bodies of its definitions."""
    for statement in block:
        if not isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
            yield statement
            yield from statements_in(each for inner in blocks_of(statement) for each in inner)


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of a statement, without the statements inside it."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield child
            yield from own_nodes(child)
