"""A notebook's cells as plain Python, line for line."""

import ast
import json
import re
import shutil
import sys
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from allocsim._util.encodings import decode
from allocsim._util.text import quote
from allocsim.errors import InputError, within
from allocsim.run_record import cell_name

_START = "__import__('importlib').import_module('_allocsim._inject.virtual.notebook').main()"
_MAGIC = re.compile(r"(\s*)(?:([\w, ]+?) *= *)?(!+|%+)(\w*)(.*)|(\s*)(?:\?+[\w.]+|[\w.]+\?+)\s*")
_INSTALLS = re.compile(r"\b(pip3?|conda|mamba|apt|apt-get) .*\b(install|uninstall|update)\b")
_ONLY_WATCH = ("time", "timeit", "capture", "prun")
_ONLY_SHOW = (
    *("matplotlib", "config", "load_ext", "reload_ext", "autoreload", "tensorboard", "watermark"),
    *("pip", "conda", "mamba", "pwd", "ls", "cat", "who", "whos", "precision", "xmode", "pdb"),
)
_ONLY_TEXT = ("markdown", "html", "latex", "javascript", "js", "svg")


class Notebook(NamedTuple):
    path: str
    cells: dict[str, str]
    """The text of each code cell, by its name."""

    def script(self, edited: Mapping[str, str]) -> tuple[str, list[int]]:
        """All the cells as one text, and the line at which each begins."""
        texts = [edited.get(name, text) for name, text in self.cells.items()]
        starts = accumulate((text.count("\n") for text in texts[:-1]), initial=1)
        return "".join(texts), list(starts)

    @property
    def command(self) -> list[str]:
        python = sys.executable if find_spec("torch") else shutil.which("python3")
        return [python or sys.executable, "-c", _START]


def notebook_of(command: Sequence[str]) -> Notebook | None:
    if not (command and command[0].lower().endswith(".ipynb")):
        return None
    path = Path(command[0]).resolve()
    with within(command[0]):
        if command[1:]:
            raise InputError("a notebook takes no arguments")
        try:
            found = json.loads(decode(path.read_bytes()))
            sources = ["".join(c["source"]) for c in found["cells"] if c["cell_type"] == "code"]
        except OSError as error:
            raise InputError(f"can't be read: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, RecursionError):
            raise InputError("this is not a notebook in Jupyter's format 4") from None
        cells = {}
        for number, source in enumerate(filter(str.strip, sources), start=1):
            with within(f"cell {number}"):
                cells[cell_name(str(path), number)] = _as_python(source)
        if not cells:
            raise InputError("it has no code")
    return Notebook(str(path), cells)


def _as_python(source: str) -> str:
    lines = re.split(r"\r\n?|\n", source.rstrip())
    head = next(place for place, line in enumerate(lines) if line.strip())
    if lines[head].startswith("%%"):
        name, _, rest = lines[head][2:].strip().partition(" ")
        body = "\n".join(lines[head + 1 :]) + "\n"
        if name in ("bash", "sh"):
            return _shell(body) + "\n"
        if name == "writefile":
            mode = "a" if rest.startswith("-a ") else "w"
            return f"print({body!r}, end='', file=open({rest.split(' ')[-1]!r}, {mode!r}))\n"
        if name not in (*_ONLY_WATCH, *_ONLY_TEXT):
            raise InputError(f"allocsim can't run the magic {quote('%%' + name)}")
        lines = [*[""] * (head + 1), *lines[head + 1 :]] if name in _ONLY_WATCH else []
    text = "\n".join(_without_magic(lines)) + "\n"
    try:
        ast.parse(text)
    except SyntaxError as error:
        raise InputError(f"line {error.lineno}: {error.msg}") from None
    return text


def _without_magic(lines: list[str]) -> Iterator[str]:
    statement: list[str] = []  # Inside one, a line that begins with % is Python's.
    waiting = iter(lines)
    for line in waiting:
        if statement or not _MAGIC.fullmatch(line):
            statement = [] if _is_complete([*statement, line]) else [*statement, line]
            yield line
            continue
        joined = 0
        while line.endswith("\\"):
            line, joined = line[:-1] + next(waiting, ""), joined + 1
        yield from (_magic(line), *[""] * joined)


def _is_complete(lines: list[str]) -> bool:
    try:
        list(tokenize.generate_tokens((line + "\n" for line in lines).__next__))
    except (tokenize.TokenError, SyntaxError):
        return False
    return True


def _magic(line: str) -> str:
    found = _MAGIC.fullmatch(line)
    assert found is not None
    indent, target, sign, name, rest, indent_of_help = found.groups()
    if sign is None:
        return f"{indent_of_help}pass"
    start = indent + f"{target} = " * bool(target)
    if sign.startswith("!"):
        return start + (
            f"get_ipython().getoutput({name + rest!r})" if target else _shell(name + rest)
        )
    if name in _ONLY_WATCH:
        return start + re.sub(r"^(\s*-[nrp] ?\d+|\s*-[a-z]\b)*\s*", "", rest)
    if name in ("cd", "env", "set_env", "run"):
        return f"{start}get_ipython().run_line_magic({name!r}, {rest.strip()!r})"
    if name in ("mkdir", "rm", "cp", "mv"):
        return start + _shell(name + rest)
    if name not in _ONLY_SHOW:
        raise InputError(f"allocsim can't run the magic {quote('%' + name)}")
    return start + "None"


def _shell(commands: str) -> str:
    """Nothing is installed."""
    lines = commands.replace("\\\n", " ").splitlines()
    kept = [each for each in lines if not _INSTALLS.search(each)]
    return f"get_ipython().system({chr(10).join(kept)!r})" if kept else "None"
