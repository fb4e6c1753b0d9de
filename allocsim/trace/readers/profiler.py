"""The Chrome traces that ``torch.profiler`` exports."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from math import inf
from typing import Any

from allocsim._core import LARGEST_BLOCK
from allocsim._util.sizes import GiB, MiB, round_up
from allocsim.errors import InputError
from allocsim.trace import DeviceTrace, Op, RecordedGpu, Trace
from allocsim.trace.readers import fields
from allocsim.trace.readers.event_log import LogEntry, device_from_log
from allocsim.trace.readers.log_totals import totals_of_cache, with_empty_cache

_MEMORY, _OUT_OF_MEMORY = "[memory]", "[OutOfMemory]"
_CUDA, _ROCM = 1, 6
_LARGEST_FAILED_REQUEST = 1 << 60
# Room for a context and its libraries, beyond which a card can't have been too full to grow.
_MOST_OUTSIDE_THE_ALLOCATOR = 4 * GiB


def is_irrelevant(record: Mapping[str, Any]) -> bool:
    """Nearly all events time operators and kernels, and can be dropped as they are parsed."""
    return "ph" in record and record.get("name") not in (_MEMORY, _OUT_OF_MEMORY)


def read(content: Mapping[str, Any]) -> Trace:
    logs: defaultdict[int, list[tuple[float, LogEntry]]] = defaultdict(list)
    is_rocm = on_cpu = False
    for index, event in enumerate(fields.field(content, "traceEvents", list)):
        if not isinstance(event, dict) or event.get("name") not in (_MEMORY, _OUT_OF_MEMORY):
            continue
        with fields.within(f"traceEvents[{index}]"):
            arguments = fields.field(event, "args", dict)
            kind = fields.amount(arguments, "Device Type")
            on_cpu |= kind not in (_CUDA, _ROCM)
            if kind in (_CUDA, _ROCM):
                is_rocm |= kind == _ROCM
                device = fields.amount(arguments, "Device Id", most=1023)
                logs[device].append((_time(event), _entry(event["name"], arguments)))
    if not logs:
        raise InputError(
            "this profiler trace has memory events, but none on a GPU"
            if on_cpu
            else "this profiler trace has no memory events; record it with profile_memory=True"
        )
    cards = _cards(content)
    parts = (
        _device(device, [entry for _, entry in sorted(log, key=lambda e: e[0])], cards, is_rocm)
        for device, log in sorted(logs.items())
    )
    return Trace(devices=tuple(parts), conf_is_guess=True)


def _time(event: Mapping[str, Any]) -> float:
    time = event.get("ts")
    if not isinstance(time, int | float) or not -inf < time < inf:
        raise InputError("'ts' is not a number")
    return time


def _entry(name: str, arguments: Mapping[str, Any]) -> LogEntry:
    failed = name == _OUT_OF_MEMORY
    least, most = (0, _LARGEST_FAILED_REQUEST) if failed else (-LARGEST_BLOCK, LARGEST_BLOCK)
    size = fields.amount(arguments, "Bytes", least, most)
    return LogEntry(
        op=None if size == 0 else Op.ATTEMPT if failed else Op.ALLOC if size > 0 else Op.FREE,
        address=0 if failed else fields.optional_amount(arguments, "Addr", fields.HIGHEST_ADDRESS),
        size=abs(size),
        allocated=fields.optional_amount(arguments, "Total Allocated"),
        reserved=fields.optional_amount(arguments, "Total Reserved"),
    )


def _cards(content: Mapping[str, Any]) -> dict[int, RecordedGpu]:
    with fields.within("deviceProperties"):
        records = fields.optional(content, "deviceProperties", list) or []
        return {
            fields.amount(card, "id"): RecordedGpu(
                fields.field(card, "name", str), fields.amount(card, "totalGlobalMem", least=1)
            )
            for card in (fields.checked(record, dict, "an entry") for record in records)
        }


def _device(
    device: int, entries: list[LogEntry], cards: dict[int, RecordedGpu], rocm: bool
) -> DeviceTrace:
    card = cards.get(device)
    has_totals = all(None not in entry for entry in entries if entry.op is not None)
    assumptions = ["The profiler's sizes are already rounded, and it names no streams or segments."]
    if rocm:
        assumptions.append("This is an AMD card, and the driver's rules used for it are NVIDIA's.")
    if not has_totals:
        device_trace = device_from_log(
            device, [entry._replace(allocated=None) for entry in entries]
        )
        assumptions.append(
            "This profiler trace has no totals, so memory that was allocated before it began and "
            "outlived it, such as the model's weights, is missing from every figure."
        )
        if any(entry.address is None for entry in entries):
            assumptions.append("It has no addresses, so a free ends the newest block of its size.")
        return replace(
            device_trace,
            card=card,
            is_complete=False,
            assumptions=(*assumptions, *device_trace.assumptions),
        )

    entries = [entry for entry in entries if entry.op is not None]
    if not entries:
        raise InputError(f"this profiler trace allocates nothing on GPU {device}")
    highest = max(entry.reserved or 0 for entry in entries)
    least_capacity = max(highest, card.total - _MOST_OUTSIDE_THE_ALLOCATOR if card else 0)
    # What was reserved before the first event is not given, unless that made the first segment.
    first = entries[0]
    is_very_first = (first.op, first.allocated) == (Op.ALLOC, first.size)
    at_start = first.reserved or 0
    if is_very_first and at_start <= _segment_for(first.size):
        at_start = 0
    entries = list(with_empty_cache(entries, at_start, _segment_for, least_capacity))
    device_trace = device_from_log(device, entries)
    totals = totals_of_cache(device_trace, entries, "torch.profiler's totals", at_start)
    return replace(
        device_trace,
        card=card,
        is_complete=False,
        totals=totals,
        assumptions=(*assumptions, *device_trace.assumptions),
    )


def _segment_for(size: int) -> int:
    return 2 * MiB if size <= MiB else 20 * MiB if size < 10 * MiB else round_up(size, 2 * MiB)
