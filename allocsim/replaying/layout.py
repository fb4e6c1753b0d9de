"""What lay where in reserved memory, at one moment."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from allocsim._core import Use as Use
from allocsim.trace import DeviceTrace, Rows


@dataclass(frozen=True, eq=False)
class Layout:
    pieces: Rows
    """By address: ``address``, ``segment``, ``size``, ``use``, ``block``, ``stream``, ``pool``,
    and ``idle``, the part of a free piece that could go back to the driver."""
    births: Rows
    """For each piece in use, the request that made it."""

    @classmethod
    def of(cls, pieces: Rows, part: DeviceTrace) -> "Layout":
        births = part.births[pieces["block"]]
        births[pieces["use"] == Use.FREE] = 0
        return cls(pieces, births)

    def __len__(self) -> int:
        return len(self.pieces)

    @property
    def is_free(self) -> NDArray[np.bool_]:
        free: NDArray[np.bool_] = self.pieces["use"] == Use.FREE
        return free

    @property
    def segment_starts(self) -> NDArray[np.intp]:
        """The position of each segment's first piece."""
        return np.flatnonzero(self.pieces["address"] == self.pieces["segment"])

    def by_segment(self, amounts: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.add.reduceat(amounts, self.segment_starts) if len(self) else amounts
