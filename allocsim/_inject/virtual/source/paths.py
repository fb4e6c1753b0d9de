"""The files that a statement may write or read, by the names that the user's code has for them."""

from __future__ import annotations

import ast
import re
from collections.abc import Hashable, Iterator
from functools import cache

from .calls import values_of
from .syntax import Source, name_of, own_nodes, text_in, variable_of

_WRITING = ("save", "savez", "savetxt", "to_csv", "to_json", "to_parquet", "write_text")
_READING = ("open", "load", "read_", "genfromtxt")
_SEARCHING = ("glob", "iglob", "rglob", "listdir", "iterdir", "scandir", "exists", "isfile")
_LOGS = ("basicConfig", "FileHandler")
_WRITING_MODES = ("w", "a", "wb", "ab", "wt")


def paths_written(source: Source, statement: ast.stmt) -> Iterator[Hashable]:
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
    is_log = name.endswith(_LOGS) and (named or call.args)
    if not ((name in _WRITING and given) or is_log or (name == "open" and modes)):
        return None
    is_of_path = name == "write_text" or given[:1] == modes[:1]  # As in path.open("w").
    is_second = name == "save" and source.package_of(call) != "numpy"  # As in torch.save.
    return _named(getattr(call.func, "value", call) if is_of_path else given[: 1 + is_second][-1])


def path_read(node: ast.AST) -> Hashable:
    """Of the file that the node reads, if any."""
    name = name_of(getattr(node, "func", node))
    if not (isinstance(node, ast.Call) and name.startswith(_READING)):
        return None
    if is_opened_to_write(node):
        return None
    return _named(node.args[0] if node.args else getattr(node.func, "value", node))


def searches_for(files: list[Source], source: Source, call: ast.Call) -> Iterator[ast.AST]:
    """The calls that may look for what this one saves, as their paths share a word or a name."""
    if "save" in name_of(call.func) and call.args:
        saved = set(_pieces(files, source, call.args[-1]))
        for each in files:
            found = (each.parents[use] for name in _SEARCHING for use in each.uses.get(name, ()))
            searches = (node for node in found if isinstance(node, ast.Call))
            yield from (n for n in searches if not saved.isdisjoint(_pieces(files, each, n)))


def _pieces(files: list[Source], source: Source, path: ast.AST, depth: int = 2) -> Iterator[str]:
    parts = list(ast.iter_child_nodes(path))
    if isinstance(path, ast.Call):
        owner = None if source.package_of(path) else getattr(path.func, "value", None)
        parts = [*path.args, *filter(None, [owner])]
    elif name := name_of(path):
        yield name
        held = values_of(files, variable_of(path)) if depth else ()
        yield from (piece for each in held for piece in _pieces(files, source, each, depth - 1))
        return
    yield from re.findall("[A-Za-z]+", text_in(path))
    yield from (piece for each in parts for piece in _pieces(files, source, each, depth))


def is_opened_to_write(node: ast.AST) -> bool:
    return any(text_in(each) in _WRITING_MODES for each in ast.walk(node))


def texts_of(files: list[Source], path: Hashable) -> list[str]:
    """The names that another script may have for the path: the file's, without its folder."""
    names = [path, *map(_named, values_of(files, path))]
    quoted = (each for each in names if isinstance(each, str) and each.startswith("'"))
    return [each.strip("'").rpartition("/")[2] for each in quoted]


def _named(path: ast.AST) -> Hashable:
    texts = [each for each in ast.walk(path) if isinstance(each, ast.Constant) and text_in(each)]
    return variable_of(max(texts, key=lambda each: each.col_offset) if texts else path)
