"""The docs' examples are run, so that they stay true."""

import doctest
import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import allocsim

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TEXT = "\n".join(path.read_text("utf-8") for path in PAGES)


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", TEXT, re.DOTALL)


COMMANDS = re.findall(r"\$ allocsim (.*)\n([^$]*)", "".join(examples("console")))


@pytest.mark.parametrize(("arguments", "shown"), sorted(COMMANDS), ids=lambda text: text[:60])
def test_commands(arguments, shown):
    command = [sys.executable, "-m", "allocsim", *shlex.split(arguments)]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, input="").stdout
    assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


def test_python(monkeypatch):
    monkeypatch.chdir(ROOT)
    for outcome in (
        doctest.testfile("docs/python.md", module_relative=False),
        doctest.testmod(inspect.getmodule(allocsim.Simulator)),
    ):
        assert (outcome.failed, outcome.attempted > 0) == (0, True)


def test_files(save):
    (trace,), (profile,) = examples("csv"), examples("toml")
    result = allocsim.replay(save(trace), gpu=save(profile, "profile"))
    assert (result.gpu.name, result.devices[0].peak.reserved) == ("My card", 532 << 20)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
