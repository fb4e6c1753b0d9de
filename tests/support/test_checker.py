"""The checker would be worthless if it passed everything."""

import pytest

from tests.support.checker import LINES, Checker

EMPTY = dict.fromkeys(LINES, 0)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda checker: checker.allocated("b", 1536, 1), "overlaps"),
        (lambda checker: checker.allocated("b", 512, 513), "overlaps"),
        (lambda checker: checker.allocated("b", 4097, 1), "misaligned"),
        (lambda checker: checker.ledger(EMPTY | {"requested": 600}, 512), "less is committed"),
        (lambda checker: checker.ledger(EMPTY | {"requested": 599}, 600), "what is live"),
        (
            lambda checker: checker.ledger(EMPTY | {"requested": 600, "stranded": -1}, 600),
            "negative",
        ),
        (lambda checker: checker.finished(0), "still live"),
    ],
)
def test_it_catches(fault, message):
    checker = Checker()
    checker.allocated("a", 1024, 600)
    with pytest.raises(AssertionError, match=message):
        fault(checker)
