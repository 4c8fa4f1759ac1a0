"""The rewards that `init` writes, on logs made for it and on public runs."""

import tomllib

import pytest

from helpers import public_data, summarise, value_of, write_jsonl
from posteval.core.starter.graders import grader_for
from posteval.core.starter.proposal import propose
from posteval.core.starter.template import configuration


def rewards_for(path, folder, **options):
    settings = tomllib.loads(configuration(propose(path, **options), "run", folder))
    rewards = {r["name"]: (r.get("column"), r.get("use"), r["weight"]) for r in settings["rewards"]}
    return rewards, settings["advantage"]["estimator"]


def remarks_on(path, **options):
    remarks = propose(path, **options).remarks
    return " ".join(remarks.guessed + remarks.unknown)


@pytest.mark.parametrize(
    ("truths", "grader"),
    [
        (["72", 3.5, "So it is 4.\n#### 4"], "math.numeric"),
        (["3", r"\frac{\pi}{2}"], "math.symbolic"),
        (["3", "4", "101_2"], "math.symbolic"),
        (["A", "(C)", None], "text.choice"),
        (["Apollo 11", "Paris"], "text.exact_match"),
        ([[1, 2], "[[3, 4.5]]"], "temporal.iou"),
        ([None, ""], None),
    ],
)
def test_the_grader_suits_the_ground_truths(truths, grader):
    assert grader_for(truths) == grader


@pytest.fixture
def trl_log(tmp_path):
    """Unscaled advantages of 2 × right + 0.5 × tidy. `solution` and `digits` were logged on the side."""
    for step in (1, 2):
        scores = [(1.0, 0.0, 3), (0.0, 1.0, 1), (0.0, 0.0, 2), (1.0, 1.0, 7)]
        rows = [
            {"step": step, "prompt": f"q{step}", "completion": "4", "right": right, "tidy": tidy, "digits": digits}
            | {"solution": "4", "advantage": 2 * right + 0.5 * tidy - 1.25}
            for right, tidy, digits in scores
        ]
        write_jsonl(tmp_path / f"run/completions_{step}.jsonl", rows)
    return tmp_path / "run"


def test_without_a_state_the_advantages_give_the_weights_and_the_estimator(trl_log, tmp_path):
    expected = {"right": ("right", None, 2), "tidy": ("tidy", None, 0.5), "digits": ("digits", None, 0)}
    assert rewards_for(trl_log, tmp_path) == (expected | {"correct": (None, "math.numeric", 0)}, "dr_grpo")


def test_functions_join_their_columns_and_a_spare_one_is_not_paid(trl_log, tmp_path):
    source = "def {}(completions, {}**kwargs): ...\n"
    file = tmp_path / "mine.py"
    file.write_text(source.format("right", "") + source.format("tidy_reward", "") + source.format("rude", "topic, "))
    (trl_log / "trainer_state.json").write_text(
        '{"log_history": [{"step": 1, "reward": 2.25, "rewards/right/mean": 1, "rewards/tidy/mean": 0.5},'
        '{"step": 2, "reward": 1.5, "rewards/right/mean": 0.5, "rewards/tidy/mean": 1}]}'
    )
    assert rewards_for(trl_log, tmp_path, rewards=file)[0] == {
        "right": ("right", "mine.py:right", 2),
        "tidy": ("tidy", "mine.py:tidy_reward", 0.5),
        "rude": (None, "mine.py:rude", 0),
        "correct": (None, "math.numeric", 0),
    }
    assert "rude takes topic, which the rollouts lack. Add --data" in remarks_on(trl_log, rewards=file)


def test_verls_function_and_dataset_give_its_score_and_the_truth(tmp_path):
    row = {"input": "user\nWhat is two and two?\nassistant\n", "output": "4", "score": 1.0, "reward": 1.0, "step": 5}
    dump = write_jsonl(tmp_path / "5.jsonl", [row])
    asked = [{"role": "user", "content": "What is two and two?"}]
    data = write_jsonl(tmp_path / "train.jsonl", [{"prompt": asked, "reward_model": {"ground_truth": "4"}}])
    (tmp_path / "mine.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth):\n    return solution_str == ground_truth"
    )
    options = {"rewards": tmp_path / "mine.py", "data": data}
    expected = {"score": ("score", "mine.py:compute_score", 1), "correct": (None, "math.numeric", 0)}
    assert rewards_for(dump, tmp_path, **options) == (expected, "verl")
    assert (
        value_of(summarise(tmp_path, configuration(propose(dump, **options), "run", tmp_path)), "reward/correct") == 1
    )


def test_a_dataset_that_matches_no_prompt_is_named(trl_log, tmp_path):
    data = write_jsonl(tmp_path / "other.jsonl", [{"question": "Something else entirely?", "answer": "1"}])
    assert "other.jsonl matches none of 2 sampled prompts" in remarks_on(trl_log, data=data)


def test_a_grader_that_would_never_pay_is_no_true_metric(tmp_path):
    row = {"prompt": "q", "completion": "I believe that it is Paris.", "answer": "Paris", "reward": 1}
    log = write_jsonl(tmp_path / "1.jsonl", [row])
    assert list(rewards_for(log, tmp_path)[0]) == ["reward"]
    assert "No built-in grader suits" in remarks_on(log)


def test_an_evaluations_own_scores_are_kept_beside_the_logs(trl_log, tmp_path):
    sample = {"doc_id": 0, "target": "4", "resps": [["4"]], "exact_match": 1}
    write_jsonl(trl_log / "checkpoint-2/samples_sums_2025-01-02T03-04-05.jsonl", [sample])
    summary = summarise(tmp_path, configuration(propose(trl_log), "run", tmp_path))
    assert (value_of(summary, "reward/exact_match"), value_of(summary, "reward/correct")) == (1, 1)
    assert summary["training"]["windows"][0]["metrics"]["reward/total"]["value"] == 1.25


@pytest.mark.parametrize(
    ("name", "weights", "estimator"),
    [
        ("runs/reward-model", {"rm_logit": 1, "correct": 0}, "trl"),
        ("runs/math/no-std.parquet", {"format_reward": 0, "answer_reward": 1, "correct": 0}, "dr_grpo"),
        ("runs/length-penalty/collapse.parquet", {"reward": 1, "correct": 0}, "trl"),
        ("trl-completions", {"correctness_reward": 1}, "trl"),
        ("formats/verifiers/wiki-search", {"judge_reward_func": 1}, "dr_grpo"),
        ("formats/wandb", {"reward": 1}, "trl"),
    ],
)
def test_public_runs(tmp_path, name, weights, estimator):
    rewards, found = rewards_for(public_data(name), tmp_path)
    assert ({name: reward[2] for name, reward in rewards.items()}, found) == (weights, estimator)


def test_wordles_recovered_weights_give_its_logged_mean(tmp_path):
    summary = summarise(tmp_path, configuration(propose(public_data("formats/verifiers/wordle")), "run", tmp_path))
    assert value_of(summary, "reward/total") == pytest.approx(1.1991, abs=5e-5)
    assert "reward/format_reward_func" in summary["checkpoints"][0]["metrics"]


def test_a_score_that_only_some_checkpoints_have_is_named(tmp_path):
    row = {"sample_id": "a", "epoch": 1, "target": "4", "completion": "4"}
    write_jsonl(tmp_path / "run/step-1.jsonl", [row | {"scores.match": 1}])
    write_jsonl(tmp_path / "run/step-2.jsonl", [row])
    assert list(rewards_for(tmp_path / "run", tmp_path)[0]) == ["correct"]
    assert "Only some files have scores.match" in remarks_on(tmp_path / "run")


def test_a_logged_verdict_that_is_not_used_is_named(tmp_path):
    rows = [{"prompt": "q", "completion": "1", "gold": "1", "rm": n / 3, "pred_ok": n == 1} for n in range(3)]
    write_jsonl(tmp_path / "base.jsonl", rows)
    assert "The logged `pred_ok` is not used" in remarks_on(tmp_path)
