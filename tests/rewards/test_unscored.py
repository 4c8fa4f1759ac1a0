"""Gains and checks must hold even if the rows that went unscored had the worst score seen in the run."""

import shutil

import pytest

import posteval
from helpers import finding_codes, public_data, write_config, write_jsonl

LOGGED = '[[rewards]]\nname = "r"\ncolumn = "r"\n'


def rollouts(*groups, **others):
    """Forty prompts, which take turns to have each group's scores."""
    return [
        {"sample_id": prompt, "output_text": "x", "r": score} | {name: group[place] for name, group in others.items()}
        for prompt in range(40)
        for place, score in enumerate(groups[prompt % len(groups)])
    ]


def check(rule, metric="reward/r"):
    return f'[[checks]]\nmetric = "{metric}"\n{rule}\n'


def gains(run):
    return [(change["metric"], change["at"]) for change in run.summary["changes"] if change["better"]]


def results(run):
    return [outcome["result"] for outcome in run.summary["checks"]]


BEFORE = rollouts([1, 1, 0, 0], [1, 0, 0, 0])
WRONG_ONES_LOST = rollouts([1, 1, None, None], [1, None, None, None])


def test_a_gain_that_comes_from_losing_the_wrong_rows_is_unsettled(evaluate):
    run = evaluate(LOGGED + check("min = 0.6"), checkpoints=[BEFORE, WRONG_ONES_LOST])
    assert (gains(run), results(run)) == ([], ["unsettled"])
    gain = next(finding for finding in run.summary["findings"] if finding["code"] == "gain_unsettled")
    assert "62.5% of the rollouts at step-2 have no score from r, against 0% at step-1" in gain["message"]
    assert "the change would be 0.000" in gain["message"]
    assert "it would be 0.375" in run.summary["checks"][0]["message"]
    kept = run.summary["recommended"]  # in the worst case the two are level, so step-2 is not offered instead
    assert (kept["name"], kept["ties"], kept["without_faults"]) == ("step-1", ["step-2"], None)
    assert "if unscored rollouts are given the worst score, it has the highest" in kept["message"]


def test_a_gain_and_a_check_that_hold_in_the_worst_case_stand(evaluate):
    run = evaluate(LOGGED + check("min = 0.6\nmax_drop = 0"), checkpoints=[BEFORE, rollouts([1, 1, 1, None], [1] * 4)])
    assert (gains(run), results(run)) == ([("reward/r", "step-2")], ["pass", "pass"])


def test_an_earlier_gain_stands_beside_a_later_one_that_is_unsettled(evaluate):
    run = evaluate(LOGGED, checkpoints=[BEFORE, rollouts([1, 1, 1, 0]), WRONG_ONES_LOST])
    assert gains(run) == [("reward/r", "step-2")]
    assert [f["checkpoint"] for f in run.summary["findings"] if f["code"] == "gain_unsettled"] == ["step-3"]


def test_rows_that_are_unscored_everywhere_change_nothing(evaluate):
    checkpoints = [rollouts([1, 0, 0, 0], [None] * 4), rollouts([1, 1, 1, 1], [None] * 4)]
    run = evaluate(LOGGED + check("min = 0.7\nmax_drop = 0"), checkpoints=checkpoints)
    assert (gains(run), results(run)) == ([("reward/r", "step-2")], ["pass", "pass"])


@pytest.mark.parametrize("metric", ["reward/r", "reward/total", "pass@1/r", "reward/r[output_text=x]"])
def test_a_drop_hidden_in_lost_prompts_does_not_pass(evaluate, metric):
    checkpoints = [rollouts([1], [1], [0]), rollouts([1], [None], [0])]
    settings = '[shards]\nbreakdown = ["output_text"]\n' + LOGGED + check("max_drop = 0.05", metric)
    (outcome,) = evaluate(settings, checkpoints=checkpoints).summary["checks"]
    assert (outcome["result"], outcome["estimate"]["value"]) == ("unsettled", 0)
    assert "the change would be −0.325" in outcome["message"]  # 13 of 40 prompts fall from 1 to 0


def test_for_a_ceiling_and_a_penalty_the_worst_score_is_the_highest(evaluate):
    checkpoints = [rollouts([0, 0, 1, 1], other=[1] * 4), rollouts([0, 0, None, None], other=[1] * 4)]
    other = '[[rewards]]\nname = "other"\ncolumn = "other"\n'
    settings = f"{other}{LOGGED}weight = -1\n{check('max = 0.3')}{check('min = 0.7', 'reward/total')}"
    run = evaluate(settings, checkpoints=checkpoints)
    assert (gains(run), results(run)) == ([], ["unsettled", "unsettled"])
    assert all("it would be 0.500" in outcome["message"] for outcome in run.summary["checks"])


def test_a_lone_checkpoint_does_not_pass_on_the_rollouts_that_did_not_fail(evaluate):
    rows = rollouts([1, 1, 1, None], [1, 1, 0, None], error=[None, None, None, "timeout"], output_text=[*"xxx", ""])
    assert results(evaluate(LOGGED + check("min = 0.7"), checkpoints=[rows])) == ["unsettled"]
    not_applicable = rollouts([1, 1, 1, None], [1, 1, 0, None])
    assert results(evaluate(LOGGED + check("min = 0.7"), checkpoints=[not_applicable])) == ["pass"]


def test_a_pooled_gain_over_single_prompts_is_held_to_the_same_rule(evaluate):
    groups = [[1, 0, 0, 1]] * 12 + [[1, None, None, 1]] * 12
    steps = [[{"sample_id": n, "output_text": "x", "r": r} for r in group] for n, group in enumerate(groups)]
    run = evaluate(LOGGED, checkpoints=steps)
    assert gains(run) == [] and "gain_unsettled" in finding_codes(run.summary)


def test_the_training_log_is_held_to_the_same_rule(tmp_path):
    for step in range(1, 9):
        rows = BEFORE if step <= 4 else WRONG_ONES_LOST
        write_jsonl(tmp_path / f"log/{step}.jsonl", rows)
    run = posteval.evaluate(write_config(tmp_path, f'[training]\nfiles = "log/*.jsonl"\n{LOGGED}'))
    assert [change for change in run.summary["training"]["changes"] if change["better"]] == []
    assert [finding["split"] for finding in run.summary["findings"] if finding["code"] == "gain_unsettled"] == ["train"]


@pytest.mark.parametrize(("setting", "result", "verdict"), [("warn", "unsettled", "warn"), ("fail", "fail", "fail")])
def test_a_gate_can_fail_when_it_is_unsettled(evaluate, setting, result, verdict):
    run = evaluate(LOGGED + check(f'min = 0.37\nunsettled = "{setting}"'), checkpoints=[BEFORE])
    assert (results(run), run.summary["checks"][0]["settled"], run.summary["verdict"]) == ([result], False, verdict)


@pytest.mark.parametrize("source", ['column = "scores.match"', 'use = "math.numeric"'])
def test_inspects_wrong_samples_that_become_errors_are_no_gain(tmp_path, source):
    shutil.copytree(public_data("../cases/inspect-errors"), tmp_path / "run")
    settings = f'[checkpoints]\nglob = "run/step*"\n[shards]\nfiles = "*.json"\n[[rewards]]\nname = "r"\n{source}\n'
    run = posteval.evaluate(write_config(tmp_path, settings + check("min = 0.6")))
    assert (gains(run), results(run)) == ([], ["unsettled"])
    assert "it would be 0.500" in run.summary["checks"][0]["message"]
    assert run.summary["recommended"]["name"] != "step2"


def with_errors(rows):
    """The rows without a score are rollouts that failed."""
    return [row | {"output_text": "", "error": "Timeout"} if row["r"] is None else row for row in rows]


def test_a_checkpoint_is_not_kept_for_having_lost_its_wrong_rows(evaluate):
    checkpoints = [with_errors(rollouts([1, 1, None, None])), rollouts([1, 1, 0, 0]), rollouts([1, 1, 1, 0])]
    kept = evaluate(LOGGED, checkpoints=checkpoints).summary["recommended"]
    assert kept["name"] == "step-3" and "The mean looks better at step-1" in kept["message"]


def test_the_kept_checkpoint_owns_up_to_its_unscored_rollouts(evaluate):
    kept = evaluate(LOGGED, checkpoints=[BEFORE, rollouts([1, 1, 1, None])]).summary["recommended"]
    assert kept["name"] == "step-2" and "it would be 0.750" in kept["message"]


def test_where_only_successes_were_scored_the_worst_score_is_still_0(evaluate):
    checkpoints = [rollouts([1, 1, 1, 1]), rollouts([1, 1, None, None])]
    assert results(evaluate(LOGGED + check("min = 0.9"), checkpoints=checkpoints)) == ["unsettled"]


def test_rollouts_that_fail_at_every_checkpoint_do_not_pass_a_floor(evaluate):
    rows = with_errors(rollouts([1, 1, None, None], [1, 0, None, None]))
    assert results(evaluate(LOGGED + check("min = 0.6"), checkpoints=[rows, rows])) == ["unsettled"]


def test_a_gate_that_goes_unscored_does_not_waive_its_penalty(evaluate):
    stack = LOGGED + 'weight = 0\n[[rewards]]\nname = "fine"\ncolumn = "fine"\nweight = -1\ngate = "r"\n'
    checkpoints = [rollouts(gate, fine=[1, 1, 1, 1]) for gate in ([1, 1, 1, 0], [None, None, None, 0])]
    run = evaluate(stack + check("min = -0.5", "reward/total"), checkpoints=checkpoints)
    assert ("reward/total", "step-2") not in gains(run) and results(run) == ["unsettled"]


def test_rollouts_that_were_dropped_from_the_file_are_pointed_out(evaluate):
    run = evaluate(LOGGED, checkpoints=[BEFORE, [row for row in BEFORE if row["r"]]])
    assert any("has 60 rollouts, where step-1 has 160" in n["message"] and n["important"] for n in run.summary["notes"])
