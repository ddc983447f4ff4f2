"""The verdict's error rates, by simulation, and its interval against printed tables."""

import numpy as np
import pytest

from common.display.compare import _paired
from common.measure.ratio import student_t
from common.measure.verdict import judge


def simulated(trials, seeds, effect=0.0, arms=1):
    """Each seed's luck is shared by all arms. A difference has a standard deviation of 1."""
    rng = np.random.default_rng(seeds)
    losses = rng.normal(0, 3, (trials, 1, seeds)) + rng.normal(
        0, 0.5**0.5, (trials, 1 + arms, seeds)
    )
    losses[:, 1:] += effect
    return [{judge(arm, base, arms).verdict for arm in others} for base, *others in losses.tolist()]


@pytest.mark.parametrize(
    ("degrees", "comparisons", "printed"),
    [(1, 1, 12.706), (2, 1, 4.303), (9, 1, 2.262), (120, 1, 1.980), (1, 5, 63.657), (4, 5, 4.604)],
)
def test_students_t_is_that_of_the_tables(degrees, comparisons, printed):
    assert student_t(degrees, comparisons) == pytest.approx(printed, abs=1e-3)


def test_the_interval_is_that_of_students_own_data_on_sleep():
    first = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    second = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    found = judge(first, second)
    assert [found.difference, found.low, found.high] == pytest.approx([-1.58, -2.46, -0.70], 1e-3)
    assert (found.verdict, judge(second, first).verdict) == ("better", "worse")


def test_with_no_effect_at_most_6_percent_of_verdicts_are_false():
    for seeds in range(2, 31):
        assert 0.94 <= simulated(4000, seeds).count({"unclear"}) / 4000 < 0.965, seeds


def test_more_arms_do_not_bring_more_false_verdicts():
    assert simulated(2000, 5, arms=4).count({"unclear"}) / 2000 >= 0.94


def test_ten_seeds_find_an_effect_of_one_standard_deviation():
    assert simulated(2000, 10, effect=-1).count({"better"}) / 2000 >= 0.75


def test_an_unclear_verdict_says_what_would_settle_it():
    assert judge([0, 1, 2], [0, 0, 0]).seeds_needed == 10  # as in the test above
    assert "over 100 seeds" in str(judge([-1, 0.1, 1], [0, 0, 0]))
    assert "One seed cannot tell" in str(judge([1], [2]))
    assert judge([1, 2], [1, 2]).verdict == "unclear"


def test_runs_pair_up_by_their_seed():
    assert _paired({3: 0.3, 9: 0.9, 1: 0.1}, {1: 1, 2: 2, 3: 3, 4: 4}) == (
        [0.3, 0.1, 0.9],
        [3, 1, 2],
    )
