"""From a file to a Trace. Formats are told apart by content, never by name."""

import os
import re
from dataclasses import replace
from pathlib import Path

from allocsim._inject.collector import no_collection
from allocsim._util.encodings import decode
from allocsim.errors import within
from allocsim.trace import Trace
from allocsim.trace.readers import bfc_log, json_file, snapshot, trace_plot, wrong_files, xplane
from allocsim.trace.readers.csv_table import has_header, read_table
from allocsim.trace.readers.lifetimes import Lifetimes
from allocsim.trace.readers.plain_csv import PlainTrace
from allocsim.trace.readers.rmm_log import RmmLog
from allocsim.trace.readers.source import Progress, Source, open_source

__all__ = [
    "Progress",
    "TraceOrPath",
    "as_trace",
    "is_binary",
    "is_trace_text",
    "load",
    "read_trace",
]

TraceOrPath = Trace | str | os.PathLike[str]

# Each reader beside its test of a file's first bytes. The first that recognises a file gets it.
_READERS = (
    (trace_plot.recognises, trace_plot.read),
    (wrong_files.recognises, wrong_files.refuse),
    (snapshot.is_pickle, snapshot.read_pickle),
    (xplane.recognises, xplane.read),
    (json_file.recognises, json_file.read),
)
# Text has no signature, so what is left is told apart by its header.
_TABLES = (PlainTrace, Lifetimes, RmmLog)
_TRACE_KEY = re.compile(
    r'"(segments|device_traces|total_size|traceEvents|cupy_events|driver_calls)" ?:'
)
_LONGEST_PREAMBLE = 100_000


def load(path: str | os.PathLike[str], progress: Progress | None = None) -> Trace:
    """Read a trace in any of the formats of docs/formats.md, gzipped or not.

    ``progress`` is called now and then with the bytes read so far and the file's size.
    Raises InputError, naming the cause and the place, for a file that can't be used.
    """
    with within(os.fspath(path)), open_source(path, progress) as source:
        return read_trace(source, path)


def read_trace(source: Source, path: str | os.PathLike[str] = "") -> Trace:
    read = next((read for recognises, read in _READERS if recognises(source.head)), None)
    with no_collection():
        trace = read(source) if read else _read_text(source)
    return replace(trace, name="" if path == "-" else Path(path).name)


def _read_text(source: Source) -> Trace:
    text = decode(source.read_all(separators=b"\n\r,;"))
    return bfc_log.read(text) if bfc_log.recognises(text) else read_table(text, _TABLES)


def is_binary(head: bytes) -> bool:
    """Whether a file can only be a trace, or else a mistake that has a name."""
    tests = (snapshot.is_pickle, xplane.recognises, trace_plot.recognises, wrong_files.is_binary)
    return any(test(head) for test in tests)


def is_trace_text(text: str) -> bool:
    """Whether text is a trace in JSON or CSV, and not a log that mentions the same words."""
    start = text[:_LONGEST_PREAMBLE]
    if json_file.recognises(start[:100].encode(errors="replace")):
        return _TRACE_KEY.search(text) is not None
    return has_header(start, _TABLES) or bfc_log.recognises(text)


def as_trace(trace: TraceOrPath) -> Trace:
    return trace if isinstance(trace, Trace) else load(trace)
