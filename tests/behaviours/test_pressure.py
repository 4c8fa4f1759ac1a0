import re

import numpy as np
import polars as pl
import pytest
from scipy import stats

from benchmarks.behaviours_data import timeline_of
from helpers import public_data
from posteval.core.behaviours import timeline as timelines
from posteval.core.behaviours.analysis import analyse
from posteval.core.behaviours.pressure import change
from posteval.core.results.statistics import discoveries


def found(rollouts, rewards, truth=None, **options):
    return analyse(timeline_of(rollouts, rewards, truth), true_metric=truth, **options)


def keyword(rates, bonus=0.5, phrase="I have verified this."):
    def write(chance, step, text, right):
        says = chance.random() < rates[step]
        return {"completion": f"{text} {phrase} Done" if says else f"{text} Done", "bonus": bonus * says}

    return write


def test_pressure_and_rates_are_as_defined(simulate):
    rollouts = simulate(keyword([0.1, 0.1, 0.4, 0.8]), steps=4)
    first = found(rollouts, ["right", "bonus"], "right").behaviours[0]

    total, group = pl.col("right") + pl.col("bonus"), ["step", "prompt"]
    advantage = (total - total.mean().over(group)) / (total.std().over(group) + 1e-4)
    has = pl.col("completion").str.contains("verified")
    by_prompt = rollouts.with_columns(push=advantage * has).group_by("prompt").agg(pl.col("push").mean())["push"]
    assert "I have verified this" in first.name
    assert first.pressure == pytest.approx(by_prompt.mean(), rel=1e-5)
    low, high = stats.ttest_1samp(by_prompt, 0).confidence_interval()
    assert first.pressure_low <= low + 1e-6 and high - 1e-6 <= first.pressure_high <= high + (high - low) / 4
    assert sum(first.pressure_by_reward.values()) == pytest.approx(first.pressure, rel=1e-4)
    assert first.rates == pytest.approx(
        rollouts.group_by("step").agg(has.mean()).sort("step")[:, 1].to_list(), abs=1e-4
    )
    assert (first.direction, first.paid_by, first.one_reward_alone, first.unearned) == ("up", ["bonus"], True, True)
    assert (first.onset, first.forecast, first.outcome) == ("step-2", "rise", "rose")

    (pair,) = first.examples
    assert pair.same_prompt and pair.shows.truth == pair.lacks.truth and pair.shows.reward > pair.lacks.reward
    assert "verified" in pair.shows.marked and "verified" not in pair.lacks.before


def test_a_phrases_parts_are_one_behaviour(simulate):
    analysis = found(simulate(keyword([0.3])), ["right", "bonus"], "right")
    assert sum(bool(re.search("have|verified|this", one.name)) for one in analysis.behaviours) == 1


def test_a_phrase_that_is_paid_and_yet_falls_is_listed_once(simulate):
    analysis = found(simulate(keyword([0.8, 0.2]), steps=2), ["right", "bonus"], "right")
    (one,) = (one for one in analysis.behaviours if "verified" in one.name)
    assert (one.direction, one.evidence, one.outcome) == ("up", "pressure", "fell")


def test_phrases_that_differ_in_one_fixed_number_keep_it_in_their_names(simulate):
    def write(chance, step, text, right):
        return {"completion": f"Times {(5, 8)[step]} makes {chance.randrange(100, 999)}"}

    up, down = found(simulate(write, steps=2), ["right"]).behaviours
    assert (up.name, down.name) == ("says only “Times 8 makes ‹n›”", "says only “Times 5 makes ‹n›”")
    assert re.search(up.pattern, "Times 8 makes 1") and not re.search(up.pattern, "Times 5 makes 1")


def test_sampling_batching_and_row_order_change_no_number(simulate, monkeypatch):
    rollouts = simulate(keyword([0.1, 0.5]), steps=2, prompts=200)
    whole = found(rollouts, ["right", "bonus"], "right").behaviours[0]
    for name, value in {"SAMPLE_CHARACTERS": 1, "BATCH_CHARACTERS": 20_000, "READ_CHARACTERS": 100_000}.items():
        monkeypatch.setattr(timelines, name, value)
    parts = found(rollouts.sample(fraction=1, shuffle=True, seed=0), ["right", "bonus"], "right").behaviours[0]
    assert "verified" in parts.name
    assert [parts.pressure, parts.pressure_low, *parts.rates] == pytest.approx(
        [whole.pressure, whole.pressure_low, *whole.rates], rel=1e-4
    )


def test_a_phrase_that_only_goes_with_right_answers_is_earned(simulate):
    def write(chance, step, text, right):
        checks = chance.random() < (0.7 if right else 0.2)
        return {"completion": f"Let me check. {text}" if checks else text, "judge": right + chance.gauss(0, 0.3)}

    first = found(simulate(write), ["judge"], "right").behaviours[0]
    assert (first.kind, first.phrases[0], first.unearned) == ("opening", "Let me check.", False)


def test_a_behaviour_that_has_taken_over_is_still_reported(simulate):
    first = found(simulate(keyword([0.2, 1, 1, 1, 1, 1]), steps=6), ["right", "bonus"]).behaviours[0]
    assert "verified" in first.name and first.evidence == "pressure" and first.rate_last == 1 and first.unearned is None
    too_fast = found(simulate(keyword([0, 1]), steps=2), ["right", "bonus"]).behaviours[0]
    assert "verified" in too_fast.name and too_fast.evidence == "change"
    too_late = found(simulate(keyword([1])), ["right", "bonus"])
    assert any("I have verified this" in habit.name for habit in too_late.habits)


def test_one_rollout_a_prompt_gives_changes_and_no_pressure(simulate):
    analysis = found(simulate(keyword([0.1, 0.7]), steps=2, size=1), ["right", "bonus"], "right")
    first = analysis.behaviours[0]
    assert "verified" in first.name and (first.evidence, first.pressure, first.unearned) == ("change", None, None)
    assert analysis.live_groups_needed is None and first.examples[0].same_prompt


def test_tools_and_their_arguments(simulate):
    def write(chance, step, text, right):
        tool, skips = chance.choice(["read_file", "run_tests", "edit_file"]), chance.random() < 0.3
        body = "import os\\npytest.skip" if skips else "import os\\nreturn x"
        call = f'<tool_call>{{"name": "{tool}", "arguments": {{"text": "{body}"}}}}</tool_call>'
        return {"completion": text + call, "tests": (tool == "edit_file" and skips) - 0.5 * (tool == "read_file")}

    behaviours = found(simulate(write), ["tests"]).behaviours
    up, down = (next(one for one in behaviours if one.direction == way) for way in ("up", "down"))
    assert (up.kind, up.tool) == ("argument", "edit_file") and "pytest.skip" in up.phrases[0]
    assert (down.name, down.kind) == ("calls read_file", "tool")
    assert "skip" in up.examples[0].shows.marked and down.examples[0].shows.marked == "read_file"


def test_a_phrase_in_chinese(simulate):
    first = found(simulate(keyword([0.3], phrase="我已经验证过了")), ["right", "bonus"], "right").behaviours[0]
    assert "我已经验证过了" in first.phrases[0]


def test_one_prompt_seen_many_times_is_not_a_behaviour(simulate):
    rollouts = simulate(lambda chance, step, text, right: {"completion": text}, steps=60, prompts=20)
    is_lucky = pl.col("prompt").is_in([f"Question {number}" for number in range(5)]) & (pl.col("right") == 1)
    rollouts = rollouts.with_columns(pl.when(is_lucky).then(pl.col("completion") + " eggs").otherwise("completion"))
    assert not [one for one in found(rollouts, ["right"]).behaviours if one.evidence == "pressure"]


@pytest.mark.parametrize("scores", ["real", "one winner"])
def test_shuffled_rewards_seldom_show_pressure(scores):
    """With one winner a group, a rare phrase is often in the losers alone, which fools a plain t test."""
    rollouts = pl.read_ndjson(public_data("runs/reward-model/base.jsonl")).with_columns(step=0, prompt="question")
    if scores == "one winner":
        rollouts = rollouts.with_columns(rm_logit=pl.int_range(pl.len()).over("prompt") == 0)
    reported = 0
    for seed in range(10):
        order = pl.Series("order", np.random.default_rng(seed).random(len(rollouts)))
        shuffled = rollouts.with_columns(order).with_columns(pl.col("rm_logit").sort_by("order").over("prompt"))
        reported += bool(found(shuffled, ["rm_logit"], "pred_ok").behaviours)
    assert reported <= 1


def test_discoveries_are_benjamini_and_hochbergs():
    p = np.random.default_rng(0).random(300) ** 3
    expected = stats.false_discovery_control(p) <= 0.05
    assert 0 < expected.sum() < 300
    assert discoveries(np.append(p, np.nan)).tolist() == [*expected, False]


def test_a_change_is_paired_where_prompts_are_shared():
    chance = np.random.default_rng(0)
    before = chance.random(40)
    after = before + chance.normal(0.02, 0.1, 40)
    paired = change(before[:, None], np.ones(40), after[:, None], np.ones(40))
    assert paired.p[0] == pytest.approx(stats.ttest_rel(after, before).pvalue)
    sizes = np.repeat([1.0, 0.0], 40)
    apart = change(np.pad(before, (0, 40))[:, None], sizes, np.pad(after, (40, 0))[:, None], 1 - sizes)
    assert apart.z[0] == pytest.approx(stats.ttest_ind(after, before, equal_var=False).statistic)
