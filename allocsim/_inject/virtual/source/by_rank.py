"""Which ranks the user's code may treat differently."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable

from .flow import Flow, has_allocated, nodes_of
from .syntax import (
    Source,
    name_of,
)
from .unreached import sources, untaken_branches

_RANK = re.compile(
    r"(get_)?((local|global|world|node|ddp|dist|pp|tp|dp)_)?rank|(local_)?process_index|is_master"
    r"|is_(local_)?(main|last)_process|is_global_zero|is_world_process_zero|slurm_procid"
    r"|split_between_processes",
    re.IGNORECASE,
)
_FIXED_RANKS = re.compile(r"[-0-9, ()\[\]{}]+|[\w.()]+ - 1|None|'\w*'")


def ranks_that_may_differ(ranks: int, along_meshes: set[int], names: set[str]) -> set[int]:
    """Those for which the user's code may do something on the GPU that it didn't do here.

    ``along_meshes`` are the ranks that have another place on a mesh that the code has asked about.
    ``names`` are those of variables that are known to hold the rank.
    """

    def is_place(node: ast.AST) -> bool:
        return bool(along_meshes) and name_of(getattr(node, "func", node)) == "get_local_rank"

    def is_rank(node: ast.AST) -> bool:
        return (_is_rank(node) or name_of(node) in names) and not is_place(node)

    by_place = along_meshes if along_meshes and _differing(ranks, is_place) else set()
    return by_place | _differing(ranks, is_rank)


def _differing(ranks: int, is_rank: Callable[[ast.AST], bool]) -> set[int]:
    flow = Flow(sources(), {n for _, n in nodes_of(sources()) if is_rank(n)}, is_rank=True)
    if any(flow.sized_at()):
        return set(range(ranks))
    untaken = {each.test for each in untaken_branches() if _matters(flow, each.source, each.block)}
    found: set[int] = set()
    for source, node in nodes_of(sources()):
        if not (isinstance(node, ast.If) and flow.reaches(node.test)):
            continue
        tests = (n for n in ast.walk(node.test) if isinstance(n, ast.Compare) and flow.reaches(n))
        for test in tests if node.test in untaken or has_allocated(source, node) else ():
            sides = [ast.unparse(side) for side in (test.left, *test.comparators)]
            fixed = [side for side in sides if _FIXED_RANKS.fullmatch(side)]
            # With a variable or a remainder, as when ranks take turns, it may be any of them.
            if not fixed or "%" in "".join(sides):
                return set(range(ranks))
            found.update(map(int, re.findall(r"(?<![-+] )-?\b[0-9]+", " ".join(fixed))))
    return found & set(range(ranks))


def _matters(flow: Flow, source: Source, side: list[ast.stmt]) -> bool:
    return any(isinstance(each, ast.Assign) for each in side) or flow.may_take_memory(source, side)


def _is_rank(node: ast.AST) -> bool:
    text = node.value if isinstance(node, ast.Constant) else name_of(getattr(node, "func", node))
    if isinstance(node, ast.Constant) and not str(text).isupper():  # Only a variable's name.
        return False
    return isinstance(text, str) and _RANK.fullmatch(text) is not None
