"""CSV files as people save them: any separator or letter case, a title above, rows left empty."""

import csv
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any, ClassVar, Generic, TypeVar

from allocsim._util.sizes import parse_size
from allocsim._util.text import quote
from allocsim.errors import InputError

T = TypeVar("T")

_DELIMITERS = ",;\t| "
_LINES_ABOVE_HEADER = 100
_LONGEST_HEADER = 4096
_COMMENT = re.compile(r"```|#(?!N/A$|[A-Z/0]+[!?]$)")  # A spreadsheet's #DIV/0! is none.


class CsvTable(ABC, Generic[T]):
    """One kind of table, which takes its rows one at a time."""

    required: ClassVar[tuple[str, ...]]
    optional: ClassVar[tuple[str, ...]] = ()
    is_not: ClassVar[str] = "this is neither a PyTorch memory snapshot nor"
    hint: ClassVar[str] = "; 'allocsim explain' reads logs and error messages"
    """How the message for another kind of file begins and ends."""

    def __init__(self, header: list[str], delimiter: str) -> None:
        self.header = header
        self.delimiter = delimiter
        # A column that the file lacks reads from a blank cell past the end.
        self._blanks, names = [""] * (len(header) + 1), (*self.required, *self.optional)
        self._cells_of = itemgetter(*(header.index(n) if n in header else -1 for n in names))

    @abstractmethod
    def add(self, cells: Sequence[str], line: int) -> None:
        """Take the cells of the required columns, and then of the optional ones."""

    @abstractmethod
    def is_data(self, cells: Sequence[str]) -> bool:
        """Whether a row that begins with ``#`` is data all the same, as with an id of ``#1``."""

    @abstractmethod
    def result(self) -> T: ...

    def take(self, row: list[str], line: int) -> bool:
        """Returns False for a row that holds no data."""
        width = len(self.header)
        cells = self._cells_of(row[:width] + self._blanks)
        if not any(row) or (_COMMENT.match(row[0]) and not self.is_data(cells)):
            return False
        if (
            cells[0].lower() == self.required[0]
            and list(map(str.lower, row[:width])) == self.header
        ):
            return False  # Two logs were joined.
        if any(row[width:]):
            raise InputError(
                f"it has more cells than the header's {width}; "
                f"a size with a {quote(self.delimiter)} in it needs quotes"
            )
        self.add(cells, line)
        return True

    def size(self, text: str) -> int:
        return parse_size(text, marks_uncertain=self.delimiter == ";")

    def signed_size(self, text: str) -> int:
        magnitude = text.lstrip("-\u2212")
        return self.size(magnitude) * (1 if magnitude == text else -1)


def read_table(text: str, kinds: Sequence[type[CsvTable[T]]]) -> T:
    lines = io.StringIO(text, newline=None)
    header_line, table = _find_header(lines, kinds)
    source_lines = (line.strip() + "\n" for line in lines) if table.delimiter == " " else lines
    rows = csv.reader(source_lines, delimiter=table.delimiter, skipinitialspace=True, strict=True)
    has_data = False
    try:
        for row in rows:
            has_data |= table.take([*map(str.strip, row)], header_line + rows.line_num)
    except (InputError, csv.Error) as error:
        raise InputError(f"line {header_line + rows.line_num}: {error}") from None
    if not has_data:
        raise InputError("the CSV has a header and no rows")
    return table.result()


def has_header(text: str, kinds: Sequence[type[CsvTable[T]]]) -> bool:
    try:
        return bool(_find_header(io.StringIO(text, newline=None), kinds))
    except InputError:
        return False


def _find_header(
    lines: Iterator[str], kinds: Sequence[type[CsvTable[T]]]
) -> tuple[int, CsvTable[T]]:
    headers = " or ".join(",".join(kind.required) for kind in kinds)
    problem = f"{kinds[0].is_not} a CSV with the header {headers}"
    problem += kinds[0].hint
    for number, line in enumerate(islice(lines, _LINES_ABOVE_HEADER), start=1):
        text = line[:_LONGEST_HEADER].strip("\ufeff \n").lower()
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            kind = max(kinds, key=lambda kind: _resemblance(kind, names))
            missing = [name for name in kind.required if name not in names]
            if len(missing) == 1 and delimiter != " ":
                problem = f"line {number}: the header has no column named '{missing[0]}'"
            if missing:
                continue
            for name in (*kind.required, *kind.optional):
                if names.count(name) > 1:
                    raise InputError(f"line {number}: the header has two columns named '{name}'")
            return number, kind(names, delimiter)
    raise InputError(problem)


def _resemblance(kind: type[CsvTable[Any]], names: list[str]) -> float:
    return sum(name in names for name in kind.required) / len(kind.required)
