"""Readings of cudaMalloc, and how far a set of the driver's rules is from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allocsim._util.sizes import KiB
from allocsim.models.gpus.address_order import cuda_malloc_samples
from allocsim.trace import Op, Rows

# Where a chunk lies is not modelled, but it lies on such a boundary. So the rest of an address is.
_BOUNDARY = 64 * KiB


class Rules(NamedTuple):
    """The parameters of a profile's ``[driver]`` that decide what cudaMalloc does."""

    alignment: int
    small_limit: int
    chunk: int
    page: int
    class_limits: tuple[int, ...]
    placement: str
    release_empty_chunks: bool
    reuse_tails: bool
    addresses: str


class Misses(NamedTuple):
    costs: int = 0
    offsets: int = 0
    """Of addresses, which only decide between rules that predict the costs equally well."""
    after_first: int = 0
    """How many steps remain from the first miss on."""


@dataclass(frozen=True, eq=False)
class Series:
    """Calls from a fresh context, and what each cost."""

    requests: Rows
    deltas: NDArray[np.int64]
    is_read: NDArray[np.bool_]
    addresses: NDArray[np.int64] | None = None

    @classmethod
    def of(
        cls, requests: Rows, deltas: Sequence[int | None], addresses: Sequence[int] | None = None
    ) -> "Series":
        return cls(
            requests,
            np.array([delta or 0 for delta in deltas], np.int64),
            np.array([delta is not None for delta in deltas], bool),
            None if addresses is None else np.array(addresses, np.int64),
        )

    def until(self, end: int) -> "Series":
        addresses = None if self.addresses is None else self.addresses[:end]
        return Series(self.requests[:end], self.deltas[:end], self.is_read[:end], addresses)

    def read_from(self, start: int) -> "Series":
        """The series with only the readings from that call on.

        The earlier calls are still replayed.
        """
        return replace(self, is_read=self.is_read & (np.arange(len(self.requests)) >= start))

    @cached_property
    def allocations(self) -> NDArray[np.bool_]:
        chosen: NDArray[np.bool_] = (self.requests["op"] == Op.ALLOC) & (self.requests["size"] > 0)
        return chosen

    def samples(self, rules: Rules) -> Rows:
        """The state at the start, and after each call."""
        return cuda_malloc_samples(self.requests, rules._asdict())

    def wrong_costs(self, samples: Rows) -> NDArray[np.bool_]:
        wrong: NDArray[np.bool_] = (np.diff(samples["committed"]) != self.deltas) & self.is_read
        return wrong

    def misses(self, rules: Rules) -> Misses:
        samples = self.samples(rules)
        wrong = self.wrong_costs(samples)
        costs, offsets = int(np.count_nonzero(wrong)), 0
        if self.addresses is not None:
            misplaced = (samples["address"][1:] - self.addresses) % _BOUNDARY != 0
            offsets, wrong = int(np.count_nonzero(misplaced)), wrong | misplaced
        after_first = len(wrong) - int(wrong.argmax()) if costs or offsets else 0
        return Misses(costs, offsets, after_first)
