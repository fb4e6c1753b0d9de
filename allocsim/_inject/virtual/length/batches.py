"""Measures batches, and goes through a loader on the host to find its largest."""

from __future__ import annotations

import copy
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import torch

from ..watcher import show_activity

Sizes = dict[tuple[str, str], int]
"""For each field of a batch: its count of elements, and its longest dimension."""

_DEEPEST = 5
_MOST_KEPT, _MOST_ELEMENTS_KEPT = 8, 1 << 26
_SECONDS, _SECONDS_IF_ALIKE = 30.0, 5.0


def _fields(batch: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The arrays and texts in a batch. The items of a list share a name, those of a pair don't."""
    if isinstance(batch, (str, bytes)) or hasattr(type(batch), "shape"):
        yield path, batch
    elif depth < _DEEPEST:
        inside = batch if isinstance(batch, Mapping) else getattr(batch, "__dict__", None)
        if isinstance(batch, (list, tuple)):
            if batch and isinstance(batch[0], (int, float)):
                yield path, batch
                return
            for index, each in enumerate(batch):
                yield from _fields(each, f"{path}/{index if depth == 0 else ''}", depth + 1)
        elif isinstance(inside, Mapping) and not callable(batch):
            for key, each in inside.items():
                yield from _fields(each, f"{path}/{key}", depth + 1)


def sizes_of(batch: Any) -> Sizes:
    sizes: Sizes = {}
    fields = list(_fields(batch))
    is_list_of_samples = isinstance(batch, (list, tuple)) and len(batch) > _MOST_KEPT
    for path, field in fields:
        if isinstance(field, (str, bytes, list, tuple)):
            count = longest = len(field)
        elif getattr(field, "is_nested", False):
            count = longest = field.numel()
        else:
            count = torch.Size(field.shape).numel()
            longest = max(field.shape[1:], default=count)
        name = path.partition("/")[2].partition("/")[2] if is_list_of_samples else path
        sizes[name, "count"] = sizes.get((name, "count"), 0) + count
        sizes[name, "longest"] = max(sizes.get((name, "longest"), 0), longest)
    sizes["", "total"] = sum(size for (_, kind), size in sizes.items() if kind == "count")
    return sizes


def raise_records(records: Sizes, sizes: Sizes) -> list[tuple[str, str]]:
    """Updates the records, and gives those that the batch broke."""
    broken = [key for key, size in sizes.items() if size > records.get(key, -1)]
    records.update((key, sizes[key]) for key in broken)
    return broken


class DataSet:
    """What is known of a loader's data, over all of its epochs."""

    def __init__(self) -> None:
        self.seen = 0
        self.is_uneven = self.was_scanned = False
        self.names_its_data = False
        """Its batches hold texts or only indices, by which the loop may look up anything."""
        self.is_shortened = self.repeats_a_batch = self.trains = False
        self._first: Sizes | None = None
        self._records: Sizes = {}
        self._largest: dict[tuple[str, str], Any] = {}

    def note(self, batch: Any) -> Sizes:
        sizes = sizes_of(batch)
        if self._first is None:
            fields = [field for _, field in _fields(batch)]
            has_rows = any(len(getattr(field, "shape", ())) > 1 for field in fields)
            has_numbers = any(
                getattr(getattr(f, "dtype", 0), "is_floating_point", 0) for f in fields
            )
            self.names_its_data = any(isinstance(f, str) for f in fields) or not (
                has_rows or has_numbers
            )
            self._first = sizes
        # The last batch of an epoch may have fewer samples, but those are no shorter.
        self.is_uneven |= any(
            size > self._first.get(key, 0) or (key[1] == "longest" and 1 < size < self._first[key])
            for key, size in sizes.items()
            if key[1] == "count" or size != sizes.get((key[0], "count"))
        )
        if broken := raise_records(self._records, sizes):
            self._largest.update(dict.fromkeys(broken, copy_of(batch)))
        return sizes

    def larger_than(self, records: Sizes) -> list[Any]:
        """Batches of earlier epochs that break one of these records."""
        keys = [key for key, size in self._records.items() if size > records.get(key, -1)]
        batches = {id(self._largest[key]): self._largest[key] for key in keys}
        return [copy_of(batch) for batch in batches.values() if batch is not None][:_MOST_KEPT]


def copy_of(batch: Any) -> Any:
    """The script may move a batch to the GPU in place. None if a copy would itself lie there."""
    tensors = {id(field): field for _, field in _fields(batch) if isinstance(field, torch.Tensor)}
    if not any(each.is_cuda for each in tensors.values()):
        with suppress(Exception):
            return copy.deepcopy(batch, tensors)
    return None


class Scan(NamedTuple):
    largest: list[tuple[int, Any]]
    """With their positions: each batch that broke a record, and the one before it. They make the
    cache grow as it would in the whole epoch."""
    last: list[tuple[int, Any]]
    length: int
    has_ended: bool

    def to_run(
        self, others: list[Any], period: int, fewest: int, length: int
    ) -> deque[tuple[int, Any]]:
        """The largest batches and the last. ``period`` is the number of batches in a step."""
        rest: deque[tuple[int, Any]] = deque()
        for position, batch in self.largest:
            # Only the first batch of an accumulated step runs without gradients in memory.
            if position % period and rest and len(rest) % period == 0:
                rest.append((position, self.last[0][1]))
            rest.append((position, batch))
        reached = rest[-1][0] if rest else -1
        rest += ((reached + 1, batch) for batch in others)
        # The epoch ends at the same point of a step as the whole one would.
        count = fewest + (length - len(rest) - fewest) % period
        return rest + deque(each for each in self.last[-count:] if each[0] > reached)


def scan(
    fetch: Callable[[], Any],
    data: DataSet,
    records: Sizes,
    most: int | None,
    fewest: int,
) -> Scan:
    """Fetches batches until the data or its time is used up, but at least ``fewest``.

    It keeps the last records, and the largest batch by each measure.
    """
    kept: list[tuple[set[tuple[str, str]], list[tuple[int, Any]]]] = []
    last: deque[tuple[int, Any]] = deque(maxlen=fewest)
    count, start, has_ended = 0, time.monotonic(), False
    while count < fewest or _has_time(data, time.monotonic() - start, count, most):
        try:
            if has_ended := count == most:
                break
            batch = fetch()
        except StopIteration:
            has_ended = True
            break
        if broken := set(raise_records(records, sizes := data.note(batch))):
            for held, _ in kept:
                held -= broken
            kept.append((broken, [*list(last)[-1:], (count, batch)]))
            room = min(4 * _MOST_KEPT, _MOST_ELEMENTS_KEPT // max(sizes["", "total"], 1))
            if len(kept) > max(room, _MOST_KEPT):
                del kept[next((i for i, (held, _) in enumerate(kept) if not held), 0)]
        last.append((count, batch))
        count += 1
        show_activity(f"looking for the largest batches, {count:,} seen")
    show_activity(None)
    data.was_scanned = True
    largest = dict(chain.from_iterable(pair for _, pair in kept))
    return Scan(list(largest.items()), list(last), count, has_ended or count == most)


def _has_time(data: DataSet, seconds: float, count: int, most: int | None) -> bool:
    will_finish = most is not None and seconds * most < _SECONDS * count
    limit = _SECONDS if data.is_uneven or will_finish else _SECONDS_IF_ALIKE
    return not data.was_scanned and seconds < limit
