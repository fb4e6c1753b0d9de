"""A source file's syntax tree, and which of its statements could use the GPU."""

from __future__ import annotations

import ast
import builtins
import linecache
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from functools import cache

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LOOPS = (ast.For, ast.While)
_HOST_MODULES = {
    *getattr(sys, "stdlib_module_names", ("json", "logging", "math", "os", "sys", "time")),
    *("matplotlib", "mlflow", "numpy", "pandas", "PIL", "sklearn", "tqdm", "wandb", "yaml"),
}
_HOST_METHODS = re.compile(
    r"append|extend|pop|clear|get|items|keys|values|update|join|format|strip|write|flush|close"
    r"|debug|info|warn(ing)?|error|log(_\w+)?|print\w*|add_(scalars?|text)|set_(postfix|description)\w*"
    r"|item|tolist|numpy|size|numel|mkdir|exists|synchronize|barrier|wait_for_everyone|end_training"
    r"|(reset_\w+_|max_)?memory_\w+|empty_cache|destroy_process_group|\w*(Error|Exception)"
)


class Source:
    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.parents = {child: node for node in ast.walk(tree) for child in _children(node)}
        self.functions: dict[str, list[ast.FunctionDef | ast.AsyncFunctionDef]] = {}
        branches = (node for node in self.parents if isinstance(node, ast.If))
        self.one_line_branches = {b.lineno for b in branches if b.body[0].lineno == b.lineno}
        self._host_names = set(dir(builtins))
        for node in self.parents:
            if isinstance(node, FUNCTIONS):
                self.functions.setdefault(node.name, []).append(node)
            elif isinstance(node, (ast.Import, ast.ImportFrom)):
                for alias in node.names:
                    home = getattr(node, "module", None) or alias.name
                    if home.partition(".")[0] in _HOST_MODULES:
                        self._host_names.add((alias.asname or alias.name).partition(".")[0])
        self._host_names -= self.functions.keys()

    def may_use_gpu(self, node: ast.AST) -> bool:
        """Whether this is a product of matrices, or a call that isn't known to stay on the host."""
        if not isinstance(node, ast.Call):
            return isinstance(node, ast.MatMult)
        root = node.func
        while isinstance(root, ast.Attribute):
            root = root.value
        if isinstance(root, ast.Name) and root.id in self._host_names:
            return False
        name = name_of(node.func)
        return name in self.functions or not _HOST_METHODS.fullmatch(name)

    def gpu_statements(self, body: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
        for statement in body:
            if not isinstance(statement, (*FUNCTIONS, ast.ClassDef, ast.Raise)):
                inner = [each for block in blocks_of(statement) for each in block]
                if not isinstance(statement, ast.With) and any(
                    map(self.may_use_gpu, own_nodes(statement))
                ):
                    yield statement
                yield from self.gpu_statements(inner)

    def statement_at(self, line: int) -> ast.stmt | None:
        """The innermost one."""
        around = (n for n in self.parents if isinstance(n, ast.stmt) and line in lines_of(n))
        return max(around, key=lambda node: (node.lineno, node.col_offset), default=None)

    def enclosing(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes around this one, up to and with its function or module."""
        while node in self.parents:
            node = self.parents[node]
            yield node
            if isinstance(node, FUNCTIONS):
                return


@cache
def source_of(file: str) -> Source | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            tree = ast.parse("".join(linecache.getlines(file)))
        except (SyntaxError, ValueError):
            return None
    return Source(tree) if tree.body else None


def _children(node: ast.AST) -> list[ast.AST]:
    return list(ast.iter_child_nodes(node))


def name_of(node: ast.AST) -> str:
    """The last part of a dotted name."""
    return getattr(node, "id", None) or getattr(node, "attr", "")


def lines_of(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def blocks_of(node: ast.AST) -> list[list[ast.stmt]]:
    """The lists of statements directly inside, but for the handlers of exceptions."""
    blocks = [getattr(node, name, None) for name in ("body", "orelse", "finalbody")]
    return [block for block in blocks if isinstance(block, list) and block]


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of a statement, without the statements inside it."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield child
            yield from own_nodes(child)
