"""Weights are recovered where the log identifies them, and only there."""

import json

import numpy as np
import pyarrow as pa
import pytest

from helpers import public_data
from posteval.core.arrays import Groups
from posteval.core.starter.logged import State
from posteval.core.starter.weights import from_advantages, from_totals

WEIGHTS = {"correct": 2.0, "format": 0.125, "length": -0.3}


def scores(rows=64, seed=0):
    random = np.random.default_rng(seed).random((3, rows))
    return {"correct": random[0].round(), "format": random[1].round(), "length": random[2] * 3}


def summed(rewards, weights):
    """As a trainer does it: in float32, where a missing score adds 0."""
    return np.nansum([np.float32(weights[name]) * rewards[name].astype(np.float32) for name in weights], axis=0)


@pytest.mark.parametrize("seed", range(5))
def test_totals_give_the_weights_exactly(seed):
    rewards = scores(seed=seed)
    rewards["format"][::7] = np.nan
    found = from_totals(rewards, summed(rewards, WEIGHTS).astype(float))
    assert (found.weights, found.unidentified) == (WEIGHTS, [])


def test_a_tiny_weight_on_a_large_score_is_not_rounded_away():
    rewards = scores() | {"length": np.arange(64.0) * 100}
    weights = WEIGHTS | {"length": -0.00025}
    assert from_totals(rewards, summed(rewards, weights).astype(float)).weights == weights


def test_a_reward_that_is_always_zero_or_a_copy_is_not_identified():
    rewards = scores() | {"never": np.zeros(64), "copy": scores()["format"]}
    found = from_totals(rewards, summed(rewards, WEIGHTS | {"never": 5, "copy": 0.5}).astype(float))
    assert found.unidentified == ["format", "never", "copy"]
    assert (found.weights["correct"], found.weights["never"]) == (2, 1)
    assert found.weights["format"] + found.weights["copy"] == pytest.approx(0.625)


def test_fewer_steps_than_rewards_identify_nothing():
    rewards = {"a": np.array([0.5, 0.7]), "b": np.array([0.2, 0.1]), "c": np.array([0.3, 0.9])}
    assert from_totals(rewards, summed(rewards, {"a": 2, "b": 1, "c": 3}).astype(float)).unidentified == ["a", "b", "c"]


def test_a_total_that_is_no_weighted_sum_gives_none():
    rewards = scores()
    assert from_totals(rewards, rewards["correct"] * rewards["format"]) is None


@pytest.mark.parametrize("scaled", [False, True])
def test_advantages_give_the_weights_or_their_ratios(scaled):
    rewards = scores()
    totals = summed(rewards, WEIGHTS).reshape(-1, 4)
    advantages = totals - totals.mean(axis=1, keepdims=True)
    if scaled:
        advantages /= totals.std(axis=1, ddof=1, keepdims=True) + 1e-4
    found = from_advantages(rewards, advantages.ravel().astype(float), Groups.of(pa.array(np.arange(64) // 4)))
    expected = {name: weight / 2 for name, weight in WEIGHTS.items()} if scaled else WEIGHTS
    assert (found.weights, found.is_relative) == (expected, scaled)


def test_groups_of_two_with_scaled_advantages_show_only_signs():
    rewards = scores()
    totals = summed(rewards, WEIGHTS).reshape(-1, 2)
    advantages = np.sign(totals - totals.mean(axis=1, keepdims=True)).ravel() * 0.5**0.5
    assert from_advantages(rewards, advantages.astype(float), Groups.of(pa.array(np.arange(64) // 2))) is None


def test_an_older_trls_state_has_three_weights_of_one_and_two_rewards_that_never_fire():
    path = public_data("formats/trainer-state/trainer_state.json")
    state = State.read(path)
    found = from_totals(state.rewards, state.totals)
    assert len(state.totals) == len(json.loads(path.read_text())["log_history"])
    assert list(found.weights.values()) == [1] * 5
    assert found.unidentified == ["soft_format_reward_func", "strict_format_reward_func"]
