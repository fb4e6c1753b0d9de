"""The ledger: a name for every byte between the live tensors and what the driver committed."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

Amount = TypeVar("Amount", int, NDArray[np.int64])

_PARTS_AND_SUMS = (
    *("requested", "rounding", "allocated"),
    *("awaiting_streams", "stranded", "held_by_pools", "releasable", "unclassified", "reserved"),
    *("driver_granularity", "committed"),
)
_SUMS = ("allocated", "reserved", "committed")


@dataclass(frozen=True)
class LedgerLines(Generic[Amount]):
    """The lines that add up to ``committed``, in bytes."""

    requested: Amount
    """Live tensors, as asked for."""
    rounding: Amount
    """Rounding, and remainders too small to split off."""
    awaiting_streams: Amount
    """Freed, but another stream may still be using it."""
    stranded: Amount
    """Free space in segments that a block in use pins: fragmentation proper."""
    held_by_pools: Amount
    """Unused segments of private pools, kept while their CUDA graphs live."""
    releasable: Amount
    """Cache that ``empty_cache()`` would hand back."""
    unclassified: Amount
    """Idle in segments that a log never saw made. It may be stranded or releasable."""
    driver_granularity: Amount
    """The driver's chunks and pages."""

    @classmethod
    def from_usage(cls, usage: Any, unclassified: Any = 0, **extra: Any) -> Self:
        """Draw the lines from the core's running totals, or from arrays of them."""
        named = usage.allocated + usage.awaiting_streams + usage.held_by_pools + usage.releasable
        return cls(
            requested=usage.requested,
            rounding=usage.allocated - usage.requested,
            awaiting_streams=usage.awaiting_streams,
            stranded=usage.reserved - named - unclassified,
            held_by_pools=usage.held_by_pools,
            releasable=usage.releasable,
            unclassified=usage.reserved * 0 + unclassified,
            driver_granularity=usage.committed - usage.reserved,
            **extra,
        )

    @property
    def allocated(self) -> Amount:
        """``torch.cuda.memory_allocated()``."""
        return self.requested + self.rounding

    @property
    def reserved(self) -> Amount:
        """``torch.cuda.memory_reserved()``."""
        in_use: Amount = self.allocated + self.awaiting_streams
        free: Amount = self.stranded + self.held_by_pools + self.releasable + self.unclassified
        return in_use + free

    @property
    def committed(self) -> Amount:
        """What ``cudaMemGetInfo`` loses."""
        return self.reserved + self.driver_granularity

    @property
    def idle(self) -> Amount:
        """Reserved, but not allocated."""
        return self.reserved - self.allocated


class Ledger(LedgerLines[int]):
    """The ledger at one moment."""

    def to_dict(self) -> dict[str, int]:
        return {name: getattr(self, name) for sign, name in rows_of(self) if sign == "+"}


def rows_of(*ledgers: Ledger) -> list[tuple[str, str]]:
    """The lines to show, in order: ``+`` and a part's name, or ``=`` and a sum's.

    Few traces have anything unclassified, so that line is left out where it is 0.
    """
    is_needed = any(ledger.unclassified for ledger in ledgers)
    names = (name for name in _PARTS_AND_SUMS if is_needed or name != "unclassified")
    return [("=" if name in _SUMS else "+", name) for name in names]


@dataclass(frozen=True, eq=False)
class Timeline(LedgerLines[NDArray[np.int64]]):
    """The ledger after each request, as arrays.

    Where the trace began with memory in use, a first entry holds that state, with ``event`` -1.
    """

    event: NDArray[np.int64]
    """Each entry's position among the file's events."""
    address: NDArray[np.int64]
    """Where an allocation landed; 0 for other requests."""
    requests: NDArray[np.void]
    """The request behind each entry, with the columns of ``DeviceTrace.requests``."""

    def __len__(self) -> int:
        return len(self.event)

    def ledger_at(self, index: int) -> Ledger:
        return Ledger(*(int(getattr(self, line.name)[index]) for line in fields(Ledger)))


@dataclass(frozen=True)
class Peak:
    """Each figure's own maximum, in bytes."""

    allocated: int
    reserved: int
    committed: int

    @classmethod
    def from_peaks(cls, peaks: Any) -> Self:
        """Take the figures from the core's record of them."""
        return cls(peaks.at_allocated.allocated, peaks.at_reserved.reserved, peaks.committed)


@dataclass(frozen=True)
class Range:
    """An estimate in bytes, with its bounds."""

    low: int
    expected: int
    high: int

    @classmethod
    def sum(cls, ranges: Iterable["Range"]) -> "Range":
        low = expected = high = 0
        for each in ranges:
            low, expected, high = low + each.low, expected + each.expected, high + each.high
        return cls(low, expected, high)

    def plus(self, exact: int) -> "Range":
        return Range(self.low + exact, self.expected + exact, self.high + exact)
