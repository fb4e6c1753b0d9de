"""Where a search for the driver's rules starts, and the steps that it can take."""

from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement, product
from math import log2
from typing import Any

import numpy as np

from allocsim._util.sizes import GiB, round_up
from allocsim.calibration.fit.series import Rules, Series
from allocsim.models.gpus.profile import PLACEMENTS

_ALIGNMENTS = [1 << power for power in range(4, 13)]
_SIZES = [1 << power for power in range(5, 27)]
_PAGES = [size for size in _SIZES if size >= 4096]
_FLAGS = {
    "placement": PLACEMENTS,
    "release_empty_chunks": (True, False),
    "reuse_tails": (False, True),
}
_MOST_OUTLINES = 4


class Candidates:
    def __init__(self, evidence: Sequence[Series], usual: Rules) -> None:
        """``usual`` are the rules of the card's generation, which only break ties."""
        self.usual = usual
        sizes = np.concatenate([s.requests["size"][s.allocations & s.is_read] for s in evidence])
        deltas = np.concatenate([s.deltas[s.allocations & s.is_read] for s in evidence])
        order = np.argsort(sizes)
        self._sizes, self._deltas = sizes[order], deltas[order]
        self._distinct = np.unique(sizes)
        costs, counts = np.unique(deltas[(deltas > 0) & (deltas <= GiB)], return_counts=True)
        commonest = costs[np.argsort(-counts, kind="stable")[:3]].tolist()
        self._chunks = sorted({*_PAGES, *(cost for cost in commonest if cost % _PAGES[0] == 0)})

    def implausibility(self, rules: Rules) -> tuple[float, ...]:
        """A sort key that prefers the plainest and most usual rules, among equal fits."""
        limits = (rules.small_limit, *rules.class_limits)
        distance = sum(map(_distance, rules, self.usual))
        return (
            len(set(rules.class_limits) - set(self.usual.class_limits)),
            sum(limit.bit_count() > 1 for limit in limits),
            distance,
            len(set(self.usual.class_limits) - set(rules.class_limits)),
        )

    def starts(self) -> Iterator[Rules]:
        ladders = {tuple(_SIZES[first::step]) for step in (1, 2, 3) for first in range(2, 9)}
        for outline, ladder, flags in product(
            self._size_guesses(),
            [(), self.usual.class_limits, *sorted(ladders)],
            product(*_FLAGS.values()),
        ):
            yield from _valid(outline, class_limits=ladder, **dict(zip(_FLAGS, flags, strict=True)))

    def _size_guesses(self) -> list[Rules]:
        """First guesses for the alignment, the chunk size and the page size.

        In any state, a small request costs a chunk or nothing, and a large one costs its pages.
        That nearly settles the three sizes.
        """
        sizes, deltas = self._sizes, self._deltas
        large_misses = {
            page: np.append(np.cumsum((deltas != round_up(sizes, page))[::-1])[::-1], 0)
            for page in _PAGES
        }
        scored = []
        for chunk in self._chunks:
            small_misses = np.append(0, np.cumsum((deltas != 0) & (deltas != chunk)))
            limits = [size for size in _SIZES if size < chunk] + [chunk]
            counts = np.searchsorted(sizes, limits, "right")
            for page, (limit, count) in product(_PAGES, zip(limits, counts, strict=True)):
                rules = self.usual._replace(chunk=chunk, page=page, small_limit=limit)
                scored.append((small_misses[count] + large_misses[page][count], rules))
        fewest = min(misses for misses, _ in scored)
        best = [rules for misses, rules in scored if misses == fewest]
        return sorted(best, key=self.implausibility)[:_MOST_OUTLINES]

    def neighbours(self, rules: Rules) -> Iterator[Rules]:
        """The rules that differ in one parameter, or in one class limit."""
        for name, values in (
            *_FLAGS.items(),
            ("alignment", _ALIGNMENTS),
            ("chunk", self._chunks),
            ("page", _PAGES),
            ("small_limit", [*_SIZES, *self._near(rules.small_limit, rules.alignment)]),
        ):
            for value in values:
                yield from _valid(rules, **{name: value})
        limits = rules.class_limits
        octaves = [size for size in _SIZES if rules.alignment <= size < rules.small_limit]
        for added in octaves:
            yield from _valid(rules, class_limits=(*limits, added))
        # A limit below the alignment means nothing until that falls too.
        for finer, added in combinations_with_replacement(_ALIGNMENTS[3:], 2):
            if added < rules.alignment:
                yield from _valid(rules, alignment=finer, class_limits=(*limits, added))
        for moved in limits:
            others = tuple(limit for limit in limits if limit != moved)
            yield from _valid(rules, class_limits=others)
            for place in (moved // 4, moved // 2, moved * 2, moved * 4):
                yield from _valid(rules, class_limits=(*others, place))
            for place in self._near(moved, rules.alignment):
                yield from _valid(rules, class_limits=(*others, place))

    def _near(self, limit: int, alignment: int) -> set[int]:
        """Candidates for a class limit, which need not be a power of two, in steps that halve."""
        rank = int(np.searchsorted(self._distinct, limit, "right")) - 1
        ranks = [rank + sign * 4**power for sign in (-1, 1) for power in range(4)]
        sizes = (int(self._distinct[i]) for i in ranks if 0 <= i < len(self._distinct))
        below = 1 << max(limit.bit_length() - 1, 0)
        steps = {limit - alignment, limit + alignment, below, 2 * below}
        return steps | {round_up(size, alignment) for size in sizes}


def _distance(ours: Any, usual: Any) -> float:
    return abs(log2(max(ours, 1) / max(usual, 1))) if type(ours) is int else float(ours != usual)


def _valid(rules: Rules, **changes: object) -> Iterator[Rules]:
    """The changed rules in canonical form, or nothing if they contradict themselves."""
    rules = rules._replace(**changes)  # type: ignore[arg-type]
    step = rules.alignment
    small_limit = min(rules.small_limit, rules.chunk) // step * step
    if small_limit > 0 and rules.chunk % step == rules.page % step == 0:
        limits = {limit // step * step for limit in rules.class_limits}
        kept = tuple(sorted(limit for limit in limits if 0 < limit < small_limit))
        yield rules._replace(small_limit=small_limit, class_limits=kept)
