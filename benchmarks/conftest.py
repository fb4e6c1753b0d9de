"""Each benchmark measures allocsim and a peer in the same run, and reports the ratio.

docs/figures.md says how to run them.
"""

import os
import sys
from pathlib import Path

import pytest

_RATIOS = pytest.StashKey[list]()


def from_environment(name):
    if name not in os.environ:
        pytest.skip(f"{name} is not set")
    return os.environ[name]


@pytest.fixture(scope="session")
def big_snapshot():
    return Path(from_environment("ALLOCSIM_BIG_SNAPSHOT"))


@pytest.fixture(scope="session")
def torch_python():
    return os.environ.get("ALLOCSIM_TORCH_PYTHON", sys.executable)


@pytest.fixture
def report(request):
    def add(what, ratio, target, detail):
        line = f"{what}: {ratio:.2f} (target: {target}; {detail})"
        request.config.stash.setdefault(_RATIOS, []).append(line)

    return add


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("ratios")
    for line in config.stash.get(_RATIOS, []):
        terminalreporter.write_line(line)
