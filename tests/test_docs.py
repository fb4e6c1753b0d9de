"""The docs' examples are run, so that they stay true."""

import doctest
import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import allocsim
from tests.support.command_reference import command_reference
from tests.support.torch_python import PYTHON, needs_torch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TEXT = "\n".join(path.read_text("utf-8") for path in PAGES)


def examples(language, text=TEXT):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def pages_with_commands():
    for page in PAGES:
        shown = "".join(examples("console", page.read_text("utf-8")))
        marks = [needs_torch] * bool(re.search(r"allocsim (run|estimate \w)", shown))
        if commands := re.findall(r"\$ allocsim (.*)\n([^$]*)", shown):
            yield pytest.param(commands, marks=marks, id=page.stem)


@pytest.mark.parametrize("commands", list(pages_with_commands()))
def test_commands(commands, tmp_path):
    """A page's commands run in their order, in a folder of their own."""
    for name in ("traces", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    path = {"PATH": os.pathsep.join([str(Path(PYTHON).parent), os.environ["PATH"]])}
    for arguments, shown in commands:
        command = [sys.executable, "-m", "allocsim", *shlex.split(arguments)]
        options = {"cwd": tmp_path, "env": os.environ | path, "input": "", "text": True}
        printed = subprocess.run(command, capture_output=True, **options).stdout
        assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


def test_the_options_are_the_parsers():
    page = ROOT / "docs/commands.md"
    if os.environ.get("UPDATE_SCREENS"):
        page.write_text(command_reference(), "utf-8")
    assert page.read_text("utf-8") == command_reference()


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


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda path: path.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
