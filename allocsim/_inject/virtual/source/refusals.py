"""What a refused connection may have kept from the user's code."""

from __future__ import annotations

import ast
import builtins

from .dependence import Effect, effect_of_inputs, effect_of_starting
from .flow import Flow, nodes_of
from .memory_use import may_take_memory
from .syntax import Source, name_of, statements_in, variable_of
from .unreached import Untaken, has_run, sources


def effect_of_refusals(is_early: bool) -> Effect:
    """Any ``try`` that caught an error may have asked. With ``is_early``, the sandbox refused a
    connection before the job had results, so a program such as curl may have failed to fetch.
    """
    files, branches = sources(), []
    origins: set[ast.AST] = set()
    for source, node in nodes_of(files):
        if isinstance(node, ast.Try) and any(_may_have_caught(source, h) for h in node.handlers):
            rest = [each for each in (*node.body, *node.orelse) if not has_run(source, each)]
            if may_take_memory(Flow(files, set()), source, rest):
                branches.append(Untaken(source, ast.copy_location(ast.Constant(None), node), rest))
            inside = [*node.body, *node.orelse, *(s for h in node.handlers for s in h.body)]
            stores = (n for each in inside for n in ast.walk(each) if hasattr(n, "ctx"))
            names = {variable_of(n) for n in stores if isinstance(n.ctx, ast.Store)} - {""}
            origins.update(n for each in files for name in names for n in each.uses.get(name, ()))
            results = (s for s in statements_in(inside) if isinstance(s, ast.Return))
            origins.update(each.value for each in results if each.value)
    effect, started = effect_of_inputs(origins), effect_of_starting().sizes * is_early
    return Effect([*effect.sizes, *started], [*branches, *effect.branches], effect.exits)


def _may_have_caught(source: Source, handler: ast.ExceptHandler) -> bool:
    """A library's own error may stand for a refusal, but not a built-in one such as KeyError."""
    names = map(name_of, getattr(handler.type, "elts", [handler.type]))
    kinds = (getattr(builtins, name, Exception) for name in names)
    is_wide = any(issubclass(ConnectionRefusedError, each) for each in kinds)
    return is_wide and has_run(source, handler.body[0])
