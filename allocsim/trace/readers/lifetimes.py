"""Tables of buffers that each live from ``lower`` until just before ``upper``."""

import re
from collections.abc import Sequence

import numpy as np

from allocsim._util.text import quote
from allocsim.errors import InputError
from allocsim.trace import DeviceTrace, Op, Trace, new_rows
from allocsim.trace.readers.csv_table import CsvTable

_TIME = re.compile(r"-?[0-9]{1,18}")


class Lifetimes(CsvTable[Trace]):
    required = ("id", "lower", "upper", "size")

    def __init__(self, header: list[str], delimiter: str) -> None:
        super().__init__(header, delimiter)
        self._names: list[str] = []
        self._sums = [0, 0, 0]
        self._buffers: list[tuple[int, int, int]] = []

    def is_data(self, cells: Sequence[str]) -> bool:
        return " " not in cells[0] and all(cell[:1].isdigit() for cell in cells[1:])

    def add(self, cells: Sequence[str], line: int) -> None:
        if self._is_sum(cells):
            return
        for name, cell in zip(self.required[1:], cells[1:], strict=True):
            if not cell:
                raise InputError(f"its '{name}' is blank")
        lower, upper = self._time(cells[1]), self._time(cells[2])
        if upper < lower:
            raise InputError(f"{quote(cells[0])} ends at {upper}, before it begins at {lower}")
        self._names.append(cells[0])
        self._buffers.append((lower, upper, self.size(cells[3])))
        self._sums = [a + b for a, b in zip(self._sums, self._buffers[-1], strict=True)]

    def _is_sum(self, cells: Sequence[str]) -> bool:
        """A spreadsheet's row of totals."""
        if cells[0].lower().rstrip(":") not in ("total", "totals", "sum") or len(self._buffers) < 2:
            return False
        sums = zip(cells[1:], self._sums, strict=True)
        return all(not cell or re.sub(r"\D", "", cell) == str(total) for cell, total in sums)

    def _time(self, text: str) -> int:
        if _TIME.fullmatch(text):
            return int(text)
        try:
            if not text[-1].isalpha():
                return self.signed_size(text)
        except InputError:
            pass
        raise InputError(f"{quote(text)} is not a time: write a whole number, in full")

    def result(self) -> Trace:
        lower, upper, sizes = np.array(self._buffers, np.int64).reshape(-1, 3).T
        count = len(sizes)
        # At one time: what ends is freed, what begins is allocated, and an empty lifetime ends.
        turn = np.concatenate([np.ones(count), np.where(upper == lower, 2, 0)])
        order = np.lexsort((turn, np.concatenate([lower, upper])))
        requests = new_rows("request", 2 * count)
        requests["op"] = np.where(order < count, Op.ALLOC, Op.FREE)
        requests["block"] = order % count
        requests["size"] = sizes[order % count]
        requests["event"] = np.arange(2 * count)
        return Trace(devices=(DeviceTrace(0, requests, block_names=self._names),))
