"""Finishes a snapshot: mends its stacks, and adds how the run went."""

from __future__ import annotations

import itertools
import os
import sys
from dataclasses import asdict
from typing import Any

from ...run_record import HostMemory, Journal
from . import cuda_stubs, parts, variation
from .backward import frames_for, take_label
from .journal import OWN_FILES, note_change, place_of, record, run_config, write_journal
from .length import loaders
from .length.stop_policy import stop_policy
from .ranks import check_own_gpu
from .skipping.skipped_work import skipped_work
from .source import tracer, unreached
from .users_code import is_users
from .values.reads import record_invented_reads, report_mirrored_reads
from .workspaces import record_workspaces


def add_run_info(snapshot: dict[str, Any]) -> None:
    has_failed, config = hasattr(sys, "last_value"), run_config()
    if has_failed:
        write_journal(Journal(failed=[os.getpid()]))
    skipped_work().finish(has_failed)
    mend_stacks(snapshot)
    traces = snapshot["device_traces"]
    check_own_gpu({device for device, trace in enumerate(traces) if _allocates(trace)})
    if config.is_limitless:
        for device in snapshot["allocsim"]["devices"]:
            device.update(total=config.total, room=None)

    _record_coverage(snapshot["allocsim"]["is_complete"])
    record_workspaces(traces)
    if not cuda_stubs.can_unpack_kernels():
        note_change("change.packed_kernels")
    record.overheads, record.ran_out = cuda_stubs.overheads(), cuda_stubs.ran_out()
    record.communicators = record.overheads.pop("communicators")
    record.gpus, record.rank, record.lag = config.gpus, config.rank, config.lag
    record.host = HostMemory(
        cuda_stubs.host_peak(),
        cuda_stubs.pinned(),
        bool(parts.offloading),
        cuda_stubs.managed_peak(),
    )
    _record_variation()
    record.parts = parts.labels()
    snapshot["allocsim"]["played"] = asdict(record)


def _record_coverage(has_ended: bool) -> None:
    decided = record_invented_reads()
    is_whole = has_ended and not (record.is_shortened or record.invented_exits)
    record.not_reached = tuple(unreached.not_reached(not is_whole, decided))
    if record.invented_exits:
        record.planned_steps = stop_policy().most_steps
    if is_whole or (record.planned_steps or 0) < record.steps:
        record.planned_steps = None
    if tracer.is_displaced():
        note_change("change.other_tracer")
    if run_config().ranks > 1:
        write_journal(Journal(lines_run=unreached.as_text(unreached.lines_run())))
        report_mirrored_reads()


def _record_variation() -> None:
    for epoch in loaders.in_use():
        epoch.look_at_undrawn_samples()
    record.variation = variation.margin()
    if lines := variation.with_too_large_a_sample():
        record.other_causes["sampling"] = lines
        record.invented_choices = tuple(dict.fromkeys((*record.invented_choices, *lines)))


def _allocates(events: list[dict[str, Any]]) -> bool:
    return any(event["action"] in ("alloc", "oom") for event in events)


def mend_stacks(snapshot: dict[str, Any]) -> None:
    """Gives equal stacks one list, which keeps the file small, and mends each once."""
    mended: dict[tuple[Any, ...], tuple[Any, list[dict[str, Any]]]] = {}
    allocating: set[tuple[Any, ...]] = set()
    blocks = (segment["blocks"] for segment in snapshot["segments"])
    for holder in itertools.chain(*snapshot["device_traces"], *blocks):
        if "frames" in holder:
            frames, label = holder["frames"], take_label(holder)
            key = (label, *map(id, frames))
            if key not in mended:  # The old list keeps those ids in use.
                others = [f for f in frames if not f["filename"].startswith(OWN_FILES)]
                mended[key] = frames, others + frames_for(label)
            holder["frames"] = mended[key][1]
            if not holder.get("action", "").startswith("free"):  # The collector frees anywhere.
                allocating.add(key)
    places = {(f["filename"], f["line"]) for key in allocating for f in mended[key][0]}
    unreached.allocated_at.update(place for place in places if is_users(place[0]))
    for _, frames in mended.values() if run_config().notebook else ():
        frames[:] = [_in_its_cell(each) for each in frames if each["filename"] != "<string>"]


def _in_its_cell(frame: dict[str, Any]) -> dict[str, Any]:
    file, line = place_of(frame["filename"], frame["line"])
    return frame | {"filename": file, "line": line}
