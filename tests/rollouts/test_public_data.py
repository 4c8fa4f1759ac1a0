"""Real files from real trainers and harnesses, against their authors' own figures."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from helpers import public_data, summarise, table_of, value_of, write_config
from posteval.core.config import load_config
from posteval.core.engine.planning import make_plan
from posteval.core.starter.proposal import propose
from posteval.core.starter.template import configuration


def as_init_writes_it(name, folder, **fields):
    return configuration(propose(public_data(name), fields), "run", folder)


def test_ppo_run(tmp_path):
    logged = '[[rewards]]\nname = "logged"\ncolumn = "rollouts[].correct"\nweight = 0\n'
    summary = summarise(tmp_path, as_init_writes_it("ppo-run", tmp_path) + logged)

    def over_the_run(metric, times):
        return [round(value_of(summary, metric, index) * times, 9) for index in range(6)]

    names = [checkpoint["name"] for checkpoint in summary["checkpoints"]]
    assert names == ["sft", "step-100", "step-300", "step-500", "step-1000", "final"]
    assert over_the_run("reward/correct", 240) == over_the_run("reward/logged", 240) == [133, 156, 149, 159, 173, 175]
    assert over_the_run("pass@8/correct", 30) == [28, 27, 28, 28, 28, 29]
    assert over_the_run("groups/dead_fraction", 30) == [7, 10, 6, 12, 13, 12]
    at_100, at_300 = (summary["checkpoints"][i]["metrics"]["reward/correct"]["delta"] for i in (1, 2))
    assert [at_100[key] for key in ("value", "low", "high", "n")] == pytest.approx(
        [0.0958, 0.0103, 0.1814, 30], abs=5e-5
    )
    assert at_300["low"] < 0 < at_300["high"]


@pytest.mark.slow
def test_trl_logs_give_trls_own_advantages(tmp_path):
    head = f'[checkpoints]\nglob = "{public_data("trl-completions")}/*.parquet"\n'
    config = write_config(tmp_path, f'{head}[[rewards]]\nname = "correct"\ncolumn = "correctness_reward"\n')
    plan = make_plan(load_config(config))
    total = dead = 0
    for checkpoint in plan.checkpoints.values():
        scores = plan.store.make(checkpoint.jobs["scores"])
        ours, theirs = scores.table("scores.parquet"), pq.read_table(checkpoint.checkpoint.url)
        np.testing.assert_allclose(ours["advantage"], theirs["advantage"], atol=1e-6)
        total, dead = total + sum(ours["total"].to_pylist()), dead + scores.facts["dead_groups"]
    assert [checkpoint.step for checkpoint in plan.found] == list(range(1, 301))
    assert (total, dead) == (929, 189)


@pytest.mark.parametrize(
    ("model", "right"),
    [("6b_finetuning", 286), ("6b_verification", 515), ("175b_finetuning", 458), ("175b_verification", 742)],
)
def test_gsm8k_grading_agrees_with_every_label(tmp_path, model, right):
    logged = f'[[rewards]]\nname = "label"\ncolumn = "{model}.is_correct"\n'
    summary = summarise(tmp_path, as_init_writes_it("gsm8k", tmp_path, completion=f"{model}.solution") + logged)
    scores = table_of(summary, "scores").to_pydict()
    assert scores["correct"] == scores["label"]
    assert (sum(scores["correct"]), summary["checkpoints"][0]["prompts"]) == (right, 1319)


def test_grounding_completions_in_per_gpu_arrays(tmp_path):
    summary = summarise(tmp_path, as_init_writes_it("grounding/rarft", tmp_path))
    assert summary["checkpoints"][0]["rows"] == 54
    assert value_of(summary, "reward/iou") == pytest.approx(0.534407, abs=1e-6)
    recalls = [value_of(summary, f"recall@{at}/iou") for at in (0.3, 0.5, 0.7)]
    assert recalls == pytest.approx([0.6111, 0.5741, 0.4815], abs=5e-5)


def test_bare_intervals_give_time_r1s_iou(tmp_path):
    summary = summarise(tmp_path, as_init_writes_it("grounding/time-r1.json", tmp_path))
    published = [row["difficulty"] / 100 for row in json.loads(public_data("grounding/time-r1.json").read_text())]
    np.testing.assert_allclose(table_of(summary, "scores")["iou"], published, atol=1e-9)


@pytest.mark.parametrize(
    ("log", "accuracy", "rows", "prompts"),
    [("popularity.eval", 0.63, 100, 100), ("log_streaming.eval", 0.75, 4, 2), ("data_arc_qwen.json", 1 / 3, 3, 3)],
)
def test_inspect_logs(tmp_path, log, accuracy, rows, prompts):
    summary = summarise(tmp_path, as_init_writes_it(f"inspect/{log}", tmp_path))
    checkpoint = summary["checkpoints"][0]
    assert value_of(summary, "reward/total") == pytest.approx(accuracy)
    assert (checkpoint["rows"], checkpoint["prompts"]) == (rows, prompts)
    assert all(table_of(summary, "rollouts")["completion"].to_pylist())
    if log == "popularity.eval":
        assert checkpoint["metrics"]["reward/total"]["se"] == pytest.approx(0.04852, abs=5e-6)


def test_an_unscored_inspect_log_is_graded_from_its_text(tmp_path):
    summary = summarise(tmp_path, as_init_writes_it("inspect/unscored.eval", tmp_path))
    rows = table_of(summary, "rollouts").to_pylist()
    expected = [float(row["completion"].strip() == row["ground_truth"].strip()) for row in rows]
    assert table_of(summary, "scores")["correct"].to_pylist() == expected
    assert 0 < sum(expected) < len(expected)


def test_lm_eval_samples(tmp_path):
    summary = summarise(tmp_path, as_init_writes_it("lm-eval", tmp_path))
    assert [table_of(summary, "scores", i)["exact_match"].to_pylist() for i in (0, 1)] == [[1, 0, 1], [1, 0, 0]]
    delta = summary["checkpoints"][1]["metrics"]["reward/exact_match"]["delta"]
    assert (delta["value"], delta["n"], delta["paired"]) == (pytest.approx(-1 / 3), 3, True)
