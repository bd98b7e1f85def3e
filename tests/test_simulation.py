from collections import Counter

from tests.support.simulation import check


def test_one_ending_no_gap_and_the_same_text_under_any_faults(redis_server):
    totals = sum((check(redis_server, seed) for seed in range(150)), Counter())
    # The faults must be real, and must not be so heavy that nothing is left to compare.
    assert totals["crashes"] > 150 and totals["completed"] > 10 * totals["failed"]
