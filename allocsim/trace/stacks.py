"""The call stacks of a trace."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allocsim.trace.rows import Rows, new_rows

_SEPARATOR = r"[/\\]"
_PYTHON_FILE = re.compile(r"\.py$|^<(stdin|string|ipython-|python-input)")
_LIBRARY_FILE = re.compile(
    rf"(site|dist)-packages|(^|{_SEPARATOR})(torch|allocsim|[Ll]ib{_SEPARATOR}python[0-9.]*){_SEPARATOR}"
    r"|torchinductor_|^<string>$"
)
_FRAMEWORK_FILE = re.compile(rf"(^|{_SEPARATOR})torch{_SEPARATOR}")


class Frame(NamedTuple):
    filename: str
    line: int
    name: str

    @property
    def place(self) -> str:
        """Such as ``train.py:12``."""
        return f"{re.split(_SEPARATOR, self.filename)[-1][-60:]}:{self.line}"

    @property
    def is_python(self) -> bool:
        return _PYTHON_FILE.search(self.filename) is not None

    @property
    def is_library(self) -> bool:
        return _LIBRARY_FILE.search(self.filename) is not None


@dataclass(frozen=True, eq=False)
class Stacks:
    """Call stacks by number, each stored once. Stack 0 is empty."""

    strings: Sequence[bytes] = ()
    frames: Rows = field(default_factory=lambda: new_rows("frame"))
    members: NDArray[np.uint32] = field(default_factory=lambda: np.zeros(0, np.uint32))
    bounds: NDArray[np.int64] = field(default_factory=lambda: np.zeros(2, np.int64))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, stack: int) -> list[Frame]:
        """The frames of a stack, innermost first."""
        rows = self.frames[self.members[self.bounds[stack] : self.bounds[stack + 1]]]
        return [
            Frame(self._text(row["filename"]), int(row["line"]), self._text(row["name"]))
            for row in rows
        ]

    def call_site(self, stack: int, in_libraries: bool = False) -> Frame | None:
        """The line to blame for a stack: the innermost one of the user's own Python.

        If it has none, a library's line is taken, and one of torch's only as a last resort.
        With ``in_libraries`` a library's line counts as much as the user's.
        """
        frames = [frame for frame in self[stack] if frame.is_python]
        return min(
            frames,
            key=lambda f: (
                f.is_library and not in_libraries,
                bool(_FRAMEWORK_FILE.search(f.filename)),
            ),
            default=None,
        )

    def begin_in(self, numbers: NDArray[np.uint32], filename: str) -> NDArray[np.bool_]:
        """For each of these stacks, whether its innermost frame is in that file."""
        if (name := filename.encode()) not in self.strings:
            return np.zeros(numbers.shape, bool)
        first = self.members[np.minimum(self.bounds[numbers], len(self.members) - 1)]
        is_in_file = self.frames["filename"][first] == self.strings.index(name)
        found: NDArray[np.bool_] = is_in_file & (numbers != 0)
        return found

    def _text(self, index: int) -> str:
        return self.strings[index].decode(errors="replace")
