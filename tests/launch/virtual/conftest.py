import sys
import textwrap
from pathlib import Path

import pytest

import allocsim
from tests.support.torch_python import PYTHON

SCRIPTS = Path(__file__).with_name("scripts")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The user's working folder."""
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    return work


@pytest.fixture
def run_script(folder, capfd):
    """Runs a file in scripts/, or a program's text. Gives the run, and the lines it printed."""

    def run(script, *arguments, gpu="a100-40gb", launcher=(), **options):
        path = SCRIPTS / script if script.endswith(".py") else folder / "program.py"
        if not script.endswith(".py"):
            path.write_text(textwrap.dedent(script))
        done = allocsim.run([PYTHON, *launcher, str(path), *arguments], gpu=gpu, **options)
        printed = capfd.readouterr()
        print(printed.err)
        return done, printed.out.splitlines()

    return run


@pytest.fixture
def guarded(folder, capfd):
    """Runs a command that leaves no trace. Gives its changes, and what it printed."""

    def run(*command, **options):
        done = allocsim.run(["sh", "-c", '"$@" && exit 9', "sh", *command], gpu="t4", **options)
        printed = capfd.readouterr()
        assert done.status == 9, printed.err
        return done, printed.out

    return run


@pytest.fixture
def python(guarded):
    """The same, for a program's text."""
    return lambda text, **options: guarded(sys.executable, "-c", textwrap.dedent(text), **options)
