"""The saved runs must show what they are named for, or the tests that use them prove nothing."""

import pytest

from tests.support.recordings import CASES, case


@pytest.mark.parametrize("torch", sorted({case.torch for case in CASES}))
def test_pressure(torch):
    tight = case("tight", torch).stats
    assert (tight["num_alloc_retries"] > 0, tight["num_ooms"]) == (True, 0)
    assert case("oom", torch).stats["num_ooms"] > 0
    assert case("expandable", torch).stats["num_alloc_retries"] > 0
    what_ifs = [other for name in ("plain", "streams") for other in case(name, torch).what_ifs]
    assert {other["oom"] for other in what_ifs} == {True, False}
