"""The CSV that RMM's logging adaptor writes: ``Thread,Time,Action,Pointer,Size,Stream``."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from allocsim._util.notes import assumption, risk
from allocsim._util.text import quote
from allocsim.errors import InputError
from allocsim.trace import Op, Trace
from allocsim.trace.address_log import with_addresses
from allocsim.trace.readers.csv_table import CsvTable
from allocsim.trace.readers.event_log import LogEntry, device_from_log
from allocsim.trace.readers.log_totals import totals_of_pool, totals_without_cache
from allocsim.trace.readers.rmm_resource import could_be_cuda_malloc, likeliest

_ACTIONS = {"allocate": Op.ALLOC, "free": Op.FREE, "allocate failure": Op.ATTEMPT}
_POINTER = re.compile(r"(0x)?0*[0-9a-f]{1,15}")


class RmmLog(CsvTable[Trace]):
    required = ("action", "pointer", "size")
    optional = ("stream", "thread")

    def __init__(self, header: list[str], delimiter: str) -> None:
        super().__init__(header, delimiter)
        self._entries: list[LogEntry] = []
        self._streams = {"0": 0}
        self._allocated_on: dict[int, int] = {}
        self._freed_on: dict[int, int] = {}
        self._cut_line: int | None = None

    def is_data(self, cells: Sequence[str]) -> bool:
        return False

    def add(self, cells: Sequence[str], line: int) -> None:
        action, pointer, size_text, stream, thread = map(str.lower, cells)
        if self._cut_line:
            raise InputError(f"the row before, on line {self._cut_line}, is cut short")
        if not size_text or (not stream and "stream" in self.header):
            self._cut_line = line  # A log that was never flushed stops in mid-row.
            return
        op = _ACTIONS.get(" ".join(action.split()))
        if op is None:
            raise InputError(f"the action {quote(cells[0])} is none of {', '.join(_ACTIONS)}")
        address, size = self._address(pointer), self.size(size_text)
        if op is Op.ALLOC and size:
            self._allocate(address, line)
        elif op is Op.FREE and size:
            self._free(address, line)
        elif not size:
            op = None
        number = self._streams.setdefault(self._stream_name(stream, thread), len(self._streams))
        self._entries.append(LogEntry(op, address, size, number))

    def _allocate(self, address: int, line: int) -> None:
        if address in self._allocated_on:
            since = self._allocated_on[address]
            raise InputError(f"{address:#x} is allocated again, but is in use since line {since}")
        self._allocated_on[address] = line

    def _free(self, address: int, line: int) -> None:
        if address in self._allocated_on:
            del self._allocated_on[address]
        elif address in self._freed_on:
            raise InputError(
                f"double free: {address:#x} was freed on line {self._freed_on[address]}"
            )
        self._freed_on[address] = line

    @staticmethod
    def _address(text: str) -> int:
        if text == "(nil)":
            return 0
        if not _POINTER.fullmatch(text):
            raise InputError(f"the pointer {quote(text)} is not hexadecimal")
        return int(text, 16)

    @staticmethod
    def _stream_name(text: str, thread: str) -> str:
        if text == "0x2":  # cudaStreamPerThread
            return f"thread {thread}"
        # 0x1 is cudaStreamLegacy, another name of the default stream.
        return "0" if text in ("", "(nil)", "0x0", "0x1") else text

    def result(self) -> Trace:
        if not self._entries:
            raise InputError(f"line {self._cut_line}: the only row is cut short")
        device_trace = device_from_log(0, self._entries)
        frees = device_trace.requests["op"] == Op.FREE
        streams = np.array([entry.stream for entry in self._entries])
        device_trace.requests["stream"][frees] = streams[device_trace.requests["event"][frees]]
        cut_off = (risk("reader.cut_off", line=self._cut_line),) if self._cut_line else ()

        addressed = with_addresses(device_trace, [e.address or 0 for e in self._entries], {})
        is_plain = could_be_cuda_malloc(addressed)
        found = None if is_plain or device_trace.start.reserved else likeliest(addressed)
        resource, is_exact = found or (None, False)
        if is_plain:
            totals = totals_without_cache(device_trace, self._entries, "RMM's log")
            device_trace, note = replace(device_trace, totals=totals), risk("reader.rmm_plain")
        elif resource is None:
            note = risk("reader.rmm_unknown")
        else:
            size_note = "reader.rmm_floor" if resource.is_floor else "reader.rmm_sizes"
            note = assumption(size_note) if is_exact else risk("reader.rmm_partly")
            device_trace = addressed
        if len(device_trace.ooms) and not (is_plain or is_exact):  # The model might get past it.
            totals = totals_of_pool(device_trace, len(self._entries), {}, "RMM's log")
            device_trace = replace(device_trace, totals=totals)
        notes = (*device_trace.assumptions, note, *cut_off)
        return Trace(
            devices=(replace(device_trace, assumptions=notes),),
            streams=tuple(self._streams),
            allocator=resource.allocator if resource else "none" if is_plain else "rmm-pool",
            conf=resource.conf if resource else "",
        )
