"""Whether a rank, a step's number or a made-up value can decide a size or a branch.

Values are followed by name through one file. That errs towards saying that they can.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from .syntax import FUNCTIONS, LOOPS, Source, name_of, own_nodes, source_of
from .tracer import hits
from .unreached import Place, untaken_branches

_RANK = re.compile(
    r"(get_)?((local|global|world|node|ddp|dist|pp|tp|dp)_)?rank|(local_)?process_index|is_master"
    r"|is_(local_)?(main|last)_process|is_global_zero|is_world_process_zero|slurm_procid",
    re.IGNORECASE,
)
# These take a rank or a number without its changing any size.
_SIZELESS_CALLS = re.compile(
    r"to|cuda|\w*device\w*|\w*seed\w*|init_process_group|\w*Sampler|DDP|DistributedDataParallel"
    r"|FSDP|spawn|step|save\w*|load\w*|tensor|shard|split_dataset_by_node|send|recv|Subset"
)
_SIZELESS_KEYWORDS = re.compile(r"\w*(device|rank|seed|location|disable)\w*")

_STEP_NUMBER = re.compile(r"global_step|batch_idx|current_epoch")
_SIZED_CALLS = re.compile(
    r"(new_)?(zeros|ones|empty|full)|rand(n|int|perm)?|arange|interpolate|repeat\w*|expand|pad|narrow"
    r"|[Rr]esize\w*|\w*[Cc]rop|generate"
)
_EARLY_STOP = re.compile(r"early|patience|stopper", re.IGNORECASE)


class _Flow:
    """The names that depend on the given nodes, and where they are used."""

    def __init__(
        self, source: Source, origins: set[ast.AST], follows_branches: bool = True
    ) -> None:
        self._source, self._origins, self._follows_branches = source, origins, follows_branches
        self._names: set[str] = set()
        count = -1
        while count < len(self._names):
            count = len(self._names)
            for node in source.parents:
                self._names.update(name for name in self._assigned(node) if "device" not in name)

    def reaches(self, node: ast.AST | None) -> bool:
        """Whether an expression's value depends on them. A tensor made from them doesn't count."""
        if node is None or isinstance(node, ast.JoinedStr):
            return False
        if node in self._origins or name_of(node) in self._names:
            return True
        if isinstance(node, ast.Call) and self._source.may_use_gpu(node):
            return self.reaches(node.func) and name_of(node.func) in self._names
        return any(map(self.reaches, ast.iter_child_nodes(node)))

    def _assigned(self, node: ast.AST) -> Iterator[str]:
        if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.NamedExpr)):
            if self.reaches(node.value):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                yield from (name for target in targets for name in _names_in(target))
        elif isinstance(node, (ast.For, ast.comprehension)) and self.reaches(node.iter):
            yield from _names_in(node.target)
        elif isinstance(node, ast.If) and self._follows_branches and self.reaches(node.test):
            for inner in (*node.body, *node.orelse):
                for target in getattr(inner, "targets", [getattr(inner, "target", None)]):
                    if not isinstance(inner, ast.For) and not self._uses_gpu(inner):
                        yield from _names_in(target)
        elif isinstance(node, ast.Return) and self.reaches(node.value):
            yield from (n.name for n in self._source.enclosing(node) if isinstance(n, FUNCTIONS))
        elif isinstance(node, ast.Call):
            if name_of(node.func) in ("append", "extend") and any(map(self.reaches, node.args)):
                yield from _names_in(getattr(node.func, "value", node))
            for function in self._source.functions.get(name_of(node.func), ()):
                names = [each.arg for each in function.args.args if each.arg != "self"]
                given = [*zip(names, node.args), *((k.arg, k.value) for k in node.keywords)]
                yield from (name for name, value in given if name and self.reaches(value))

    def _uses_gpu(self, statement: ast.stmt) -> bool:
        return any(self._source.gpu_statements([statement]))

    def gives_a_shape(self) -> bool:
        """A stricter test than ``decides_a_size``, for values that most scripts pass about."""
        for node in self._source.parents:
            if isinstance(node, ast.Slice) and node.lower is None and self.reaches(node.upper):
                return True
            if isinstance(node, ast.Call) and _SIZED_CALLS.fullmatch(name_of(node.func)):
                sizes = (
                    k.value
                    for k in node.keywords
                    if re.search("size|scale|len|tokens", k.arg or "")
                )
                if any(map(self.reaches, (*node.args, *sizes))):
                    return True
        return False

    def decides_a_size(self) -> bool:
        return any(map(self._is_sized, self._source.parents))

    def _is_sized(self, node: ast.AST) -> bool:
        if isinstance(node, ast.While):
            return self.reaches(node.test)
        if isinstance(node, ast.Slice):  # With a step, it deals the data out evenly.
            return node.step is None and (self.reaches(node.lower) or self.reaches(node.upper))
        if not isinstance(node, ast.Call):
            return False
        name = name_of(node.func)
        if name == "range":
            return len(node.args) < 3 and any(map(self.reaches, node.args))
        if name in self._source.functions or _SIZELESS_CALLS.fullmatch(name):
            return False
        keywords = (k.value for k in node.keywords if not _SIZELESS_KEYWORDS.fullmatch(k.arg or ""))
        return self._source.may_use_gpu(node) and any(map(self.reaches, (*node.args, *keywords)))


def _names_in(target: ast.AST | None) -> Iterator[str]:
    if isinstance(target, (ast.Tuple, ast.List)):
        yield from (name for each in target.elts for name in _names_in(each))
    elif isinstance(target, (ast.Subscript, ast.Starred)):
        yield from _names_in(target.value)
    elif target and (name := name_of(target)):
        yield name


class Effect(NamedTuple):
    """What a made-up value may decide."""

    is_a_size: bool
    untaken: list[Place]
    """Branches that may use the GPU."""
    exits: list[Place]
    """Lines at which it made the script leave a loop."""


def effect_of_read(file: str, line: int) -> Effect:
    source = source_of(file)
    if source is None or (statement := source.statement_at(line)) is None:
        return Effect(True, [], [])
    nodes = list(own_nodes(statement))
    conversions = ("item", "tolist", "numpy", "cpu", "int", "float", "bool")
    origins: set[ast.AST] = {
        n for n in nodes if isinstance(n, ast.Call) and name_of(n.func) in conversions
    }
    is_test = isinstance(statement, (ast.If, ast.While, ast.Assert))
    # With no conversion to be seen, an operator has read it, perhaps as a size.
    if not (origins or is_test):
        return Effect(any(source.may_use_gpu(n) or isinstance(n, ast.Slice) for n in nodes), [], [])
    flow = _Flow(source, origins or {getattr(statement, "test", statement)})
    branches = [
        (file, branch.test.lineno)
        for its_file, _, branch, side in untaken_branches()
        if its_file == file and flow.reaches(branch.test) and any(source.gpu_statements(side))
    ]
    return Effect(flow.decides_a_size(), branches, list(_taken_exits(flow, file)))


def _taken_exits(flow: _Flow, own_file: str) -> Iterator[Place]:
    """Early stopping is also known by its name, as its state often lies in another file."""
    for file, ran in list(hits.items()):
        source = source_of(file) if ran else None
        for branch in source.parents if source else ():
            if not (
                isinstance(branch, ast.If) and isinstance(branch.body[-1], (ast.Break, ast.Return))
            ):
                continue
            assert source is not None
            loop = next((n for n in source.enclosing(branch) if isinstance(n, LOOPS)), None)
            is_decided = file == own_file and flow.reaches(branch.test)
            if (
                loop
                and branch.body[-1].lineno in ran
                and (is_decided or _EARLY_STOP.search(ast.unparse(branch.test)))
            ):
                yield file, branch.lineno


def has_size_by_step() -> bool:
    """Whether the user's code takes a tensor's shape from the number of a step."""
    return any(_has_size_by_step(file) for file, ran in list(hits.items()) if ran)


@cache
def _has_size_by_step(file: str) -> bool:
    if (source := source_of(file)) is None:
        return False
    counters = set()
    for node in source.parents:
        if isinstance(node, ast.AugAssign) and getattr(node.value, "value", None) == 1:
            counters.add(name_of(node.target))
        elif isinstance(node, ast.For) and re.match(
            r"(tqdm.*\()?enumerate\(", ast.unparse(node.iter)
        ):
            is_over_data = re.search(
                "load|batch|data|dl|bar", ast.unparse(node.iter), re.IGNORECASE
            )
            counters.update(list(_names_in(node.target))[:1] if is_over_data else ())
    named = (node for node in source.parents if isinstance(node, (ast.Name, ast.Attribute)))
    origins: set[ast.AST] = {
        n for n in named if name_of(n) in counters or _STEP_NUMBER.fullmatch(name_of(n))
    }
    return _Flow(source, origins).gives_a_shape()


def is_in_a_while_loop(file: str, line: int) -> bool:
    source = source_of(file)
    if source is None or (statement := source.statement_at(line)) is None:
        return True
    return any(isinstance(node, ast.While) for node in (statement, *source.enclosing(statement)))


def ranks_that_may_differ(ranks: int, along_meshes: set[int]) -> set[int]:
    """Those for which the user's code may do something on the GPU that it didn't do here.

    ``along_meshes`` are the ranks that have another place on a mesh that the code has asked about.
    """

    def is_place(node: ast.AST) -> bool:
        return bool(along_meshes) and name_of(getattr(node, "func", node)) == "get_local_rank"

    by_place = along_meshes if along_meshes and _differing(ranks, is_place) else set()
    return by_place | _differing(ranks, lambda node: _is_rank(node) and not is_place(node))


def _differing(ranks: int, is_rank: Callable[[ast.AST], bool]) -> set[int]:
    found: set[int] = set()
    flows = {}
    for file in list(hits):
        if hits[file] and (source := source_of(file)):
            flows[file] = _Flow(source, set(filter(is_rank, source.parents)), False)
            if flows[file].decides_a_size():
                return set(range(ranks))
    for file, source, branch, side in untaken_branches():
        if flows[file].reaches(branch.test) and _matters(source, side):
            tests = (n for n in ast.walk(branch.test) if isinstance(n, ast.Compare))
            others = [ast.unparse(other) for test in tests for other in test.comparators]
            named = [int(n) for text in others for n in re.findall(r"(?<![-+] )-?\b[0-9]+", text)]
            # A rank of -1 means that the job isn't distributed.
            if set(named) != {-1}:
                found.update(named, [ranks - 1], [1] * ("%" in ast.unparse(branch.test)))
    return found & set(range(ranks))


def _is_rank(node: ast.AST) -> bool:
    text = node.value if isinstance(node, ast.Constant) else name_of(getattr(node, "func", node))
    if isinstance(node, ast.Constant) and not str(text).isupper():  # Only a variable's name.
        return False
    return isinstance(text, str) and _RANK.fullmatch(text) is not None


def _matters(source: Source, side: list[ast.stmt]) -> bool:
    values = (getattr(each, "value", None) for each in side if isinstance(each, ast.Assign))
    sets_a_value = any(getattr(value, "value", value) is not None for value in values)
    return sets_a_value or any(source.gpu_statements(side))
