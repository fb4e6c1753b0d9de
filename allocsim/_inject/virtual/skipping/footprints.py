"""Checks that a batch's shape decides how much its step allocates, as skipping assumes."""

from __future__ import annotations

from collections import deque

from .. import cuda_stubs, usage
from .batches import Sizes

_REMEMBERED, _MOST_FETCHED_AT_ONCE = 64, 1024
_TOLERANCE = 1.02


class Footprints:
    def __init__(self) -> None:
        self.are_unexplained = False
        self._batches: list[Sizes] = []
        self._kernels = cuda_stubs.kernels()
        self._before: tuple[int, ...] | None = None
        self._known: deque[tuple[int, int, int, Sizes, Sizes]] = deque(maxlen=_REMEMBERED)

    def note(self, batch: Sizes) -> None:
        """Call it as each batch is fetched."""
        if self._kernels < (kernels := cuda_stubs.kernels()):
            now = usage.totals(("allocation", "allocated"), ("requested_bytes", "allocated"))
            if self._before:
                least = {key: min(each.get(key, 0) for each in self._batches) for key in batch}
                most = {key: max(each.get(key, 0) for each in self._batches) for key in batch}
                self._compare(now[0] - self._before[0], now[1] - self._before[1], least, most)
            # A loop that fetches ahead has yet to work on the last one.
            self._before, self._kernels, self._batches = now, kernels, self._batches[-1:]
        self._batches = [*self._batches[-_MOST_FETCHED_AT_ONCE:], batch]

    def _compare(self, count: int, size: int, least: Sizes, most: Sizes) -> None:
        live = usage.live_bytes()
        # With another count of allocations a branch was taken, which the source shows.
        for other_count, other_size, other_live, other_least, other_most in self._known:
            # A tensor that is copied as it grows explains as much as it has grown.
            is_growth = abs(size - other_size) <= _TOLERANCE * abs(live - other_live)
            if (
                count == other_count
                and not is_growth
                and (
                    (size > other_size * _TOLERANCE and _is_within(most, other_least))
                    or (other_size > size * _TOLERANCE and _is_within(other_most, least))
                )
            ):
                self.are_unexplained = True
        self._known.append((count, size, live, least, most))


def _is_within(sizes: Sizes, bounds: Sizes) -> bool:
    return all(size <= bounds.get(key, 0) for key, size in sizes.items())
