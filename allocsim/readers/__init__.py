"""From a file to a Trace. Formats are told apart by content, never by name."""

import os

from allocsim.errors import InputError
from allocsim.readers import foreign, plain_csv, snapshot
from allocsim.readers.source import Progress, open_source
from allocsim.trace import Trace

__all__ = ["Progress", "TraceOrPath", "as_trace", "load"]

TraceOrPath = Trace | str | os.PathLike[str]

# Each reader beside its test of a file's first bytes. The first that recognises a file gets it.
_READERS = (
    (foreign.recognises, foreign.refuse),
    (snapshot.is_pickle, snapshot.read_pickle),
    (snapshot.is_json, snapshot.read_json),
    (plain_csv.recognises, plain_csv.read),
)


def load(path: str | os.PathLike[str], progress: Progress | None = None) -> Trace:
    """Read a PyTorch snapshot (pickle or JSON) or a plain CSV trace, gzipped or not.

    ``progress`` is called now and then with the bytes read so far and the file's size.
    Raises InputError, naming the cause and the place, for a file that can't be used.
    """
    try:
        with open_source(path, progress) as source:
            return next(read for knows, read in _READERS if knows(source.head))(source)
    except InputError as error:
        raise InputError(f"{os.fspath(path)}: {error}") from None


def as_trace(trace: TraceOrPath) -> Trace:
    return trace if isinstance(trace, Trace) else load(trace)
