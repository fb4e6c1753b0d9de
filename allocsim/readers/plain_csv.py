"""The plain trace: a CSV with the header ``op,id,size,stream``, and perhaps ``delta``."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from allocsim.errors import InputError
from allocsim.readers.source import Source
from allocsim.sizes import parse_size
from allocsim.text import decode, quote
from allocsim.trace import DeviceTrace, Op, Trace, layout

_REQUIRED = ("op", "id", "size")
_COLUMNS = (*_REQUIRED, "stream", "delta")
_OPS = {"alloc": Op.ALLOC, "free": Op.FREE, "empty_cache": Op.EMPTY_CACHE, "sync": Op.SYNC}
_DELIMITERS = ",;\t| "
_LINES_ABOVE_HEADER = 100
_LONGEST_HEADER = 4096
_THREE_DIGITS = re.compile(r"[0-9]{3}")
_REST_OF_A_SIZE = re.compile(r"[0-9]* ?([kmgt]i?b|bytes)|[0-9]+ ?[kmgt]", re.IGNORECASE)


def recognises(head: bytes) -> bool:
    """Text has no signature, so this reader takes whatever is left."""
    return True


def read(source: Source) -> Trace:
    lines = io.StringIO(decode(source.read_all(separators=b"\n\r,;")), newline=None)
    header_line, delimiter, header = _find_header(lines)
    builder = _Builder(header, delimiter)
    source_lines = (line.strip() + "\n" for line in lines) if delimiter == " " else lines
    rows = csv.reader(source_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in rows:
            builder.add([cell.strip() for cell in row], header_line + rows.line_num)
    except (InputError, csv.Error) as error:
        raise InputError(f"line {header_line + rows.line_num}: {error}") from None
    return builder.trace()


def _find_header(lines: Iterator[str]) -> tuple[int, str, list[str]]:
    problem = "this is neither a PyTorch memory snapshot nor a CSV with the header op,id,size"
    for number, line in enumerate(islice(lines, _LINES_ABOVE_HEADER), start=1):
        text = line[:_LONGEST_HEADER].strip("\ufeff \n").lower()
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            missing = [name for name in _REQUIRED if name not in names]
            if len(missing) == 1 and delimiter != " ":
                problem = f"line {number}: the header has no column named '{missing[0]}'"
            if missing:
                continue
            if twice := [name for name in _COLUMNS if names.count(name) > 1]:
                raise InputError(f"line {number}: the header has two columns named '{twice[0]}'")
            return number, delimiter, names
    raise InputError(problem)


class _Builder:
    """Checks each row against those before it."""

    def __init__(self, header: list[str], delimiter: str) -> None:
        self._header = header
        self._delimiter = delimiter
        # A column that the file lacks reads from a blank cell past the end.
        self._positions = [header.index(n) if n in header else len(header) for n in _COLUMNS]
        self._requests: list[tuple[int, int, int, int, int, int, int]] = []
        self._deltas: list[int | None] = []
        self._names: list[str] = []
        self._streams = {"0": 0}
        self._live: dict[str, tuple[int, int, int, int]] = {}  # block, size, stream, line
        self._freed_on: dict[str, int] = {}
        self._omits_streams = False
        self._split_size: tuple[int, str] | None = None

    def add(self, row: list[str], line: int) -> None:
        if not any(row) or self._is_comment(row):
            return
        if any(row[len(self._header) :]):
            raise InputError(
                f"it has more cells than the header's {len(self._header)}; "
                f"a size with a {quote(self._delimiter)} in it needs quotes"
            )
        row = row[: len(self._header)]
        row += [""] * (len(self._header) + 1 - len(row))
        word, name, size_text, stream_name, delta = (row[i] for i in self._positions)
        op = _OPS.get(word.lower())
        if op is None:
            if [cell.lower() for cell in row[:-1]] == self._header:
                return  # Two logs were joined.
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
        self._deltas.append(self._signed_size(delta) if delta else None)

    def _is_comment(self, row: list[str]) -> bool:
        """A row that begins with an id such as ``#1`` is none."""
        position = self._positions[0]
        return row[0].startswith("#") and "".join(row[position : position + 1]).lower() not in _OPS

    def _allocate(self, name: str, size_text: str, stream: int, line: int) -> tuple[int, int]:
        if not name or not size_text:
            raise InputError(f"an alloc needs {'a size' if name else 'an id'}")
        if name in self._live:
            since = self._live[name][3]
            raise InputError(f"{quote(name)} is allocated again, but is in use since line {since}")
        block, size = len(self._names), self._size(size_text)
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
        # A spreadsheet or a data frame may have turned stream 7 into 7.0.
        name = re.sub(r"^([0-9]+)[.,]0+$", r"\1", name.lower()) if name else "0"
        if name in ("0x0", "(nil)", "default"):
            return 0
        return self._streams.setdefault(name, len(self._streams))

    def _size(self, text: str) -> int:
        return parse_size(text, marks_uncertain=self._delimiter == ";")

    def _signed_size(self, text: str) -> int:
        magnitude = text.lstrip("-\u2212")
        return self._size(magnitude) * (1 if magnitude == text else -1)

    def _watch_for_split_size(self, size: str, stream: str, line: int) -> None:
        """Unquoted, ``1,024`` would read as one byte on stream 024."""
        if _REST_OF_A_SIZE.fullmatch(stream):
            whole = size + self._delimiter + stream
            raise InputError(f"{quote(whole)} looks like one size in two cells; put it in quotes")
        self._omits_streams |= not stream
        if self._delimiter == "," and len(size) <= 3 and _THREE_DIGITS.fullmatch(stream):
            self._omits_streams |= stream.startswith("0")
            self._split_size = self._split_size or (line, f"{size},{stream}")

    def trace(self) -> Trace:
        if self._split_size and self._omits_streams:
            line, text = self._split_size
            raise InputError(
                f"line {line}: {quote(text)} is ambiguous: one size, or a size and a stream? "
                "Write the size without its comma, or give every alloc a stream"
            )
        if not self._requests:
            raise InputError("the CSV has a header and no rows")
        part = DeviceTrace(
            device=0,
            requests=np.array(self._requests, layout("request")),
            block_names=self._names,
            measured_deltas=self._deltas if "delta" in self._header else (),
        )
        return Trace(devices=(part,), streams=tuple(self._streams))
