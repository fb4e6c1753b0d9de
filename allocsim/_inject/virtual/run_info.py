"""Finishes a snapshot: mends its stacks, and adds how the run went."""

from __future__ import annotations

import itertools
import sys
from typing import Any

from . import SKIPPED_FILE, cuda_stubs, parts
from .backward import frames_for, take_label
from .journal import OWN_FILES, changes, run_config, serving, write_journal
from .ranks import along_meshes, check_own_gpu
from .skipping import ballast, loaders
from .skipping.pace import pace
from .source import dependence, tracer, unreached
from .stopping import stop_reasons
from .users_code import is_users
from .values.reads import invented_reads
from .workspaces import describe_workspaces


def add_run_info(snapshot: dict[str, Any]) -> None:
    if hasattr(sys, "last_value"):  # An exception is ending the program.
        write_journal("failed", True)
    mend_stacks(snapshot)
    config = run_config()
    check_own_gpu(
        {device for device, trace in enumerate(snapshot["device_traces"]) if _allocates(trace)}
    )
    if config.is_limitless:
        for device in snapshot["allocsim"]["devices"]:
            device.update(total=config.total, room=None)

    invented, branches, exits = invented_reads()
    has_skipped = bool(loaders.shortened or pace().has_left_loop or exits)
    is_partial = has_skipped or bool(stop_reasons) or not snapshot["allocsim"]["is_complete"]
    if config.ranks > 1:
        write_journal("ranks", sorted(dependence.ranks_that_may_differ(config.ranks, along_meshes)))
        ran = ((file, line) for file, lines in list(tracer.hits.items()) for line in list(lines))
        write_journal("ran", unreached.as_text(filter(unreached.has_run, ran)))
    overheads = cuda_stubs.overheads()
    snapshot["allocsim"]["played"] = {
        "steps": pace().steps.taken,
        "was_stopped": bool(stop_reasons),
        "stop_reason": next(iter(stop_reasons), None),
        "planned_steps": pace().planned_steps,
        "skipped_steps": pace().skipped_steps,
        "left_loop": pace().has_left_loop,
        "shortened": list(loaders.shortened.values()),
        "not_reached": unreached.unreached(is_partial, branches),
        "invented_exits": unreached.as_text(exits),
        "unseen_shards": loaders.unseen_shards(),
        "changes": changes,
        "parts": parts.labels(),
        "gpus": config.gpus,
        "rank": config.rank,
        "lag": config.lag,
        "communicators": overheads.pop("communicators"),
        "overheads": overheads,
        "ran_out": cuda_stubs.ran_out(),
        **describe_workspaces(snapshot["device_traces"]),
        "invented": invented,
        "host": {
            "peak": cuda_stubs.host_peak(),
            "pinned": cuda_stubs.pinned(),
            "offloads": bool(parts.offloading),
        },
        "serving": serving or None,
    }


def _allocates(events: list[dict[str, Any]]) -> bool:
    return any(event["action"] in ("alloc", "oom") for event in events)


def mend_stacks(snapshot: dict[str, Any]) -> None:
    """Gives equal stacks one list, which keeps the file small, and mends each once."""
    mended: dict[tuple[Any, ...], tuple[Any, list[dict[str, Any]]]] = {}
    blocks = (segment["blocks"] for segment in snapshot["segments"])
    for holder in itertools.chain(*snapshot["device_traces"], *blocks):
        if "frames" in holder:
            frames, label = holder["frames"], take_label(holder)
            key = (label, *map(id, frames))
            if key not in mended:  # The old list keeps those ids in use.
                mended[key] = frames, _without_own(frames) + frames_for(label)
            holder["frames"] = mended[key][1]
    places = {(f["filename"], f["line"]) for frames, _ in mended.values() for f in frames}
    unreached.allocated_at.update(place for place in places if is_users(place[0]))


def _without_own(frames: list[dict[str, Any]]) -> list[dict[str, Any]]:
    is_ballast = bool(frames) and frames[0]["filename"] == ballast.__file__
    marker = {"filename": SKIPPED_FILE, "line": 0, "name": "skipped batches"}
    return [marker] * is_ballast + [f for f in frames if not f["filename"].startswith(OWN_FILES)]
