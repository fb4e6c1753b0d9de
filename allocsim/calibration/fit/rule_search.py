"""Searching for the rules that explain the readings, and for others that do as well."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from allocsim.calibration.fit.candidates import Candidates
from allocsim.calibration.fit.series import Misses, Rules, Series

Order = Callable[[Rules], tuple[Any, ...]]

_PATIENCE = 3
"""The search ends after so many starts in a row that lead to nothing better."""
# Budgets count calls replayed, so that a fit gives the same answer on any machine.
_CALLS_TO_SEARCH = 40_000_000
_CALLS_TO_FIND_EQUALS = 3_000_000
_CALLS_PER_REPLAY = 200  # What setting one up costs.


class RuleSearch:
    def __init__(self, evidence: Sequence[Series], usual: Rules) -> None:
        self._evidence = evidence
        self._candidates = Candidates(evidence, usual)
        self._known: dict[Rules, Misses] = {}
        self._cost = sum(len(series.requests) + _CALLS_PER_REPLAY for series in evidence)

    def _misses(self, rules: Rules) -> Misses:
        if rules not in self._known:
            each = [series.misses(rules) for series in self._evidence]
            self._known[rules] = Misses(*map(sum, zip(*each, strict=True)))
        return self._known[rules]

    def _by_misses(self, rules: Rules) -> tuple[Any, ...]:
        return (*self._misses(rules)[:2], self._candidates.implausibility(rules))

    def _by_first_miss(self, rules: Rules) -> tuple[Any, ...]:
        """Ranks rules by how late they first go wrong.

        One wrong rule shifts every later chunk, so mending it may not lower the number of misses.
        """
        return (self._misses(rules).after_first, *self._by_misses(rules))

    def _climb(self, rules: Rules, order: Order) -> Rules:
        while len(self._known) * self._cost < _CALLS_TO_SEARCH:
            better = min(self._candidates.neighbours(rules), key=order)
            if order(better) >= order(rules):
                break
            rules = better
        return rules

    def best(self) -> Rules:
        starts = sorted(dict.fromkeys(self._candidates.starts()), key=self._by_misses)
        best, fruitless = starts[0], 0
        for start in starts:
            before = best
            direct = self._climb(start, self._by_misses)
            best = min(best, direct, key=self._by_misses)
            for origin in (direct, start):
                if any(self._misses(best)):
                    detour = self._climb(self._climb(origin, self._by_first_miss), self._by_misses)
                    best = min(best, detour, key=self._by_misses)
            fruitless = fruitless + 1 if best == before else 0
            if fruitless == _PATIENCE or not any(self._misses(best)):
                break
        return best

    def equals(self, best: Rules) -> list[Rules]:
        """The rules found to fit at least as well as these, which come first."""
        bound = self._misses(best)[:2]
        found = dict.fromkeys([best, *(r for r, m in self._known.items() if m[:2] <= bound)])
        waiting = deque(found)
        limit = len(self._known) + _CALLS_TO_FIND_EQUALS // self._cost
        while waiting and len(self._known) <= limit:
            for rules in self._candidates.neighbours(waiting.popleft()):
                if rules not in found and self._misses(rules)[:2] <= bound:
                    found[rules] = None
                    waiting.append(rules)
        return list(found)
