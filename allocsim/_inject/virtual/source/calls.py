"""What a call in the user's code may run, and which calls are known to leave memory alone."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from .syntax import FUNCTIONS, Source, name_of, variable_of

_HOST_PACKAGES = {
    *getattr(sys, "stdlib_module_names", ("builtins", "json", "logging", "math", "os", "time")),
    *("matplotlib", "mlflow", "numpy", "sklearn", "wandb"),
} - {"copy", "subprocess", "multiprocessing", "importlib", "runpy"}
STARTING_PROGRAMS = ("system", "popen", "spawn", "Process", "Pool")
_RUNNING_CODE = (*STARTING_PROGRAMS, "exec", "eval")
_REPORTING = re.compile(
    r"debug|info|warn(ing)?|error|print|log(_\w+)?|write(row|rows|lines)?|flush|format|plot"
    r"|add_(scalars?|text|histogram|hparams)|set_(postfix|description)(_str)?"
    r"|save\w*"
)
_LOOKING = re.compile(
    r"state_dict|items|keys|values|detach|cpu|item|mkdir|exists|zero_grad|append|extend"
    r"|(max_)?memory_(allocated|reserved)|mem_get_info|memory_summary"
    r"|sum|mean|index|count|get|get_(last_lr|rank|world_size)|is_(main_process|world_process_zero|initialized)"
)
# They change values, or a mode, but no size.
_TRAINING = re.compile(
    r"train|eval|backward|step|zero_grad|unscale_|clip_grad_\w+|load_state_dict|mkdir|to"
    r"|barrier|wait_for_everyone|synchronize|close"
)


def is_on_host(source: Source, call: ast.Call) -> bool:
    """Any other call may take memory on the GPU."""
    name = name_of(call.func)
    if source.package_of(call) in _HOST_PACKAGES:
        return name not in _RUNNING_CODE
    return bool(_REPORTING.fullmatch(name) or _LOOKING.fullmatch(name))


def keeps_sizes(call: ast.Call) -> bool:
    """Any other call may leave its object changed, so that a size follows from what it got."""
    return any(each.fullmatch(name_of(call.func)) for each in (_REPORTING, _TRAINING))


def definitions_of(files: list[Source], call: ast.Call) -> list[Any]:
    """The user's functions that bear the name, or that a variable of that name is sure to hold."""
    name, held = name_of(call.func), list(values_of(files, variable_of(call.func)))
    owner = getattr(call.func, "value", None)
    is_imported = any(name_of(owner) in source.imports for source in files if owner)
    found: list[Any] = [
        each
        for source in files
        for each in source.functions.get(name, ())
        if is_imported or isinstance(source.parents[each], ast.ClassDef) == bool(owner)
    ]
    found += _methods(files, name, "__init__")
    for made in values_of(files, variable_of(owner)) if owner and not found else ():
        getters = _methods(files, name_of(getattr(made, "func", made)), "__getattr__")
        inner = (n for each in getters for statement in each.body for n in ast.walk(statement))
        found += (each for each in inner if isinstance(each, (*FUNCTIONS, ast.Lambda)))
    if all(isinstance(each, ast.Lambda) for each in held):
        return [*found, *held]
    classes = [name_of(getattr(each, "func", each)) for each in held]
    return found + [each for cls in classes for each in _methods(files, cls, "__call__", "forward")]


def is_unknown_function(files: list[Source], source: Source, call: ast.Call) -> bool:
    """Whether it calls whatever a variable or a table holds."""
    is_method = isinstance(call.func, ast.Attribute) and name_of(call.func.value) != "self"
    if is_method or source.package_of(call) or definitions_of(files, call):
        return False
    return not name_of(call.func) or any(values_of(files, variable_of(call.func)))


def callbacks(files: list[Source], within: Sequence[ast.AST]) -> Iterator[Any]:
    """The user's functions that those nodes hand on, and don't call."""
    called = {each.func for each in within if isinstance(each, ast.Call)}
    for node in within:
        if isinstance(node, ast.Lambda):
            yield node
        elif node not in called and isinstance(getattr(node, "ctx", None), ast.Load):
            yield from (f for each in files for f in each.functions.get(name_of(node), ()))


def is_users_function(files: list[Source], call: ast.Call) -> bool:
    """A method of that name may be a library's, unless its object is known to be the user's."""
    owner = getattr(call.func, "value", None)
    values = values_of(files, variable_of(owner)) if owner else ()
    made = (name_of(getattr(each, "func", each)) for each in values)
    is_own = owner is None or name_of(owner) == "self"
    is_own = is_own or any(name in source.classes for name in made for source in files)
    return is_own and bool(definitions_of(files, call))


def _methods(files: list[Source], cls: str, *names: str) -> list[Any]:
    bodies = (each.body for source in files for each in source.classes.get(cls, ()))
    return [f for body in bodies for f in body if isinstance(f, FUNCTIONS) and f.name in names]


def parameters_of(function: Any) -> list[ast.arg]:
    """The positional ones come first."""
    own = function.args
    every = [*own.posonlyargs, *own.args, own.vararg, *own.kwonlyargs, own.kwarg]
    return [each for each in every if each and each.arg not in ("self", "cls")]


def arguments_of(function: Any, call: ast.Call) -> Iterator[tuple[ast.arg, ast.AST]]:
    """Each parameter with what it may get. A star may fill any of them."""
    own = parameters_of(function)
    last = own.index(function.args.vararg) if function.args.vararg in own else len(own)
    for place, value in enumerate(call.args):
        is_starred = any(isinstance(each, ast.Starred) for each in call.args[: place + 1])
        yield from ((each, value) for each in (own if is_starred else own[min(place, last) :][:1]))
    for keyword in call.keywords:
        named = [each for each in own if keyword.arg in (each.arg, None)]
        yield from ((each, keyword.value) for each in named or [function.args.kwarg] if each)


def values_of(files: list[Source], variable: Hashable) -> Iterator[ast.AST]:
    """What is assigned or passed to the variable, or what holds that."""
    for source in files if variable else ():
        for use in source.uses.get(variable, ()):
            if isinstance(use, ast.arg):
                function = source.parents[source.parents[use]]
                yield from _passed_to(files, source, function, use)
            elif isinstance(getattr(use, "ctx", None), ast.Store):
                around = next(n for n in source.enclosing(use) if not hasattr(n, "ctx"))
                given = (getattr(around, name, None) for name in ("value", "iter", "context_expr"))
                yield from filter(None, given)


def _passed_to(files: list[Source], source: Source, function: Any, own: ast.arg) -> Iterator[Any]:
    name = getattr(function, "name", None)
    name = getattr(source.parents[function], "name", name) if name == "__init__" else name
    yield function.args  # Its defaults, which also stand for any caller that isn't known.
    for each in files:
        calls = (each.parents[use] for use in each.uses.get(name, ()))
        for call in (call for call in calls if name_of(getattr(call, "func", call)) == name):
            pairs = arguments_of(function, call) if isinstance(call, ast.Call) else ()
            yield from (value for parameter, value in pairs if parameter is own)
