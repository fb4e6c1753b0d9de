"""The Python in which tests run PyTorch: ALLOCSIM_TORCH_PYTHON, or else this one."""

import os
import sys
from importlib.metadata import distributions

import pytest

from allocsim.launch.virtual import LIBRARY

PYTHON = os.environ.get("ALLOCSIM_TORCH_PYTHON", sys.executable)
_has_cuda_build = any(
    each.name == "torch" and any("cudnn" in need for need in each.requires)
    for each in distributions()
)
needs_torch = pytest.mark.skipif(
    not (LIBRARY.exists() and (_has_cuda_build or sys.executable != PYTHON)),
    reason="it takes Linux and a CUDA build of torch",
)
