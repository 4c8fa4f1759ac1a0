import numpy as np
import pytest

from benchmarks.bench_statistics import false_alarms, history_of, observed, skills
from posteval.core.results.changes import changes


def run(scales, prompts=500):
    rng = np.random.default_rng(0)
    return history_of(observed(rng, np.outer(scales, skills(rng, 0.7, prompts))))


def told(history):
    return [(change.better, change.began.name, change.since.name) for change in changes(history)]


@pytest.mark.parametrize("prompts", [30, 500])
def test_runs_in_which_nothing_changes_seldom_show_a_regression(prompts):
    assert false_alarms(prompts, 0.5, 300) <= 0.05


def test_a_sudden_fall_is_dated_to_its_checkpoint():
    assert told(run([1] * 7 + [0.8] * 13)) == [(False, "step-7", "step-0")]


def test_a_slow_fall_is_dated_to_its_start_not_its_middle():
    assert told(run([1] * 5 + list(np.linspace(0.92, 0.3, 10)))) == [(False, "step-5", "step-0")]


def test_a_fall_from_the_best_shows_while_still_above_the_baseline():
    assert told(run([0.5, 0.8, 1, 0.75])) == [(True, "step-1", "step-0"), (False, "step-3", "step-2")]


def test_with_one_prompt_a_step_checkpoints_are_pooled():
    rng = np.random.default_rng(0)
    accuracies = np.repeat([0.7, 0.3], 100)[:, None]
    (fall,) = changes(history_of(observed(rng, skills(rng, accuracies, (200, 1))), paired=False))
    assert (fall.better, fall.pooled) == (False, True)
    assert abs(fall.began.checkpoint.step - 100) <= 5
    assert fall.difference.low < -0.4 < fall.difference.high
    assert changes(history_of(observed(rng, skills(rng, 0.5, (200, 1))), paired=False)) == []


def test_an_early_dip_does_not_hide_a_later_fall():
    assert told(run([0.5, 0.2, 1, 0.7]))[-1] == (False, "step-3", "step-2")


def test_a_small_clear_fall_before_a_large_one_is_where_it_began():
    assert told(run([1, 0.92, 0.92, 0.92, 0.3, 0.1])) == [(False, "step-1", "step-0")]
