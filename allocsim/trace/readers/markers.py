"""Adds requests for what the program did that left no event of its own in a snapshot."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from allocsim._util.sizes import round_up
from allocsim.trace import DeviceTrace, Op, Rows, Stacks, new_rows

_RESTORING = "apply_checkpoint_execution_state_in_allocator"
_NO_BLOCK = 2**32 - 1


def with_markers(device_trace: DeviceTrace, op: Op, next_events: NDArray[np.int64]) -> DeviceTrace:
    """Puts one such request before each of these events, which are in rising order."""
    places = np.searchsorted(np.maximum.accumulate(device_trace.requests["event"]), next_events)
    added = new_rows("request", len(places))
    added["op"], added["event"] = op, next_events
    return _inserted(device_trace, places, added)


def _inserted(device_trace: DeviceTrace, places: NDArray[np.intp], added: Rows) -> DeviceTrace:
    recording, requests = device_trace.recording, device_trace.requests
    assert recording is not None
    calls, failures = recording.calls.copy(), recording.failures.copy()
    for rows in (calls, failures):
        rows["request"] += np.searchsorted(places, rows["request"], "right").astype(np.uint32)
    addresses = np.insert(recording.addresses, places, 0)
    recording = replace(recording, addresses=addresses, calls=calls, failures=failures)
    return replace(device_trace, requests=np.insert(requests, places, added), recording=recording)


def with_restored_checkpoints(device_trace: DeviceTrace, stacks: Stacks) -> DeviceTrace:
    """Marks the allocations by which ``reduce-overhead`` puts a graph's pool back as it once was.

    PyTorch allocates every block of the checkpoint in turn, and then frees those that were free.
    """
    if _RESTORING.encode() not in stacks.strings or device_trace.recording is None:
        return device_trace
    requests = device_trace.requests
    is_private = (requests["pool"] != 0) & np.isin(requests["op"], (Op.ALLOC, Op.FREE))
    rows = requests[is_private][["op", "block", "size", "stack"]].tolist()
    positions = np.flatnonzero(is_private).tolist()
    restoring = {
        stack
        for stack in {row[3] for row in rows}
        if any(frame.name == _RESTORING for frame in stacks[stack])
    }
    by_address: dict[int, int] = {}
    by_address_and_size: dict[tuple[int, int], int] = {}
    originals: dict[int, int] = {}  # By the request's position.
    just_restored: dict[int, int] = {}  # Each block's position.
    addresses = device_trace.recording.addresses[is_private].tolist()
    for (op, block, size, stack), address, position in zip(rows, addresses, positions, strict=True):
        place = address, round_up(size, 512)
        if stack not in restoring:
            just_restored.clear()
            if op == Op.ALLOC:
                by_address[address] = by_address_and_size[place] = block
        elif op == Op.ALLOC:
            just_restored[block] = position
            originals[position] = by_address_and_size.get(place, by_address.get(address, block))
        elif block in just_restored:
            originals[just_restored[block]] = _NO_BLOCK
    places, added = np.array(list(originals), np.intp), new_rows("request", len(originals))
    added["op"], added["event"] = Op.RESTORE, requests["event"][places]
    added["block"] = list(originals.values())
    return _inserted(device_trace, places, added)
