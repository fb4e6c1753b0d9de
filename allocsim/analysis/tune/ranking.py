"""Which candidate is best."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from allocsim.analysis.tune.tuning import Candidate
from allocsim.models.allocators.torch.search_space import complexity

Item = TypeVar("Item")

NEAR = 1.01
"""Needs within this factor of each other count as equal."""


class Score(NamedTuple):
    """Lower is better in each."""

    is_unproven: bool
    fails: bool
    retries: int
    needs: int
    is_shaky: bool
    complexity: int

    @property
    def tier(self) -> tuple[bool, bool, int]:
        return self.is_unproven, self.fails, self.retries


def score(candidate: Candidate, present: str, counts_retries: bool) -> Score:
    trial = candidate.trial
    is_new = candidate.conf != present
    return Score(
        is_unproven=candidate.is_unproven,
        fails=not trial.passed,
        retries=trial.retries if counts_retries and trial.passed else 0,
        needs=candidate.needs,
        is_shaky=candidate.is_steady is False,
        # A change to the program is more trouble than any settings.
        complexity=is_new * (1 + complexity(candidate.conf)) + 100 * (candidate.change is not None),
    )


def worst_of(scores: Sequence[Score]) -> Score:
    """A job does as well as its worst rank."""
    return Score(*map(max, zip(*scores, strict=True)))


def ranked(items: Iterable[Item], score_of: Callable[[Item], Score]) -> list[Item]:
    """Best first: fit, then retries, then needs. Of near equals the steady, then the simple."""
    left = sorted(((score_of(item), item) for item in items), key=lambda pair: pair[0])
    order = []
    while left:
        lead = left[0][0]
        near = [
            i
            for i, (m, _) in enumerate(left)
            if m.tier == lead.tier and m.needs <= NEAR * lead.needs
        ]
        order.append(
            left.pop(min(near, key=lambda i: (left[i][0].is_shaky, left[i][0].complexity)))[1]
        )
    return order
