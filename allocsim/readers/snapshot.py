"""PyTorch's memory snapshots. The core does the reading; this dates the file and wraps its rows."""

import io
import json
import pickle
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from allocsim import _core
from allocsim.errors import InputError, PickleNeedsCodeError
from allocsim.readers import foreign
from allocsim.readers.source import Source
from allocsim.trace import DeviceTrace, Recording, Stacks, Start, Trace, layout

# Newest first: a key, and the last release before the next key in this table appeared.
_RELEASE_BY_KEY = (
    (b"host_segments", "2.14"),
    (b"max_round_threshold", "2.13"),
    (b"pool_id", "2.12"),
    (b"user_metadata", "2.11"),
    (b"graph_capture_record_stream_reuse", "2.9"),
    (b"compile_context", "2.8"),
    (b"external_annotations", "2.7"),
    (b"allocator_settings", "2.4"),
    (b"time_us", "2.2"),
    (b"is_expandable", "2.1"),
    (b"device_traces", "2.0"),
)
# Without events, some releases look like an older one.
_RELEASE_WITHOUT_EVENTS = {"2.9": "2.11", "2.7": "2.8", "2.1": "2.2"}
_NEWEST = _RELEASE_BY_KEY[0][1]


def is_pickle(head: bytes) -> bool:
    return head.startswith(b"\x80")


def is_json(head: bytes) -> bool:
    # Nulls and marks are dropped for UTF-16, which PowerShell writes.
    start = head.translate(None, b"\0\xef\xbb\xbf\xfe\xff \t\r\n")
    return re.match(rb'\{["}]|\[[\[\]{"]|[{\[]$', start) is not None


def read_pickle(source: Source) -> Trace:
    return _read(source.read, source)


def read_json(source: Source) -> Trace:
    """Hand the same data to the core as a pickle, so that one reader knows the schema."""
    frames: dict[tuple[object, ...], dict[str, Any]] = {}

    def share_frames(record: dict[str, Any]) -> dict[str, Any]:
        key = (record.get("filename"), record.get("name"), record.get("line"))
        is_frame = len(record) == len(key) and tuple(map(type, key)) == (str, str, int)
        return frames.setdefault(key, record) if is_frame else record

    content = source.read_all(separators=b"[{,")
    try:
        data = pickle.dumps(json.loads(content, object_hook=share_frames))
    except json.JSONDecodeError as error:
        cut = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
        problem = "the file is cut off: its JSON stops short" if cut else f"bad JSON ({error.msg})"
        raise InputError(f"{problem} at line {error.lineno}, column {error.colno}") from None
    except RecursionError:
        raise InputError("its JSON is nested far deeper than a snapshot's") from None
    except ValueError as error:
        raise InputError(f"bad JSON ({error})") from None
    del content
    return _read(io.BytesIO(data).read, source)


def _read(read: Callable[[int], bytes], source: Source) -> Trace:
    try:
        content = _core.read_snapshot(read, source.memory_limit, source.size)
    except PickleNeedsCodeError as error:
        foreign.refuse_code(str(error))
    if "foreign" in content:
        foreign.refuse_data(content["foreign"], content["entries"])

    devices = tuple(_device(number, rows) for number, rows in content["devices"].items())
    stacks, settings = content["stacks"], content["settings"]
    return Trace(
        devices=devices,
        stacks=Stacks(
            strings=stacks["strings"],
            frames=stacks["frames"].view(layout("frame")),
            members=stacks["members"].view(np.uint32),
            bounds=stacks["bounds"].view(np.int64),
        ),
        streams=tuple(map(str, content["streams"])),
        torch=_release(set(content["keys"])),
        conf=_conf(settings or {"expandable_segments": any(map(_expands, devices))}),
        conf_is_guess=not settings,
        events_name_pools=b"pool_id" in content["keys"],
    )


def _device(number: int, rows: Mapping[str, Any]) -> DeviceTrace:
    return DeviceTrace(
        device=number,
        requests=rows["requests"].view(layout("request")),
        pools=rows["pools"].view(layout("pool")),
        start=Start(
            segments=rows["start_segments"].view(layout("segment")),
            blocks=rows["start_blocks"].view(layout("start_block")),
        ),
        recording=Recording(
            addresses=rows["addresses"].view(np.int64),
            calls=rows["calls"].view(layout("call")),
            failures=rows["failures"].view(layout("failure")),
            final_blocks=rows["final_blocks"].view(layout("final_block")),
            highest_reserved=rows["highest_reserved"],
            forced_completions=rows["forced_completions"],
        ),
    )


def _expands(part: DeviceTrace) -> bool:
    maps = part.recording is not None and _core.Action.MAP in part.recording.calls["action"]
    return maps or bool(part.start.segments["expandable"].any())


def _release(keys: set[bytes]) -> str:
    """No snapshot names its release, but most releases added a key."""
    if b"segments" not in keys and b"device_traces" not in keys:
        return _NEWEST if b"is_expandable" in keys else "2.0"  # A bare list of segments.
    release = next((release for key, release in _RELEASE_BY_KEY if key in keys), "1.13")
    return release if b"action" in keys else _RELEASE_WITHOUT_EVENTS.get(release, release)


def _conf(settings: Mapping[str, object]) -> str:
    """The text of the recorded settings, corrected by the values that were in force.

    The text is only the last that PyTorch parsed: expandable segments may have been switched on by
    an earlier one, and on Windows they are off whatever it says.
    """
    text = settings.get("PYTORCH_CUDA_ALLOC_CONF") or ""
    if not isinstance(text, str):
        raise InputError("allocator_settings: 'PYTORCH_CUDA_ALLOC_CONF' is not text")
    parts = [text.strip().removesuffix(",")]
    expandable = settings.get("expandable_segments")
    stated = re.findall(r"expandable_segments:(\w*)", "".join(text.split()))
    if isinstance(expandable, bool) and expandable != (stated[-1:] == ["True"]):
        parts.append(f"expandable_segments:{expandable}")
    limit = settings.get("max_split_size")
    if isinstance(limit, int) and limit > 0 and "max_split_size_mb" not in text:
        parts.append(f"max_split_size_mb:{limit >> 20}")
    return ",".join(filter(None, parts))
