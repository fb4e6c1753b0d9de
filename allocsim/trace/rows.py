"""NumPy record arrays that the C++ core reads and writes without copying."""

import numpy as np
from numpy.typing import NDArray

from allocsim import _core

Rows = NDArray[np.void]
"""A NumPy record array, laid out as the core's struct of the same name."""


def row_dtype(name: str) -> np.dtype[np.void]:
    return np.dtype(_core.LAYOUTS[name])  # type: ignore[no-any-return]


def new_rows(name: str, count: int = 0) -> Rows:
    return np.zeros(count, row_dtype(name))


def as_bytes(rows: NDArray[np.generic]) -> NDArray[np.uint8]:
    """The form in which the core takes rows."""
    return np.ascontiguousarray(rows).view(np.uint8)
