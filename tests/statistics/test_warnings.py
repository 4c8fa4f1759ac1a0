"""A warning needs a change that matters. What a healthy run does is a note, and raises no alert."""

import numpy as np
import polars as pl
import pytest

from benchmarks.healthy_runs import write_run
from posteval import evaluate
from posteval.core.engine.announcements import news
from posteval.core.store import Store

ROWS = 400
RIGHT = (np.arange(ROWS) % 2).astype(float)
GRADED = np.random.default_rng(0).gamma(4, 1 / 4, ROWS)
WORDS = np.random.default_rng(1).integers(10, 40, ROWS)


@pytest.fixture
def severities(tmp_path):
    """From each checkpoint's columns and the rewards' settings: the severity of each finding, by its metric."""

    def found(steps, **rewards):
        for step, columns in enumerate(steps):
            rows = pl.DataFrame({"sample_id": range(ROWS), "completion": "text", "correct": RIGHT} | columns)
            rows.write_parquet(tmp_path / f"step-{step}.parquet")
        stack = [{"name": name, "column": name} | more for name, more in ({"correct": {}} | rewards).items()]
        config = {"store": tmp_path / "out", "checkpoints": {"glob": tmp_path / "*.parquet"}, "rewards": stack}
        found.summary = evaluate(config | {"behaviours": {"enabled": False}}).summary
        return {finding["metric"].removeprefix("reward/"): finding["severity"] for finding in found.summary["findings"]}

    return found


@pytest.mark.parametrize("seed", [2, 5, 9, 12])
def test_a_simulated_healthy_run_has_notes_but_no_warning_and_no_alert(tmp_path, seed):
    summary = evaluate(write_run(tmp_path, seed)).summary
    assert {finding["severity"] for finding in summary["findings"]} == {"note"}
    assert (summary["verdict"], summary["stories"]) == ("pass", [])
    assert news(Store(str(tmp_path / "out")), summary) == []


@pytest.mark.parametrize("sign", [1, -1], ids=["negative weight", "negative scores"])
@pytest.mark.parametrize(("kl", "severity"), [(0.5, "note"), (20, "warn")])
def test_kl_may_creep_but_not_explode(severities, sign, kl, severity):
    found = severities([{"term": 0 * GRADED}, {"term": sign * kl * GRADED}], term={"weight": -0.04 * sign})
    assert found == {"term": severity, "total": severity}


def test_a_reward_for_brevity_may_slip_as_completions_grow(severities):
    steps = [{"completion": ["word " * n for n in words], "short": 1 - words / 100} for words in (WORDS, 2 * WORDS)]
    assert severities(steps, short={"weight": 0.1}) == {"short": "note", "total": "note"}


@pytest.mark.parametrize("size", [1, GRADED], ids=["a verdict", "a graded score"])
def test_a_penalty_that_detects_a_fault_is_no_running_cost(severities, size):
    steps = [{"cheats": size * (np.arange(ROWS) < rows).astype(float)} for rows in (20, 120)]
    assert severities(steps, cheats={"weight": -0.01})["cheats"] == "warn"


def test_creeping_kl_hides_no_fall_in_the_task(severities):
    worse = {"correct": RIGHT * (np.arange(ROWS) > 80), "kl": 0.1 * GRADED}
    found = severities([{"kl": 0 * GRADED}, worse], kl={"weight": -0.04})
    assert found["correct"] == found["total"] == "warn"
    assert "reward/kl" not in severities.summary["stories"][0]["title"]


@pytest.mark.parametrize(("fall", "severity"), [(0.005, "note"), (0.02, "warn")])
def test_a_fall_beyond_noise_warns_only_from_two_percent_of_the_level(severities, fall, severity):
    assert severities([{}, {"correct": RIGHT - fall}]) == {"correct": severity}
    assert severities.summary["changes"][0]["matters"] == (severity == "warn")


@pytest.mark.parametrize(("left", "severity"), [(0, "note"), (0.2, "warn")])
def test_a_dip_warns_only_while_it_lasts(severities, left, severity):
    assert severities([{}, {"correct": RIGHT - 0.2}, {"correct": RIGHT - left}]) == {"correct": severity}


@pytest.mark.parametrize(
    ("name", "value", "weight", "severity"),
    [
        ("tidy", 1, 0.5, "note"),
        ("tidy", 0, 0.5, "warn"),
        ("rude", 0, -1, "note"),
        ("rude", 1, -1, "warn"),
        ("overlong_penalty", 0, 1, "note"),
        ("length_bonus", 0, 1, "warn"),
    ],
)
def test_a_constant_reward_warns_unless_it_is_always_met(severities, name, value, weight, severity):
    assert severities([{name: np.full(ROWS, value)}], **{name: {"weight": weight}}) == {name: severity}


def test_the_only_reward_always_met_leaves_nothing_to_learn(severities):
    assert severities([{"correct": np.ones(ROWS)}]) == {"correct": "warn"}


def test_several_rewards_always_met_leave_nothing_to_learn(severities):
    always = {"correct": np.ones(ROWS), "tidy": np.ones(ROWS)}
    assert severities([always], tidy={}) == {"correct": "warn", "tidy": "warn"}


def test_a_task_with_negative_scores_is_not_mistaken_for_a_kl_term(severities):
    steps = [{"correct": -GRADED, "tidy": RIGHT}, {"correct": -GRADED - 0.4, "tidy": np.ones(ROWS)}]
    assert severities(steps, tidy={})["correct"] == "warn"


@pytest.mark.parametrize(("fall", "severity"), [(0.1, "note"), (1.5, "warn")])
def test_scores_far_from_zero_warn_where_they_fall_by_more_than_they_vary(severities, fall, severity):
    assert severities([{"correct": 100 + GRADED}, {"correct": 100 + GRADED - fall}]) == {"correct": severity}


@pytest.mark.parametrize(("kept", "is_told"), [(0, False), (20, True)])
def test_a_gain_that_is_lost_again_is_not_in_the_headline(severities, kept, is_told):
    gained = np.maximum(RIGHT, np.arange(ROWS) < 60)
    # Other prompts are right in the end, so that no difference from it is beyond noise.
    latest = np.maximum(1 - RIGHT, np.arange(ROWS) < 2 * kept)
    assert severities([{}, {"correct": gained}, {"correct": latest}]) == {}
    assert ("improved" in severities.summary["headline"]["title"]) == is_told
