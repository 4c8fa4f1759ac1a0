import statistics

import numpy as np
import pyarrow as pa
import pytest

from posteval.core.arrays import Groups
from posteval.core.errors import InputError
from posteval.core.rewards.advantages import (
    BY_TOKEN,
    ESTIMATORS,
    advantages,
    dead_groups,
    phantom_groups,
    variance_shares,
)
from posteval.core.rewards.stack import Stack

ALL = [*ESTIMATORS, *BY_TOKEN, "gdpo"]
NAN = float("nan")


def grouped(labels):
    return Groups.of(pa.array(labels))


def of_one_group(rewards, estimator):
    return advantages(
        Stack({"r": 1}, estimator=estimator), {"r": np.array(rewards, float)}, grouped([0] * len(rewards))
    )


def slow_advantage(estimator, r, group, batch):
    """One row's advantage, as each trainer's formula reads."""
    if len(group) == 1:
        return r / (1 + 1e-6) if estimator == "verl" else 0
    centred = r - statistics.mean(group)
    return {
        "trl": centred / (statistics.stdev(group) + 1e-4),
        "trl_batch": centred / (statistics.stdev(batch) + 1e-4),
        "population": centred / (statistics.pstdev(group) + 1e-4),
        "verl": centred / (statistics.stdev(group) + 1e-6),
        "openrlhf": centred / (statistics.stdev(group) + 1e-9),
        "dr_grpo": centred,
        "rloo": r - (sum(group) - r) / (len(group) - 1),
        "flow_grpo": max(-5, min(5, centred / (statistics.pstdev(batch) + 1e-4))),
    }[estimator]


@pytest.fixture
def ragged():
    rng = np.random.default_rng(0)
    labels = rng.integers(40, size=120)
    raw = {name: np.where(rng.random(120) < 0.25, NAN, rng.normal(size=120)) for name in "ab"}
    raw["a"][0] = 60  # far enough out to be clipped
    return labels, raw, ~(np.isnan(raw["a"]) & np.isnan(raw["b"]))


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_ragged_shuffled_groups_with_gaps_agree_with_a_loop(ragged, estimator):
    labels, raw, scored = ragged
    total = 2 * np.nan_to_num(raw["a"]) - np.nan_to_num(raw["b"])
    expected = [
        slow_advantage(estimator, r, total[scored & (labels == label)].tolist(), total[scored].tolist()) if ok else 0
        for r, label, ok in zip(total, labels, scored, strict=True)
    ]
    assert advantages(Stack({"a": 2, "b": -1}, estimator=estimator), raw, grouped(labels)) == pytest.approx(expected)


def test_gdpo_agrees_with_a_loop_and_a_none_spoils_nothing(ragged):
    labels, raw, scored = ragged

    def z(r, label, scores):
        group = scores[(labels == label) & ~np.isnan(scores)].tolist()
        return 0 if np.isnan(r) else slow_advantage("trl", r, group, group)

    summed = np.array(
        [2 * z(a, g, raw["a"]) - z(b, g, raw["b"]) for a, b, g in zip(raw["a"], raw["b"], labels, strict=True)]
    )
    expected = scored * (summed - summed[scored].mean()) / (summed[scored].std(ddof=1) + 1e-4)
    assert advantages(Stack({"a": 2, "b": -1}, estimator="gdpo"), raw, grouped(labels)) == pytest.approx(expected)


@pytest.mark.parametrize(("estimator", "winner"), [("trl", 1.499700), ("verl", 1.499997), ("population", 1.731651)])
def test_the_winner_of_four(estimator, winner):
    assert of_one_group([1, 0, 0, 0], estimator)[0] == pytest.approx(winner, abs=1e-6)


def test_an_unscored_row_gets_nothing_even_among_negative_rewards():
    assert of_one_group([1, 0, NAN], "trl") == pytest.approx([0.707007, -0.707007, 0], abs=1e-6)
    assert of_one_group([-1, -0.5, NAN], "trl")[2] == 0


@pytest.mark.parametrize("estimator", ALL)
@pytest.mark.parametrize("reward", [0.1, 0.2, 0.4, 0.7])
def test_a_dead_group_gets_exactly_zero(estimator, reward):
    assert of_one_group([reward] * 8, estimator).tolist() == [0] * 8


def test_phantom_groups_are_the_dead_ones_that_float32_gets_wrong():
    total = np.array([0.4] * 8 + [0.5] * 8 + [0.4, 0.5] + [0.4])
    groups = grouped([0] * 8 + [1] * 8 + [2] * 2 + [3])
    assert dead_groups(total, groups).tolist() == [True, True, False, False]
    assert phantom_groups(total, groups).tolist() == [True, False, False, False]


def test_variance_shares_are_covariances_with_the_total():
    raw = {"a": np.array([0.0, 1, 2, 5]), "b": np.array([1.0, 0, 1, 0])}
    shares, _ = variance_shares(Stack({"a": 1, "b": 2}), raw, grouped([0] * 4))
    total = raw["a"] + 2 * raw["b"]
    assert shares["b"][0] == pytest.approx(np.cov(2 * raw["b"], total)[0, 1] / total.var(ddof=1))
    assert shares["a"][0] + shares["b"][0] == pytest.approx(1)


def test_a_gate_reads_the_raw_score_row_by_row():
    raw = {"a": np.array([1.0, 1, 1, NAN]), "g": np.array([0.5, 0, NAN, NAN]), "h": np.array([0.0, 1, 1, NAN])}
    total = Stack({"a": 3, "g": 1, "h": 1}, {"a": "g", "g": "h"}).total(raw)
    np.testing.assert_array_equal(total, [3, 1, 1, NAN])


def test_a_gate_cycle_and_an_unknown_gate_are_refused():
    with pytest.raises(InputError, match="cycle: a → b → a"):
        Stack({"a": 1, "b": 1}, {"a": "b", "b": "a"})
    with pytest.raises(InputError, match="Did you mean 'align'"):
        Stack({"a": 1, "align": 1}, {"a": "alin"})


# What verl 0.9.1's `compute_reinforce_plus_plus_*` and OpenRLHF 0.11.2's `compute_advantages_and_returns` gave each
# row's first token, with gamma = 1 and no KL penalty: for three groups of three, and for three groups of one.
IN_THREES = [1, 0, 0.5, 14, 2, 2, 0.25, 0.25, 0.25], [0, 0, 0, 1, 1, 1, 2, 2, 2], [3, 9, 4, 2, 7, 1, 5, 5, 6]
ALONE = [1, 0, 0.5], [0, 1, 2], [3, 9, 4]
FROM_THE_TRAINERS = {
    "reinforce_plus_plus": (
        [-0.088127, -0.424613, -0.25637, 4.286183, 0.248358, 0.248358, -0.340491, -0.340491, -0.340491],
        [1.705478, -0.775217, 0.46513],
    ),
    "reinforce_plus_plus_baseline": (
        [0.385373, -0.019269, 0.183052, 3.420186, -1.435515, -1.435515, 0.183052, 0.183052, 0.183052],
        [1.705478, -0.775217, 0.46513],
    ),
    "openrlhf_reinforce": (
        [-0.033691, -0.505363, -0.269527, 4.211357, 0.437981, 0.437981, -0.387445, -0.387445, -0.387445],
        [1.76141, -0.800641, 0.480384],
    ),
    "openrlhf_reinforce_baseline": (
        [0.390044, -0.019502, 0.185271, 3.461644, -1.452915, -1.452915, 0.185271, 0.185271, 0.185271],
        [0, 0, 0],
    ),
}


@pytest.mark.parametrize("estimator", BY_TOKEN)
def test_reinforce_plus_plus_is_the_trainers_own_and_an_unscored_row_changes_nothing(estimator):
    stack = Stack({"r": 1}, estimator=estimator)
    for (rewards, labels, tokens), expected in zip((IN_THREES, ALONE), FROM_THE_TRAINERS[estimator], strict=True):
        raw, lengths = {"r": np.array([*rewards, NAN])}, np.array([*tokens, 50.0])
        found = advantages(stack, raw, grouped([*labels, 0]), tokens=lengths)
        assert found == pytest.approx([*expected, 0], abs=2e-6)


@pytest.mark.parametrize("estimator", ALL)
def test_each_step_is_a_batch_of_its_own(ragged, estimator):
    labels, raw, _ = ragged
    stack, steps, tokens = Stack({"a": 2, "b": -1}, estimator=estimator), labels % 3, np.arange(1.0, 121)
    together = advantages(stack, raw, grouped(labels), grouped(steps), tokens)
    for rows in (steps == step for step in range(3)):
        alone = advantages(stack, {k: v[rows] for k, v in raw.items()}, grouped(labels[rows]), tokens=tokens[rows])
        assert together[rows] == pytest.approx(alone)
