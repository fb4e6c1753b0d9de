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
def play(folder, capfd):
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
