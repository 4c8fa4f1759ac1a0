"""posteval.compare, on runs whose differences are known."""

import json

import numpy as np
import polars as pl
import pytest
from operations.support import posteval_here
from release.stores import STORE, unpack
from scipy import stats

import posteval
from helpers import public_data, write_config, write_jsonl

CORRECT = {"name": "correct", "use": "math.numeric"}


def rollouts(right, prompts=range(40), ids=None, text="Question {}", each=2):
    """Prompt n is answered rightly where `right(n)`."""
    return [
        {"sample_id": id, "prompt": text.format(n), "output_text": str(int(right(n))), "gt": 1}
        for id, n in zip(ids or prompts, prompts, strict=True)
        for _ in range(each)
    ]


def run(folder, checkpoints=None, log=None, rewards=(CORRECT,), **settings):
    """`checkpoints` has rows by name, and `log` the rows of each of its files."""
    config = {"folder": folder, "rewards": list(rewards), "behaviours": {"enabled": False}, **settings}
    for name, rows in (checkpoints or {}).items():
        write_jsonl(folder / "run" / f"{name}.jsonl", rows)
        config["checkpoints"] = {"glob": "run/*"}
    for number, rows in enumerate(log or ()):
        write_jsonl(folder / "log" / f"part-{number}.jsonl", rows)
        config["training"] = {"files": "log/*"}
    return posteval.evaluate(config)


def last(comparison, metric="reward/correct", split="eval"):
    return comparison.metrics().filter(metric=metric, split=split).row(-1, named=True)


def caveats(comparison):
    return " ".join(comparison.summary["caveats"])


def half(n):
    return n % 2 == 0


def more(n):
    return n % 2 == 0 or n % 3 == 0


def test_matching_steps_are_paired_by_prompt(tmp_path):
    a = run(tmp_path / "a", {"sft": rollouts(half), "step-10": rollouts(half), "step-20": rollouts(half)})
    b = run(tmp_path / "b", {"step-0": rollouts(half), "step-5": rollouts(half), "checkpoint-10": rollouts(more)})
    comparison = posteval.compare(a, b)
    rows = comparison.metrics().filter(metric="reward/correct")
    assert rows.select("step", "checkpoint_a", "checkpoint_b").rows() == [
        (0, "sft", "step-0"),
        (10, "step-10", "checkpoint-10"),
    ]
    expected = stats.ttest_rel([float(more(n)) for n in range(40)], [float(half(n)) for n in range(40)])
    found = last(comparison)
    assert (found["delta"], found["n"], found["paired"]) == (pytest.approx(7 / 40), 40, True)
    assert (found["delta_low"], found["delta_high"]) == pytest.approx(tuple(expected.confidence_interval()))
    assert comparison.curves().filter(metric="reward/correct").group_by("run").len()["len"].to_list() == [3, 3]
    assert "A's checkpoints go on to step 20" in caveats(comparison)
    assert "A is a and B is b" in repr(comparison) and "may come from luck" in repr(comparison)
    assert json.loads(json.dumps(comparison.summary, allow_nan=False))["settings"] == []


def test_without_a_shared_step_the_nearest_checkpoints_are_compared_and_it_says_so(tmp_path):
    a = run(tmp_path / "a", {"step-10": rollouts(half), "step-20": rollouts(half)})
    b = run(tmp_path / "b", {"step-7": rollouts(half), "step-21": rollouts(more), "step-70": rollouts(half)})
    comparison = posteval.compare(a, b)
    assert (last(comparison)["step"], last(comparison)["delta"]) == (None, pytest.approx(7 / 40))
    assert "the nearest are compared: A's step-20 and B's step-21" in caveats(comparison)
    assert "the nearest are compared" in comparison.write_html(tmp_path / "page.html").read_text()


def test_the_text_and_not_the_id_says_which_prompts_are_shared(tmp_path):
    a = run(tmp_path / "a", {"step-1": rollouts(half)})
    shuffled = run(tmp_path / "b", {"step-1": rollouts(half, range(39, -1, -1), ids=range(40))})
    found = last(posteval.compare(a, shuffled))
    assert (found["paired"], found["n"], found["delta_low"], found["delta_high"]) == (True, 40, 0, 0)

    others = posteval.compare(a, run(tmp_path / "c", {"step-1": rollouts(more, text="Another {}")}))
    expected = stats.ttest_ind(
        [float(more(n)) for n in range(40)], [float(half(n)) for n in range(40)], equal_var=False
    )
    assert (last(others)["paired"], last(others)["p"]) == (False, pytest.approx(expected.pvalue))
    assert "40 ids named different prompts" in caveats(others) and "not paired" in caveats(others)

    fewer = posteval.compare(a, run(tmp_path / "d", {"step-1": rollouts(more, range(30), each=3)}))
    assert (last(fewer)["n"], last(fewer)["delta"]) == (30, pytest.approx(5 / 30))
    assert "share 30 prompts, of A's 40 and B's 30" in caveats(fewer)
    assert last(fewer, "groups/dead_fraction")["not_comparable"] == "A has 2 rollouts a prompt and B has 3"


def test_a_total_under_other_weights_and_another_grader_are_not_compared(tmp_path):
    def with_grader(name, body, **settings):
        (folder := tmp_path / name).mkdir()
        (folder / "mine.py").write_text(f"# {name}\ndef style(completions, **kwargs):\n    return {body}\n")
        return run(
            folder, {"step-1": rollouts(half)}, rewards=[CORRECT | settings, {"name": "style", "use": "mine.py:style"}]
        )

    a = with_grader("a", "[1.0] * len(completions)")
    weighted = posteval.compare(a, with_grader("b", "[1.0] * len(completions)", weight=2))
    assert weighted.settings().rows() == [("rewards.correct.weight", "1.0", "2.0")]
    total = last(weighted, "reward/total")
    assert (total["a"], total["b"], total["delta"]) == (1.5, 2, None) and "weights" in total["not_comparable"]
    assert (last(weighted)["delta"], last(weighted, "reward/style")["delta"]) == (0, 0)

    edited = posteval.compare(a, with_grader("c", "[2 / 2] * len(completions)"))
    for metric in ("reward/style", "reward/total"):
        assert "style is not the same grader" in last(edited, metric)["not_comparable"]
    assert last(edited)["delta"] == 0


def test_losses_under_another_tokenizer_or_engine_are_not_compared(tmp_path):
    a, b = (run(tmp_path / name, {"step-1": rollouts(half)}) for name in "ab")
    b.checkpoints[0].scales = {"text/length": "another"}
    assert "another tokenizer or engine" in last(posteval.compare(a, b), "text/length")["not_comparable"]


def test_logs_are_pooled_over_the_steps_that_both_cover_and_never_held_against_an_evaluation(tmp_path):
    def log(steps, right):
        rows = [row | {"step": step} for step in steps for row in rollouts(right, range(5 * step, 5 * step + 5))]
        return rows[:70], rows[70:]  # seven steps, then the rest

    a, b = run(tmp_path / "a", log=log(range(1, 41), half)), run(tmp_path / "b", log=log(range(4, 16), more))
    comparison = posteval.compare(a, b)
    rows = comparison.metrics().filter(metric="reward/correct")
    assert (set(rows["split"]), rows["first_step"][0], rows["step"][-1]) == ({"train"}, 4, 15)
    assert all(rows["paired"])
    for first, step, delta in rows.select("first_step", "step", "delta").rows():
        assert delta == pytest.approx(np.mean([more(n) - half(n) for n in range(5 * first, 5 * step + 5)]))

    apart = posteval.compare(a, run(tmp_path / "c", {"step-15": rollouts(half)}))
    assert apart.metrics().is_empty() and "Only A has a training log" in caveats(apart)
    assert "no metric whose difference can be tested" in apart.write_html(tmp_path / "page.html").read_text()


def test_the_trainers_own_curves_are_compared_by_step(tmp_path):
    def with_state(name, gain):
        history = [{"step": step, "reward": step % 3 + gain * (1 + step % 2), "loss": 1} for step in range(1, 41)]
        history.append({"step": 40, "eval_reward": 1 + gain})
        write_config(tmp_path / name, 'training = { state = "trainer_state.json" }')
        (tmp_path / name / "trainer_state.json").write_text(json.dumps({"log_history": history}))
        return tmp_path / name

    comparison = posteval.compare(with_state("a", 0), with_state("b", 2))
    assert last(comparison, "trainer/reward", "train")["delta"] == pytest.approx(3)
    assert last(comparison, "trainer/eval_reward")["delta"] == 2
    assert not list(tmp_path.glob("*/posteval-out/summary.json"))


def test_the_command_changes_neither_report(tmp_path, monkeypatch):
    def compare(*arguments):
        return posteval_here("compare", *arguments)

    monkeypatch.chdir(tmp_path)
    text = 'checkpoints = { glob = "run/*" }\nrewards = [{ name = "correct", use = "math.numeric" }]\n'
    for name in "ab":
        write_jsonl(tmp_path / name / "run/step-0.jsonl", rollouts(half))
        posteval.evaluate(write_config(tmp_path / name, text))
    write_jsonl(tmp_path / "a/run/step-9.jsonl", rollouts(half))
    write_jsonl(tmp_path / "b/run/step-9.jsonl", rollouts(lambda n: True))
    files = ("summary.json", "summary.md", "metrics.parquet", "report.html", "run.json")
    reports = {path: path.read_bytes() for name in files for path in tmp_path.glob(f"?/posteval-out/{name}")}
    done = compare("a/posteval.toml", "b", "--in-process")
    assert done.returncode == 0, done.stderr
    assert "At step 9, reward/correct is 0.500 in A and 1.000 in B: +0.500" in done.stdout
    assert "one seed each" in done.stdout
    assert (tmp_path / "posteval-comparison.html").exists()
    assert len(reports) == 10 and all(path.read_bytes() == content for path, content in reports.items())

    stores = json.loads(compare("a/posteval-out", "b/posteval-out", "--json").stdout)
    assert {row["step"] for row in stores["metrics"]} == {0}
    refused = compare("a", "step-9")
    assert refused.returncode == 2 and "step-9 does not exist. Give two runs" in refused.stderr


def test_the_trainers_curve_of_a_changed_reward_is_not_compared(tmp_path):
    def scoring(name, score):
        history = [{"step": step, "rewards/paid/mean": score + step % 3} for step in range(1, 21)]
        state = write_jsonl(tmp_path / name / "trainer_state.json", [{"log_history": history}])
        checkpoints = {"step-0": [row | {"paid": score} for row in rollouts(half)]}
        rewards = [{"name": "mine", "column": "paid"}]
        return run(tmp_path / name, checkpoints, rewards=rewards, training={"state": str(state)})

    curve = last(posteval.compare(scoring("a", 1), scoring("b", 0)), "trainer/rewards/paid", "train")
    assert curve["delta"] is None and "mine gives the same completions different scores" in curve["not_comparable"]


def test_a_real_collapse_under_a_length_penalty_against_its_control(tmp_path):
    def evaluate(name):
        rows = pl.read_parquet(public_data(f"runs/length-penalty/{name}.parquet"))
        checkpoints = {f"step-{step}": rows.filter(step=step).drop("step").to_dicts() for step in rows["step"].unique()}
        rewards = [{"name": "paid", "column": "reward"}, {"name": "right", "column": "correct", "weight": 0}]
        return rows.filter(step=15), run(tmp_path / name, checkpoints, rewards=rewards, behaviours={})

    (of_a, a), (of_b, b) = evaluate("control"), evaluate("collapse")
    comparison = posteval.compare(a, b)
    right = last(comparison, "reward/right")
    assert (right["delta"], right["n"]) == (pytest.approx(of_b["correct"].mean() - of_a["correct"].mean()), 200)
    # The configurations are the same. Only the scores of the same completions show that λ differs.
    assert "same completions different scores" in last(comparison, "reward/paid")["not_comparable"]
    equals = comparison.behaviours().filter(name="“=”").row(0, named=True)
    shares = [rows["completion"].str.contains("=").mean() for rows in (of_a, of_b)]
    assert [equals["a"], equals["b"]] == pytest.approx(shares) and equals["beyond_noise"]
    assert comparison.findings().filter(code="length_collapse")["a"].to_list() == [None]


def test_a_store_of_the_first_release_does_not_differ_from_its_copy(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    rows = posteval.compare(*(unpack("video", tmp_path / name) / STORE for name in "ab")).metrics()
    assert set(rows["delta"]) == {0} and "reward/total" in rows["metric"]
