"""What lay where in reserved memory, at one moment."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from allocsim._core import Use as Use
from allocsim.trace import DeviceTrace, Rows


@dataclass(frozen=True, eq=False)
class Layout:
    blocks: Rows
    """Used and free, by address. The columns are ``address``, ``segment``, ``size``, ``use``,
    ``block``, ``stream``, ``pool``, and ``releasable``: the part that the driver could get."""
    alloc_events: Rows
    """For each block in use, the request that made it."""

    @classmethod
    def of(cls, blocks: Rows, device_trace: DeviceTrace) -> "Layout":
        alloc_events = device_trace.alloc_events[blocks["block"]]
        alloc_events[blocks["use"] == Use.FREE] = 0
        return cls(blocks, alloc_events)

    def __len__(self) -> int:
        return len(self.blocks)

    @property
    def is_free(self) -> NDArray[np.bool_]:
        free: NDArray[np.bool_] = self.blocks["use"] == Use.FREE
        return free

    @property
    def segment_starts(self) -> NDArray[np.intp]:
        """The index of each segment's first block."""
        return np.flatnonzero(self.blocks["address"] == self.blocks["segment"])

    def by_segment(self, amounts: NDArray[np.int64]) -> NDArray[np.int64]:
        """Adds up a figure of each block, for each segment."""
        return np.add.reduceat(amounts, self.segment_starts) if len(self) else amounts
