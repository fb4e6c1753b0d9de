"""What ``allocsim record`` adds to a recording, under the key ``allocsim``."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from allocsim._inject.record import FORMAT
from allocsim.errors import InputError
from allocsim.trace import DeviceTrace, Op, RecordedGpu, VirtualRunInfo, new_rows
from allocsim.trace.readers import fields
from allocsim.trace.readers.virtual_run import assumptions_about, read_virtual_run

_BY_THE_PROGRAM = (Op.ALLOC, Op.ATTEMPT, Op.FREE, Op.FREE_LATER)


@dataclass(frozen=True)
class DeviceNotes:
    card: RecordedGpu | None = None
    empty_cache: tuple[int, ...] = ()
    """For each call, the next of the program's events."""
    reserved_at_start: int = 0
    free_at_failure: int | None = None
    fraction_changed: bool = False
    rejections: int = 0
    step_ends: tuple[int, ...] = ()


@dataclass(frozen=True)
class Notes:
    version: str
    conf: str
    sees_every_empty_cache: bool
    is_complete: bool
    devices: Mapping[int, DeviceNotes]
    virtual_run: VirtualRunInfo | None

    def of(self, device: int) -> DeviceNotes:
        return self.devices.get(device, DeviceNotes())


def read_notes(content: Any) -> Notes:
    record = fields.checked(content, dict, "'allocsim'")
    fields.check_format(record, FORMAT, "this recording")
    with fields.within("allocsim"):
        devices = (
            fields.checked(d, dict, "a device") for d in fields.field(record, "devices", list)
        )
        is_virtual = bool(fields.optional(record, "virtual", bool))
        virtual_run = fields.optional(record, "played", dict)
        return Notes(
            version=fields.field(record, "version", str),
            conf=fields.field(record, "conf", str),
            sees_every_empty_cache=bool(fields.optional(record, "sees_every_empty_cache", bool)),
            is_complete=bool(fields.optional(record, "is_complete", bool)),
            devices={fields.amount(d, "device"): _device(d, is_virtual) for d in devices},
            virtual_run=read_virtual_run(virtual_run) if virtual_run else None,
        )


def _device(record: Mapping[str, Any], is_virtual: bool) -> DeviceNotes:
    fraction = record.get("memory_fraction", 1.0)
    if type(fraction) not in (int, float) or not 0 <= fraction <= 1:
        raise InputError("'memory_fraction' does not lie from 0 to 1")
    card = RecordedGpu(
        name=fields.field(record, "name", str),
        total=fields.amount(record, "total", least=1),
        nvidia_smi=fields.optional_amount(record, "nvidia_smi"),
        is_whole_cards_change=bool(fields.optional(record, "is_whole_cards_change", bool)),
        context=fields.optional_amount(record, "context"),
        capacity=fields.optional_amount(record, "room"),
        memory_fraction=fraction,
        is_virtual=is_virtual,
    )
    return DeviceNotes(
        card,
        _events(record, "empty_cache", "an empty_cache call"),
        fields.optional_amount(record, "reserved_at_start") or 0,
        fields.optional_amount(record, "free_at_failure"),
        bool(fields.optional(record, "memory_fraction_changed", bool)),
        fields.optional_amount(record, "rejections") or 0,
        _events(record, "steps", "a step"),
    )


def _events(record: Mapping[str, Any], key: str, what: str) -> tuple[int, ...]:
    events = fields.optional(record, key, list) or []
    return tuple(fields.bounded(event, what, most=2**32 - 1) for event in events)


def with_notes(device_trace: DeviceTrace, notes: Notes) -> DeviceTrace:
    """Add the card, and the empty_cache() calls that released nothing and so left no event."""
    own, recording, requests = (
        notes.of(device_trace.device),
        device_trace.recording,
        device_trace.requests,
    )
    assert recording is not None
    events = np.unique(np.array(own.empty_cache, np.int64))
    by_program = np.flatnonzero(np.isin(requests["op"], _BY_THE_PROGRAM))
    # Each call lies between two of the program's requests, and may already be known from there.
    gaps = np.searchsorted(requests["event"][by_program], events)
    known = np.searchsorted(by_program, np.flatnonzero(requests["op"] == Op.EMPTY_CACHE))
    events = events[~np.isin(gaps, known)]
    places = np.searchsorted(np.maximum.accumulate(requests["event"]), events)

    added = new_rows("request", len(places))
    added["op"], added["event"] = Op.EMPTY_CACHE, events
    calls, failures = recording.calls.copy(), recording.failures.copy()
    for rows in (calls, failures):
        rows["request"] += np.searchsorted(places, rows["request"], "right").astype(np.uint32)
    card = own.card
    assumptions: tuple[str, ...] = ()
    if card and own.fraction_changed:
        if recording.highest_reserved > card.memory_fraction * card.total:
            card = replace(card, memory_fraction=1.0)
        assumptions = (
            "The program changed its memory fraction in mid-run. A replay has one all through, "
            f"here {card.memory_fraction:g}.",
        )
    addresses = np.insert(recording.addresses, places, 0)
    return replace(
        device_trace,
        requests=np.insert(requests, places, added),
        recording=replace(recording, addresses=addresses, calls=calls, failures=failures),
        card=card,
        virtual_run=notes.virtual_run,
        is_complete=notes.is_complete,
        step_ends=own.step_ends,
        rejections=own.rejections,
        assumptions=(
            *assumptions,
            *(assumptions_about(notes.virtual_run, device_trace) if notes.virtual_run else ()),
        ),
        has_every_empty_cache=notes.sees_every_empty_cache,
    )
