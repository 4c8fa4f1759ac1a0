from math import comb

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from benchmarks.bench_statistics import coverage, paired_coverage
from posteval.core.results.statistics import Sample, difference, mean, pass_at_k, units_to_settle

rng = np.random.default_rng(0)
A, B = rng.normal(size=(2, 12))


def sample(units, values, weights=None):
    return Sample(pa.array([str(unit) for unit in units]), np.asarray(values, float), weights)


@pytest.mark.parametrize("prompts", [30, 500])
@pytest.mark.parametrize("accuracy", [0.3, 0.5, 0.7])
def test_intervals_cover_the_truth_with_correlated_rollouts(prompts, accuracy):
    assert 0.93 <= coverage(prompts, accuracy, 2_000) <= 0.97
    assert 0.93 <= paired_coverage(prompts, accuracy, 2_000) <= 0.97


@pytest.mark.parametrize("accuracy", [0.05, 0.9])
def test_near_the_ends_a_share_is_covered_better_than_by_a_t_interval(accuracy):
    assert coverage(30, accuracy, 2_000) > max(0.9, coverage(30, accuracy, 2_000, share=False))


def test_differences_are_paired_by_unit_on_those_that_both_have():
    found = difference(sample(range(12), A), sample(range(13, 1, -1), B))
    expected = stats.ttest_rel(A[2:], B[:1:-1])
    assert (found.low, found.high, found.p) == pytest.approx((*expected.confidence_interval(), expected.pvalue))
    assert (found.n, found.paired) == (10, True)


def test_with_no_unit_in_common_they_are_welchs():
    found = difference(sample(range(12), A), sample(range(20, 27), 3 * B[:7]))
    expected = stats.ttest_ind(A, 3 * B[:7], equal_var=False)
    assert (found.low, found.high, found.p) == pytest.approx((*expected.confidence_interval(), expected.pvalue))
    assert not found.paired


def test_a_weighted_mean_has_the_jackknifes_standard_error():
    weights = np.arange(1.0, 13)
    left_out = np.array([np.average(np.delete(A, i), weights=np.delete(weights, i)) for i in range(12)])
    found = mean(sample(range(12), A, weights).pseudo_values())
    assert (found.value, found.se) == pytest.approx((np.average(A, weights=weights), np.sqrt(11 * left_out.var())))


def test_what_cant_be_known_is_none():
    assert mean(np.array([0.5])).model_dump() == {"value": 0.5, "low": None, "high": None, "n": 1, "se": None}
    assert mean(np.array([np.nan])).value is None


def test_thirty_right_answers_of_thirty_are_no_certainty():
    found = mean(np.ones(30), share=True)
    assert 0.85 < found.low < 0.9 and found.high == 1


def test_three_prompts_that_fall_alike_are_not_beyond_chance():
    assert difference(sample("abc", [0, 0, 0]), sample("abc", [1, 1, 1])).p == 0.25


def test_an_interval_twice_as_wide_as_the_gap_needs_four_times_the_prompts():
    found = mean(A)
    assert units_to_settle(found, found.value + (found.high - found.value) / 2 + 1e-12) == 48
    assert units_to_settle(found, found.value) is None


def test_pass_at_k_is_the_unbiased_estimator():
    cases = [(n, c) for n in range(4, 70, 5) for c in range(n + 1)]
    expected = [1 - comb(n - c, 4) / comb(n, 4) for n, c in cases]
    assert pass_at_k(*np.array(cases).T, 4) == pytest.approx(expected)
    np.testing.assert_array_equal(pass_at_k(np.array([4, 4, 3]), np.array([1, 0, 3]), 4), [1, 0, np.nan])
