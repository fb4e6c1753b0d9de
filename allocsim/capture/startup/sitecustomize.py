"""Python imports this as it starts, once ``record`` has put this folder on PYTHONPATH."""

import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

_HERE = Path(__file__).parent


def _start_recording() -> None:
    # Under another name, so that the package's own __init__, which needs NumPy, never runs.
    package = sys.modules["_allocsim"] = ModuleType("_allocsim")
    package.__path__ = [str(_HERE.parents[1])]
    importlib.import_module("_allocsim.capture.process").record_this_process()


def _run_the_one_that_this_hides() -> None:
    sys.path[:] = [entry for entry in sys.path if Path(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec and spec.loader:
        module = sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_start_recording()
_run_the_one_that_this_hides()
