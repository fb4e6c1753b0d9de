"""Adds requests for what the program did that left no event of its own in a snapshot."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from allocsim._util.sizes import round_up
from allocsim.trace import DeviceTrace, Op, Stacks, new_rows

_RESTORING = "apply_checkpoint_execution_state_in_allocator"
_NO_BLOCK = 2**32 - 1


def with_markers(
    device_trace: DeviceTrace, op: Op, next_events: NDArray[np.int64], blocks: ArrayLike = 0
) -> DeviceTrace:
    """Puts one such request before each of these events, which are in rising order."""
    recording, requests = device_trace.recording, device_trace.requests
    assert recording is not None
    places = np.searchsorted(np.maximum.accumulate(requests["event"]), next_events, "left")
    if op == Op.RESTORE:  # It goes straight before its allocation, which ends its event.
        places = np.searchsorted(np.maximum.accumulate(requests["event"]), next_events, "right") - 1
    added = new_rows("request", len(places))
    added["op"], added["event"], added["block"] = op, next_events, blocks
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
    rows = requests[is_private][["op", "block", "size", "stack", "event"]].tolist()
    restoring = {
        stack
        for stack in {row[3] for row in rows}
        if any(frame.name == _RESTORING for frame in stacks[stack])
    }
    by_address: dict[int, int] = {}
    by_address_and_size: dict[tuple[int, int], int] = {}
    originals: dict[int, int] = {}  # By event.
    just_restored: dict[int, int] = {}  # Each block's event.
    addresses = device_trace.recording.addresses[is_private].tolist()
    for (op, block, size, stack, event), address in zip(rows, addresses, strict=True):
        place = address, round_up(size, 512)
        if stack not in restoring:
            just_restored.clear()
            if op == Op.ALLOC:
                by_address[address] = by_address_and_size[place] = block
        elif op == Op.ALLOC:
            just_restored[block] = event
            originals[event] = by_address_and_size.get(place, by_address.get(address, block))
        elif block in just_restored:
            originals[just_restored[block]] = _NO_BLOCK
    events = np.array(list(originals), np.int64)
    return with_markers(device_trace, Op.RESTORE, events, list(originals.values()))
