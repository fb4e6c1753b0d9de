"""A recording of the calls that a process made to the driver.

Under driver_calls, stacks lists each call stack as rows of library, function, source file and line.
calls has rows of kind, GPU, the driver's function, address, size, stream, the process's figure in
nvidia-smi afterwards (or -1), the stack's number, and a text.
- alloc, async_alloc, map, managed, oom: An allocation that is plain, stream-ordered, mapped or
  managed, and one that failed
- free, unmap, sync, trim, threshold: What gives memory back, and the pool's release threshold
- context: Any other call that changed the figure, with a kernel's name as its text. On the virtual
  GPU the address numbers a part of the context, and the size counts it.
- card, whole_card, reading, full: The card's name and size (with the function virtual for the
  virtual GPU), that readings are of the whole card, a reading on its own, and that the log was full
- read, no_room, stopped, problem, private_table: On the virtual GPU: a read of results, a part of
  the context that found no room, the time limit, and two ways to need the real driver
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from allocsim._core import LARGEST_BLOCK
from allocsim._util.notes import Note, assumption, risk
from allocsim.errors import InputError, within
from allocsim.trace import DeviceTrace, Frame, Op, Stacks, Trace, row_dtype
from allocsim.trace.overheads import USUAL, Count
from allocsim.trace.readers.metadata import Metadata, read_metadata
from allocsim.trace.readers.schema import Amount, convert
from allocsim.trace.recorded import Outside, RecordedGpu

_Handle = Annotated[int, msgspec.Meta(ge=0)]
_ALLOCATING, _FREEING = ("alloc", "map", "async_alloc", "managed"), ("free", "unmap")
_OF_THE_POOL = ("sync", "trim")
_NVIDIAS = re.compile(r"lib(cu(blas|dnn|fft|solver|sparse|rand|tensor)|nccl|nv)")
_FRAMEWORKS = {
    "torch": re.compile(r"libc10_cuda"),
    "cupy": re.compile(r"(runtime|memory)\.cpython"),
}


class _Call(NamedTuple):
    kind: str
    device: Amount
    function: str
    address: _Handle
    size: _Handle
    stream: _Handle
    used: Annotated[int, msgspec.Meta(ge=-1, le=LARGEST_BLOCK)]
    stack: Amount
    text: str


class _Frame(NamedTuple):
    library: str
    name: str
    file: str
    line: Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Log(msgspec.Struct):
    calls: list[_Call]
    stacks: list[list[_Frame]]

    @property
    def is_virtual(self) -> bool:
        return any(each.kind == "card" and each.function == "virtual" for each in self.calls)

    def stack_of(self, call: _Call) -> list[_Frame]:
        return self.stacks[call.stack]

    def on(self, device: int) -> list[_Call]:
        return [each for each in self.calls if each.device == device]


IsOwn = Callable[[_Call], bool]
"""Whether an allocation is the trace's own, and not one that lies outside its allocator."""


def _checked(content: Any) -> _Log:
    with within("driver_calls"):
        log = convert(content, _Log)
        if any(each.stack >= len(log.stacks) for each in log.calls):
            raise InputError("a call names a stack that is not there")
        if any(each.size > LARGEST_BLOCK and each.kind in _ALLOCATING for each in log.calls):
            raise InputError("a block's size is absurd")
    return log


def read(content: dict[str, Any]) -> Trace:
    """The trace of a program that has no framework's pool."""
    metadata = read_metadata(content.get("allocsim"))
    log = _checked(metadata.driver_calls)
    is_library = cache(lambda n: bool(log.stacks[n] and _NVIDIAS.match(log.stacks[n][0].library)))
    made = [each for each in log.calls if each.kind in (*_ALLOCATING, "oom")]
    has_own = not all(is_library(each.stack) for each in made)
    sizes = Counter[bool]()
    for call in made:
        if call.kind != "managed" and not (has_own and is_library(call.stack)):
            sizes["Async" in call.function] += call.size
    # A trace has one allocator, so the other kind of allocation lies outside it.
    is_async = sizes[True] > sizes[False]

    def is_own(call: _Call) -> bool:
        is_programs = call.kind != "managed" and not (has_own and is_library(call.stack))
        return is_programs and ("Async" in call.function) == is_async

    streams = {0: 0}
    devices = [
        _device(log, card, is_own, is_async, metadata, streams)
        for card in {each.device: each for each in log.calls if each.kind == "card"}.values()
        if any(each.device == card.device for each in made)
    ]
    if not devices:
        raise InputError("this recording holds no allocation")
    stacks = Stacks.of([[_as_frame(each) for each in stack] for stack in log.stacks[1:]])
    return Trace(
        devices=tuple(devices),
        stacks=replace(stacks, is_native=True),
        streams=tuple(map(hex, streams)),
        allocator="async" if is_async else "none",
    )


def _as_frame(frame: _Frame) -> Frame:
    return Frame(frame.file or frame.library, frame.line, frame.name or frame.library)


def _device(
    log: _Log,
    card: _Call,
    is_own: IsOwn,
    is_async: bool,
    metadata: Metadata,
    streams: dict[int, int],
) -> DeviceTrace:
    calls, run = log.on(card.device), metadata.run
    own = _requests(card.device, calls, is_own, streams, has_pool=is_async)
    recorded = RecordedGpu(
        card.text, max(min(card.size, LARGEST_BLOCK), 1), is_virtual=log.is_virtual
    )
    counts = {name: Count.exactly(n) for name, n in run.overheads.items()} if run else {}
    device_trace = replace(
        own,
        card=recorded,
        virtual_run=run,
        overheads=counts or {"base": USUAL["base"], "stacks": USUAL["stacks"]},
        is_complete=metadata.is_complete and not any(each.kind == "full" for each in log.calls),
        release_threshold=max((each.size for each in calls if each.kind == "threshold"), default=0),
        assumptions=tuple(_about(log.calls, log.is_virtual)),
    )
    return _with_outside(device_trace, log, is_own, is_async)


def with_driver_calls(device_trace: DeviceTrace, metadata: Metadata, framework: str) -> DeviceTrace:
    """A framework's trace, with what the driver's calls show outside its pool."""
    if metadata.driver_calls is None or device_trace.card is None:
        return device_trace
    log, pool = _checked(metadata.driver_calls), _FRAMEWORKS[framework]
    # There is no stack where the recorder was short of time, and then the pool is the likeliest.
    in_pool = cache(
        lambda n: not log.stacks[n] or any(pool.match(f.library) for f in log.stacks[n])
    )
    serves = metadata.run and metadata.run.serving  # vLLM's mapped cache has a line of its own.

    def is_own(call: _Call) -> bool:
        return call.kind != "managed" and (
            in_pool(call.stack) or bool(serves and call.kind == "map")
        )

    has_pool = any(each.kind == "async_alloc" and is_own(each) for each in log.calls)
    return _with_outside(device_trace, log, is_own, has_pool)


def _with_outside(
    device_trace: DeviceTrace, log: _Log, is_own: IsOwn, has_pool: bool
) -> DeviceTrace:
    calls, card, run = log.on(device_trace.device), device_trace.card, device_trace.virtual_run
    assert card is not None
    outside = _outside(log, calls, is_own, has_pool, is_cached=device_trace.recording is not None)
    if log.is_virtual:
        has_failed = any(each.kind == "oom" and not is_own(each) for each in calls)
        run = run and replace(run, ran_out=run.ran_out or ("other" if has_failed else None))
        return replace(device_trace, card=replace(card, outside=outside), virtual_run=run)
    if (peak := max((each.used for each in calls), default=-1)) < 0:
        return device_trace
    card = replace(
        card,
        outside=outside,
        context=max(sum(each.size for each in outside), 0),
        nvidia_smi=max(peak, card.nvidia_smi or 0),
        is_whole_cards_change=any(each.kind == "whole_card" for each in calls),
    )
    plain = _requests(
        device_trace.device, calls, lambda c: c.kind in ("alloc", "map"), {0: 0}, False
    )
    notes = (*device_trace.assumptions, assumption("driver.recorder"))
    return replace(device_trace, card=card, driver_calls=plain, assumptions=notes)


def _changes(calls: Sequence[_Call]) -> Iterator[tuple[_Call, int, bool]]:
    """Each call, how far the readings rose with it, and whether that was its doing alone."""
    used, is_sure = 0, True
    for call in calls:
        if call.used >= 0:
            yield call, call.used - used, is_sure
            used, is_sure = call.used, True
        elif call.kind in (*_ALLOCATING, *_FREEING, *_OF_THE_POOL):
            yield call, 0, False
            is_sure = False


def _requests(
    device: int, calls: Sequence[_Call], is_own: IsOwn, streams: dict[int, int], has_pool: bool
) -> DeviceTrace:
    rows: list[tuple[int, ...]] = []
    live: dict[tuple[bool, int], tuple[int, int]] = {}
    deltas: list[int | None] = []
    blocks = 0
    for call, change, is_sure in _changes(calls):
        key, size = (call.kind in ("map", "unmap"), call.address), min(call.size, LARGEST_BLOCK)
        if call.kind in (*_ALLOCATING, "oom") and is_own(call):
            op, block, blocks = Op.ATTEMPT if call.kind == "oom" else Op.ALLOC, blocks, blocks + 1
            live[key] = block, size
        elif call.kind in _FREEING and call.address and key in live:
            op, (block, size) = Op.FREE, live.pop(key)
        elif call.kind in _OF_THE_POOL and has_pool:
            op, block, size = Op.SYNC if call.kind == "sync" else Op.EMPTY_CACHE, 0, 0
        else:
            continue
        stream = streams.setdefault(call.stream, len(streams))
        rows.append((op.value, block, size, stream, 0, call.stack, len(rows)))
        deltas.append(change if is_sure else None)
    return DeviceTrace(device, np.array(rows, row_dtype("request")), measured_deltas=deltas)


def _outside(
    log: _Log, calls: Sequence[_Call], is_own: IsOwn, has_pool: bool, is_cached: bool
) -> tuple[Outside, ...]:
    """What the other calls held when the process was largest.

    On the virtual GPU the context's own parts are left out, as they are counted by name. Beside a
    cache, whose size there says nothing of another card, it is the most that the others held.
    """
    charges: list[tuple[tuple[str, str], int]] = []
    owners: dict[tuple[bool, int], tuple[str, str] | None] = {}
    pool_owner, is_virtual = None, log.is_virtual
    total = pool = highest = end = pool_then = pool_peak = 0
    for call, change, _ in _changes(calls):
        key, owner = (call.kind in ("map", "unmap"), call.address), None
        if call.kind in _ALLOCATING:
            owner = owners[key] = None if is_own(call) else _owner(log, call)
            pool_owner = owner if call.kind == "async_alloc" else pool_owner
        elif call.kind in _FREEING:
            owner = owners.pop(key, None)
        elif call.kind in _OF_THE_POOL and not has_pool:
            owner = pool_owner
        elif call.kind == "context":
            owner, change = _owner(log, call), 0 if is_virtual else change
        if owner and change:
            charges.append((owner, change))
            total += change
        elif not (is_virtual and is_cached):
            pool += change
        if total + pool > highest:
            highest, end, pool_then = total + pool, len(charges), pool
        pool_peak = max(pool_peak, pool)
    sizes = Counter[tuple[str, str]]()
    for owner, change in charges[:end]:
        sizes[owner] += change
    found = [Outside(*owner, size) for owner, size in sizes.most_common() if size]
    # A ledger is for the allocator's own peak, which may have come at another time.
    return (*found, *[Outside("", "", pool_then - pool_peak)] * (pool_then < pool_peak))


def _owner(log: _Log, call: _Call) -> tuple[str, str]:
    """The library that made the call, and the kernel or the function by which it was entered."""
    stack = log.stack_of(call)
    library = stack[0].library if stack else ""
    inside = [each.name for each in stack if each.library == library and each.name]
    entry = inside[-1:] if _NVIDIAS.match(library) else inside[:1]
    if "Ctx" in call.function and ("Retain" in call.function or "Create" in call.function):
        return "libcuda", call.function
    library = re.sub(r"(\.cpython-.*|\.abi3)?\.so(\.[0-9.]+)?$", "", library) or "unknown"
    return library, f"kernel {call.text}" if call.text else " in ".join([call.function, *entry])


def _about(calls: Sequence[_Call], is_virtual: bool) -> Iterator[Note]:
    if is_virtual:
        yield assumption("driver.no_kernels")
    if managed := sum(each.size for each in calls if each.kind == "managed"):
        yield assumption("driver.managed", size=managed)
    if any(each.kind == "full" for each in calls):
        yield risk("driver.full")
