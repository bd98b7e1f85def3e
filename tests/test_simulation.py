from collections import Counter

import pytest

from tests.support.simulation import check, check_mixed_numerics


@pytest.mark.parametrize(
    "seeds",
    [pytest.param(range(24), id="first"), pytest.param(range(24, 150), id="rest", marks=pytest.mark.slow)],
)
def test_one_ending_no_gap_and_the_same_text_under_any_faults(redis_server, seeds):
    totals = sum((check(redis_server, seed) for seed in seeds), Counter())
    # The faults must be real, and must not be so heavy that nothing is left to compare.
    assert totals["crashes"] > len(seeds) and totals["completed"] > 10 * totals["failed"]


@pytest.mark.slow
def test_no_reply_is_spliced_from_workers_whose_bits_differ(redis_server):
    totals = sum((check_mixed_numerics(redis_server, seed) for seed in range(30)), Counter())
    assert totals["moves"] and totals["reruns_that_differed"]
