"""What ``allocsim record`` writes for a CuPy program. docs/formats.md describes it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from allocsim._core import LARGEST_BLOCK
from allocsim.errors import InputError
from allocsim.trace import DeviceTrace, Op, Trace
from allocsim.trace.readers import fields
from allocsim.trace.readers.event_log import LogEntry, device_from_log
from allocsim.trace.readers.log_totals import totals_of_cache
from allocsim.trace.readers.metadata import Notes, read_notes

_OPS = {"alloc": Op.ALLOC, "free": Op.FREE, "oom": Op.ATTEMPT, "empty_cache": Op.EMPTY_CACHE}
_COLUMNS = ("op", "address", "size", "stream", "used_bytes", "total_bytes")


def read(content: Mapping[str, Any]) -> Trace:
    notes = read_notes(content.get("allocsim"))
    streams = {0: 0}
    parts = []
    for device, events in enumerate(fields.field(content, "cupy_events", list)):
        entries = []
        for event in fields.checked(events, list, f"cupy_events[{device}]"):
            try:
                entries.append(_entry(event, streams))
            except InputError as error:
                raise InputError(f"cupy_events[{device}][{len(entries)}]: {error}") from None
        if entries:
            parts.append(_device(device, entries, notes))
    if not parts:
        raise InputError("this recording of CuPy holds no events")
    names = tuple(map(str, streams))
    return Trace(devices=tuple(parts), streams=names, conf=notes.conf, allocator="cupy")


def _entry(event: Any, streams: dict[int, int]) -> LogEntry:
    if not isinstance(event, list) or len(event) != len(_COLUMNS):
        raise InputError(f"an event is a list of {', '.join(_COLUMNS)}")
    word, address, size, stream, used, total = event
    op = _OPS.get(fields.checked(word, str, "its op"))
    if op is None:
        raise InputError(f"its op is none of {', '.join(_OPS)}")
    return LogEntry(
        op,
        fields.bounded(address, "its address", most=fields.HIGHEST_ADDRESS),
        fields.bounded(size, "its size", most=1 << 60 if op is Op.ATTEMPT else LARGEST_BLOCK),
        streams.setdefault(fields.checked(stream, int, "its stream"), len(streams)),
        fields.bounded(used, "its used_bytes"),
        fields.bounded(total, "its total_bytes"),
    )


def _device(device: int, entries: list[LogEntry], notes: Notes) -> DeviceTrace:
    own = notes.of(device)
    device_trace = device_from_log(device, entries)
    totals = totals_of_cache(
        device_trace, entries, "CuPy's pool", own.reserved_at_start, own.free_at_failure
    )
    return replace(device_trace, card=own.card, totals=totals, is_complete=notes.is_complete)
