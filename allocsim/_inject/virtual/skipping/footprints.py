"""Checks that a batch's shape decides how much its step allocates, as skipping assumes."""

from __future__ import annotations

from collections import deque

from .. import usage
from .batches import Sizes

_REMEMBERED = 64
_TOLERANCE = 1.02


class Footprints:
    def __init__(self) -> None:
        self.are_unexplained = False
        self._batches: deque[Sizes] = deque(maxlen=2)
        self._before: tuple[int, int] | None = None
        self._known: deque[tuple[int, int, Sizes, Sizes]] = deque(maxlen=_REMEMBERED)

    def note(self, batch: Sizes) -> None:
        """Call it as each batch is fetched."""
        stats = usage.memory_stats()
        now = stats["allocation"]["all"]["allocated"], stats["requested_bytes"]["all"]["allocated"]
        if self._before and len(self._batches) == 2:
            # A loop that fetches ahead has worked on the older of the two.
            least = {key: min(each.get(key, 0) for each in self._batches) for key in batch}
            most = {key: max(each.get(key, 0) for each in self._batches) for key in batch}
            self._compare(now[0] - self._before[0], now[1] - self._before[1], least, most)
        self._before = now
        self._batches.append(batch)

    def _compare(self, count: int, size: int, least: Sizes, most: Sizes) -> None:
        # With another count of allocations a branch was taken, which the source shows.
        for other_count, other_size, other_least, other_most in self._known:
            if count == other_count and (
                (size > other_size * _TOLERANCE and _is_within(most, other_least))
                or (other_size > size * _TOLERANCE and _is_within(other_most, least))
            ):
                self.are_unexplained = True
        self._known.append((count, size, least, most))


def _is_within(sizes: Sizes, bounds: Sizes) -> bool:
    return all(size <= bounds.get(key, 0) for key, size in sizes.items())
