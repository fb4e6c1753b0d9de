"""The plain trace: a CSV with the header ``op,id,size,stream``, and perhaps ``delta``."""

import re
from collections.abc import Sequence

import numpy as np

from allocsim._util.text import quote
from allocsim.errors import InputError
from allocsim.trace import DeviceTrace, Op, Trace, row_dtype
from allocsim.trace.readers.csv_table import CsvTable

_OPS = {"alloc": Op.ALLOC, "free": Op.FREE, "empty_cache": Op.EMPTY_CACHE, "sync": Op.SYNC}
_THREE_DIGITS = re.compile(r"[0-9]{3}")
_REST_OF_A_SIZE = re.compile(r"[0-9]* ?([kmgt]i?b|bytes)|[0-9]+ ?[kmgt]", re.IGNORECASE)


class PlainTrace(CsvTable[Trace]):
    """Checks each row against those before it."""

    required = ("op", "id", "size")
    optional = ("stream", "delta")

    def __init__(self, header: list[str], delimiter: str) -> None:
        super().__init__(header, delimiter)
        self._requests: list[tuple[int, int, int, int, int, int, int]] = []
        self._deltas: list[int | None] = []
        self._names: list[str] = []
        self._streams = {"0": 0}
        self._live: dict[str, tuple[int, int, int, int]] = {}  # block, size, stream, line
        self._freed_on: dict[str, int] = {}
        self._omits_streams = False
        self._split_size: tuple[int, str] | None = None

    def is_data(self, cells: Sequence[str]) -> bool:
        return cells[0].lower() in _OPS

    def add(self, cells: Sequence[str], line: int) -> None:
        word, name, size_text, stream_name, delta = cells
        op = _OPS.get(word.lower())
        if op is None:
            raise InputError(f"the op {quote(word)} is none of {', '.join(_OPS)}")

        block = size = 0
        stream = self._stream(stream_name)
        if op is Op.ALLOC:
            block, size = self._allocate(name, size_text, stream, line)
            self._watch_for_split_size(size_text, stream_name, line)
        elif op is Op.FREE:
            block, size, own_stream = self._free(name, line)
            stream = stream if stream_name else own_stream
        self._requests.append((op.value, block, size, stream, 0, 0, len(self._requests)))
        self._deltas.append(self.signed_size(delta) if delta else None)

    def _allocate(self, name: str, size_text: str, stream: int, line: int) -> tuple[int, int]:
        if not name or not size_text:
            raise InputError(f"an alloc needs {'a size' if name else 'an id'}")
        if name in self._live:
            since = self._live[name][3]
            raise InputError(f"{quote(name)} is allocated again, but is in use since line {since}")
        block, size = len(self._names), self.size(size_text)
        self._names.append(name)
        self._live[name] = (block, size, stream, line)
        return block, size

    def _free(self, name: str, line: int) -> tuple[int, int, int]:
        if name in self._live:
            self._freed_on[name] = line
            return self._live.pop(name)[:3]
        if name in self._freed_on:
            raise InputError(f"double free: {quote(name)} was freed on line {self._freed_on[name]}")
        raise InputError(f"{quote(name)} is freed, but was never allocated")

    def _stream(self, name: str) -> int:
        if name in self._streams:
            return self._streams[name]
        # A spreadsheet or a data frame may have turned stream 7 into 7.0.
        name = re.sub(r"^([0-9]+)[.,]0+$", r"\1", name.lower()) if name else "0"
        if name in ("0x0", "(nil)", "default"):
            return 0
        return self._streams.setdefault(name, len(self._streams))

    def _watch_for_split_size(self, size: str, stream: str, line: int) -> None:
        """Refuses an unquoted ``1,024``, which would read as one byte on stream 024."""
        if _REST_OF_A_SIZE.fullmatch(stream):
            whole = size + self.delimiter + stream
            raise InputError(f"{quote(whole)} looks like one size in two cells; put it in quotes")
        self._omits_streams |= not stream
        if self.delimiter == "," and len(size) <= 3 and _THREE_DIGITS.fullmatch(stream):
            self._omits_streams |= stream.startswith("0")
            self._split_size = self._split_size or (line, f"{size},{stream}")

    def result(self) -> Trace:
        if self._split_size and self._omits_streams:
            line, text = self._split_size
            raise InputError(
                f"line {line}: {quote(text)} is ambiguous: one size, or a size and a stream? "
                "Write the size without its comma, or give every alloc a stream"
            )
        device_trace = DeviceTrace(
            device=0,
            requests=np.array(self._requests, row_dtype("request")),
            block_names=self._names,
            measured_deltas=self._deltas if "delta" in self.header else (),
        )
        return Trace(devices=(device_trace,), streams=tuple(self._streams))
