"""Whether a rank or a made-up value can decide a size or a branch.

Values are followed by name through one file. That errs towards saying that they can.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from .syntax import FUNCTIONS, Source, name_of, own_nodes, source_of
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


class _Flow:
    """The names that depend on the given nodes, and where they are used."""

    def __init__(self, source: Source, origins: set[ast.AST]) -> None:
        self._source, self._origins = source, origins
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
        elif isinstance(node, ast.Return) and self.reaches(node.value):
            yield from (n.name for n in self._source.enclosing(node) if isinstance(n, FUNCTIONS))
        elif isinstance(node, ast.Call):
            if name_of(node.func) in ("append", "extend") and any(map(self.reaches, node.args)):
                yield from _names_in(getattr(node.func, "value", node))
            for function in self._source.functions.get(name_of(node.func), ()):
                names = [each.arg for each in function.args.args if each.arg != "self"]
                given = [*zip(names, node.args), *((k.arg, k.value) for k in node.keywords)]
                yield from (name for name, value in given if name and self.reaches(value))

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


def _names_in(target: ast.AST) -> Iterator[str]:
    if isinstance(target, (ast.Tuple, ast.List)):
        yield from (name for each in target.elts for name in _names_in(each))
    elif isinstance(target, (ast.Subscript, ast.Starred)):
        yield from _names_in(target.value)
    elif name := name_of(target):
        yield name


def effect_of_read(file: str, line: int) -> tuple[bool, list[Place]]:
    """For a made-up value: whether it may decide a size, and the untaken branches it decides."""
    source = source_of(file)
    if source is None or (statement := source.statement_at(line)) is None:
        return True, []
    nodes = list(own_nodes(statement))
    conversions = ("item", "tolist", "numpy", "cpu", "int", "float", "bool")
    origins: set[ast.AST] = {
        n for n in nodes if isinstance(n, ast.Call) and name_of(n.func) in conversions
    }
    is_test = isinstance(statement, (ast.If, ast.While, ast.Assert))
    # With no conversion to be seen, an operator has read it, perhaps as a size.
    if not (origins or is_test):
        return any(source.may_use_gpu(n) or isinstance(n, ast.Slice) for n in nodes), []
    flow = _Flow(source, origins or {getattr(statement, "test", statement)})
    branches = [
        (file, branch.test.lineno)
        for its_file, _, branch, side in untaken_branches()
        if its_file == file and flow.reaches(branch.test) and any(source.gpu_statements(side))
    ]
    return flow.decides_a_size(), branches


def is_in_a_while_loop(file: str, line: int) -> bool:
    source = source_of(file)
    if source is None or (statement := source.statement_at(line)) is None:
        return True
    return any(isinstance(node, ast.While) for node in (statement, *source.enclosing(statement)))


def ranks_that_may_differ(ranks: int) -> set[int]:
    """Those for which the user's code may do something on the GPU that it didn't do here."""
    found: set[int] = set()
    flows = {}
    for file in list(hits):
        if hits[file] and (source := source_of(file)):
            flows[file] = _Flow(source, set(filter(_is_rank, source.parents)))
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
    return isinstance(text, str) and _RANK.fullmatch(text) is not None


def _matters(source: Source, side: list[ast.stmt]) -> bool:
    values = (getattr(each, "value", None) for each in side if isinstance(each, ast.Assign))
    sets_a_value = any(getattr(value, "value", value) is not None for value in values)
    return sets_a_value or any(source.gpu_statements(side))
