"""Python imports this as it starts, once allocsim has put this folder on PYTHONPATH."""

import importlib.machinery
import os
import sys

_HERE = os.path.dirname(__file__)  # noqa: PTH120 (import_hooks.py says why not pathlib)


def _watch_imports() -> None:
    # Under another name, so that the package's own __init__, which needs NumPy, never runs.
    package = sys.modules["_allocsim"] = type(sys)("_allocsim")
    package.__path__ = [_HERE.rsplit(os.sep, 2)[0]]
    importlib.import_module("_allocsim._inject.entry").begin()


def _run_shadowed_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec and spec.loader:
        util = importlib.import_module("importlib.util")
        module = sys.modules[__name__] = util.module_from_spec(spec)
        spec.loader.exec_module(module)


_watch_imports()
_run_shadowed_sitecustomize()
