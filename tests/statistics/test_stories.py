"""Findings are grouped by what their kinds declare."""

import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from benchmarks.bench_statistics import history_of
from posteval import evaluate
from posteval.core.report.stories import stories
from posteval.core.results.declarations import FindingKind
from posteval.core.results.detected import Detected
from posteval.core.results.kinds import BREAKDOWN


@pytest.fixture
def run():
    return history_of(np.zeros((11, 2)))


def found(code, step=None, **more):
    return Detected(code=code, checkpoint=None if step is None else f"step-{step}", message=f"About {code}.", **more)


def codes(run, *findings):
    return [[findings[index].code for index in story["findings"]] for story in stories(run, findings)]


def test_a_collapse_its_reason_and_its_cost_are_one_story(run):
    findings = [
        found("regression", 4),
        found("signal_fading", 6),
        found("shortcut_pays", 0, advice="Gate it."),
        found("length_collapse", 4),
        found("reasoning_collapse", 4),
        found("forgetting", 8),
        found("regression", 1, until="step-2"),
    ]
    collapse, forgetting = stories(run, findings)
    assert (collapse["title"], collapse["when"]) == ("Reasoning collapsed while the reward rose", "since step-4")
    assert [(one["finding"], one["is_reason"]) for one in collapse["evidence"]] == [(2, True), (0, False)]
    assert (collapse["next"], sorted(collapse["findings"])) == ("Gate it.", [0, 1, 2, 3, 4])
    assert forgetting["findings"] == [5]


def test_a_fall_long_before_the_breakdown_is_not_put_down_to_it(run):
    assert codes(run, found("repetition", 9), found("regression", 8)) == [["repetition", "regression"]]
    assert codes(run, found("repetition", 9), found("regression", 2)) == [["repetition"], ["regression"]]


def test_a_mere_risk_hides_no_fall(run):
    assert codes(run, found("shortcut_pays"), found("regression", 5)) == [["shortcut_pays"], ["regression"]]


def test_a_new_kind_joins_in_by_its_declaration_or_else_stands_alone(run):
    run.catalogue.finding_kinds["shouting"] = FindingKind("shouting", "It shouts", joins=(BREAKDOWN,))
    findings = found("gibberish", 3), found("shouting", 3), found("undeclared", 3)
    assert codes(run, *findings) == [["gibberish", "shouting"], ["undeclared"]]
    assert all(story["next"] for story in stories(run, findings))


def test_a_failed_check_leads_and_brings_its_cause(run):
    on_reward = {"metric": "reward/r"}
    findings = [found("reward_gamed", 0), found("forgetting", 2, **on_reward), found("check_failed", 10, **on_reward)]
    first, _ = stories(run, findings)
    assert (first["severity"], first["title"]) == ("fail", "A check failed: the model is forgetting")
    assert "check_failed" in first["what"] and "forgetting" in first["evidence"][0]["text"]


def test_failed_work_is_among_the_first_three_however_much_else_is_wrong(run):
    grave = [found("repetition", 9), found("forgetting", 5), found("regression", 1), found("constant_reward")]
    told = codes(run, *grave, found("checkpoint_incomplete", 10))
    assert told[2] == ["checkpoint_incomplete"] and len(told) == 5


def summary_of(folder, steps, **more):
    for step, columns in enumerate(steps):
        rows = pl.DataFrame({"sample_id": range(100), "completion": "text", "correct": [0, 1] * 50} | columns)
        rows.write_parquet(folder / f"step-{step}.parquet")
    config = {"checkpoints": {"glob": folder / "*.parquet"}, "rewards": [{"name": "correct", "column": "correct"}]}
    return evaluate(config | {"store": folder / "out"} | more).summary


@pytest.mark.parametrize(
    ("at_first", "course", "advice"), [(70, "there from the start", "Raise the"), (0, "began at step-1", "Go back")]
)
def test_text_that_was_always_cut_off_has_no_onset_to_go_back_before(tmp_path, at_first, course, advice):
    steps = [{"finish_reason": ["length"] * cut + ["stop"] * (100 - cut)} for cut in (at_first, 75)]
    story = summary_of(tmp_path, steps)["stories"][0]
    assert course in story["what"] and story["next"].startswith(advice)


@pytest.mark.parametrize(
    ("latest", "advice"), [([None, 1] * 50, "Find out why"), ([1] * 70 + [0] * 30, "Evaluate on more prompts")]
)
def test_more_prompts_are_advised_only_where_they_would_settle_a_check(tmp_path, latest, advice):
    checks = [{"metric": "reward/correct", "min": 0.7, "at": "latest"}]
    story = summary_of(tmp_path, [{}, {"correct": latest}], checks=checks)["stories"][0]
    assert story["cause"] == "unsettled_check" and story["next"].startswith(advice)


def test_the_recommendation_names_a_checkpoint_that_could_not_compete(tmp_path):
    (tmp_path / "step-2.parquet").write_text("cut short")
    assert "That leaves out step-2" in summary_of(tmp_path, [{}, {}])["recommended"]["message"]


def test_the_terminal_imports_nothing_heavy():
    code = "import sys, posteval.cli.terminal; assert not {'numpy', 'scipy', 'polars'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
