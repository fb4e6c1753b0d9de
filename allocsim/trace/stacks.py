"""The call stacks of a trace."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allocsim.run_record import BACKWARD_FILE
from allocsim.trace.rows import Rows, new_rows

_SEPARATOR = r"[/\\]"
_PYTHON_FILE = re.compile(r"\.py$|\.ipynb cell \d+$|^<(stdin|string|ipython-|python-input)")
_LIBRARY_FILE = re.compile(
    rf"(site|dist)-packages|(^|{_SEPARATOR})(torch|allocsim|[Ll]ib{_SEPARATOR}python[0-9.]*){_SEPARATOR}"
    r"|torchinductor_|^<string>$"
)
_FRAMEWORK_FILE = re.compile(rf"(^|{_SEPARATOR})torch{_SEPARATOR}")
_OWN_FILE = re.compile(rf"allocsim{_SEPARATOR}_inject{_SEPARATOR}")
_FLASH = re.compile(rb"_flash_attention_(forward|backward)|pytorch_flash|flash_attn_interface")
OPERATOR_FILE = "<operator>"
_OPERATOR = re.compile(r"at::_ops::(\w+?)(?:_(?:Tensor|Scalar)\w*)?::call\(")
_AUTOGRAD_NODE = re.compile(r"torch::autograd::(?:generated::|CppNode<)?([\w:]+)>?::apply\(")
# A library's functions that only pass a call on.
_WRAPPER = re.compile(
    r"_(wrapped_|compiled_)?call_impl|decorate_\w+|\w*wrap\w*|_?inner|_fn|_use_grad|new_forward"
    r"|_run_code|_run_module_as_main|_engine_run_backward|_multicall|_hookexec|__call__"
)
_UNWINDER = re.compile(r"torch::unwind|CapturedTraceback|gather_with_cpp|CUDACachingAllocator")

TEMPLATE = re.compile(r"^(std|thrust|cub|rmm|cuda|__gnu_cxx)::")
"""A function that only allocates for its caller, although it is compiled into the program."""

_matches = lru_cache(1 << 14)(lambda pattern, text: pattern.search(text) is not None)


class Frame(NamedTuple):
    filename: str
    line: int
    name: str

    @property
    def place(self) -> str:
        """Such as ``train.py:12``."""
        file = re.split(_SEPARATOR, self.filename)[-1][-60:]
        return f"{file}:{self.line}" if self.line or self.is_python else self.name[:60]

    @property
    def is_python(self) -> bool:
        return bool(_matches(_PYTHON_FILE, self.filename))

    @property
    def is_library(self) -> bool:
        return bool(_matches(_LIBRARY_FILE, self.filename))

    @property
    def is_users(self) -> bool:
        return self.is_python and not self.is_library

    def text(self, file: str) -> str:
        """Such as ``train.py:12 in step``, with that name for the file."""
        if self.filename == BACKWARD_FILE:
            return f"{self.name[:60]} (backward pass)"
        return f"{file}:{self.line} in {self.name[:40]}" if self.line else self.name[:80]


@dataclass(frozen=True, eq=False)
class Stacks:
    """Call stacks by number, each stored once. Stack 0 is empty."""

    strings: Sequence[bytes] = ()
    frames: Rows = field(default_factory=lambda: new_rows("frame"))
    members: NDArray[np.uint32] = field(default_factory=lambda: np.zeros(0, np.uint32))
    bounds: NDArray[np.int64] = field(default_factory=lambda: np.zeros(2, np.int64))
    is_native: bool = False
    """They are those of a program's own calls to the driver, and have no Python."""

    @classmethod
    def of(cls, stacks: Sequence[Sequence[Frame]]) -> "Stacks":
        """They get the numbers from 1 on."""
        frames = [frame for stack in stacks for frame in stack]
        texts = dict.fromkeys(text for frame in frames for text in (frame.filename, frame.name))
        numbers = {text: number for number, text in enumerate(texts)}
        rows = new_rows("frame", len(frames))
        rows["filename"] = [numbers[frame.filename] for frame in frames]
        rows["name"] = [numbers[frame.name] for frame in frames]
        rows["line"] = [frame.line for frame in frames]
        strings = [text.encode(errors="replace") for text in texts]
        bounds = np.cumsum([0, 0, *map(len, stacks)])
        return cls(strings, rows, np.arange(len(frames), dtype=np.uint32), bounds)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, stack: int) -> list[Frame]:
        """The frames of a stack, innermost first."""
        members = self.members[self.bounds[stack] : self.bounds[stack + 1]].tolist()
        decoded = self._decoded
        for member in set(members).difference(decoded):
            filename, line, name = self.frames[["filename", "line", "name"]][member].tolist()
            decoded[member] = Frame(self._text(filename), line, self._text(name))
        return [decoded[member] for member in members]

    @cached_property
    def _decoded(self) -> dict[int, Frame]:
        return {}

    def without_plumbing(self, stack: int) -> list[Frame]:
        """The frames worth reading. Of C++, those are the operator and the backward pass's node."""
        kept: list[Frame] = []
        for frame in (frames := self[stack]):
            if frame.is_python:
                is_wrapper = frame.is_library and kept and _WRAPPER.fullmatch(frame.name)
                kept += [] if is_wrapper or _matches(_OWN_FILE, frame.filename) else [frame]
            elif frame.filename in (BACKWARD_FILE, OPERATOR_FILE):
                kept.append(frame)
            elif node := _AUTOGRAD_NODE.match(frame.name):
                kept.append(Frame(BACKWARD_FILE, 0, node[1]))
            elif operator := _OPERATOR.match(frame.name):
                if kept and kept[-1].filename == OPERATOR_FILE:
                    kept.pop()  # Operators call each other, and the program knows the outermost.
                kept.append(Frame(OPERATOR_FILE, 0, f"aten::{operator[1]}"))
        return kept or [frame for frame in frames if not _UNWINDER.search(frame.name)]

    @cached_property
    def shows_flash_attention(self) -> bool:
        return _FLASH.search(b"\n".join(self.strings)) is not None

    @cached_property
    def may_use_attention(self) -> bool:
        """Only stacks with C++ frames can show that the job doesn't."""
        text = b"\n".join(self.strings)
        return b"scaled_dot_product" in text or b"at::" not in text

    def site(self, stack: int, in_libraries: bool = False) -> Frame | None:
        """The call site. With no Python it is the node of the backward pass, or an operator."""
        if line := self.call_site(stack, in_libraries):
            return line
        frames = self.without_plumbing(stack)
        kinds = (BACKWARD_FILE, OPERATOR_FILE)
        return next((f for kind in kinds for f in frames if f.filename == kind), None)

    def call_site(self, stack: int, in_libraries: bool = False) -> Frame | None:
        """The line to blame for a stack: the innermost one of the user's own Python.

        If it has none, a library's line is taken, and one of torch's only as a last resort.
        With ``in_libraries`` a library's line counts as much as the user's.
        """
        if self.is_native:
            own = (each for each in self[stack] if not _matches(TEMPLATE, each.name))
            return next(own, None)
        frames = [f for f in self[stack] if f.is_python and not _matches(_OWN_FILE, f.filename)]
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
