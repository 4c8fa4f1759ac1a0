"""The training log: its steps, its windows, and that it never meets the evaluation in one number."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from typer.testing import CliRunner

from helpers import finding_codes, public_data, write_config, write_jsonl
from posteval import InputError, evaluate, open_run
from posteval.cli.main import app
from posteval.core.engine.requests import Request
from posteval.core.engine.sweep import plan_sweep
from posteval.core.results.windows import window_spans

REWARD = '[[rewards]]\nname = "r"\ncolumn = "r"\n'


def batch(step, scores, /, prompt="p{step}-{n}", **more):
    """A group of two for each score: one rollout earns it, and the other 0."""
    return [
        {"prompt": prompt.format(step=step, n=n), "completion": f"text {step}", "r": earned} | more
        for n, score in enumerate(scores)
        for earned in (float(score), 0.0)
    ]


def run_of(folder, files, more=""):
    return evaluate(write_config(folder, f"[training]\nfiles = {json.dumps(str(files))}\n{more}\n{REWARD}"))


def windows(run, metric="reward/r"):
    return {w["name"]: w["metrics"][metric]["value"] for w in run.summary["training"]["windows"] if w["prompts"]}


SCORES = np.random.default_rng(0).uniform(size=(7, 4))


def one_file(folder):
    write_jsonl(folder / "log.jsonl", [row for s, scores in enumerate(SCORES, 1) for row in batch(s, scores, step=s)])
    return "log.jsonl"


def a_file_a_step(folder):
    for step, scores in enumerate(SCORES, 1):
        write_jsonl(folder / "log" / f"{step}.jsonl", batch(step, scores))
    return "log/*.jsonl"


def a_folder_a_step_with_groups_across_ranks(folder):
    for step, scores in enumerate(SCORES, 1):
        for rank in (0, 1):
            write_jsonl(folder / "log" / f"step_{step}" / f"rank_{rank}.jsonl", batch(step, scores)[rank::2])
    return "log/step_*/rank_*.jsonl"


def a_spreadsheet(folder):
    pl.read_ndjson(folder / one_file(folder)).write_csv(folder / "log.csv", separator=";", include_bom=True)
    return "log.csv"


@pytest.mark.parametrize("layout", [one_file, a_file_a_step, a_folder_a_step_with_groups_across_ranks, a_spreadsheet])
def test_every_layout_gives_the_same_steps_and_windows(tmp_path, layout):
    run = run_of(tmp_path, layout(tmp_path))
    early, late = SCORES[:3].ravel() / 2, SCORES[3:].ravel() / 2
    assert windows(run) == pytest.approx({"steps 1–3": early.mean(), "steps 4–7": late.mean()})
    delta = run.summary["training"]["windows"][1]["metrics"]["reward/r"]["delta"]
    assert (delta["low"], delta["high"]) == pytest.approx(
        stats.ttest_ind(late, early, equal_var=False).confidence_interval()
    )
    curve = run.summary["training"]["curves"]["reward/r"]
    assert (curve["steps"], curve["values"]) == ([1, 2, 3, 4, 5, 6, 7], pytest.approx(SCORES.mean(axis=1) / 2))
    assert windows(run, "groups/dead_fraction") == {"steps 1–3": 0, "steps 4–7": 0}
    assert set(run.metrics()["split"]) == {"train"}
    assert (run.rollouts(2)["r"].sum(), len(run.rollouts("steps 4–7"))) == (pytest.approx(SCORES[1].sum()), 32)


def test_a_prompt_drawn_at_two_steps_is_two_groups_and_one_unit(tmp_path):
    rows = [
        {"step": s, "prompt": f"p{n}", "completion": "x", "r": s} for s in (1, 2) for n in range(5) for _ in range(2)
    ]
    run = run_of(tmp_path, write_jsonl(tmp_path / "log.jsonl", rows))
    (window,) = run.summary["training"]["windows"]
    assert (window["metrics"]["groups/dead_fraction"]["value"], window["metrics"]["reward/r"]["n"]) == (1, 5)
    assert not run.rollouts("steps 1–2")["advantage"].to_numpy().any()


def test_a_log_that_numbers_its_prompts_anew_in_each_step_still_has_many_prompts(tmp_path):
    rows = [row for step in range(10) for row in batch(step, [step], step=step, sample_id=0)]
    (window,) = run_of(tmp_path, write_jsonl(tmp_path / "log.jsonl", rows)).summary["training"]["windows"]
    assert window["prompts"] == 10


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.dictionaries(st.integers(0, 5000), st.integers(1, 80), min_size=1, max_size=300))
def test_windows_cover_every_step_once_with_enough_prompts(sizes):
    held = [[step for step in sorted(sizes) if first <= step <= last] for first, last in window_spans(sizes)]
    assert [step for steps in held for step in steps] == sorted(sizes)
    assert len(held) <= 50 and all(sum(map(sizes.get, steps)) >= min(10, sum(sizes.values())) for steps in held)


def test_training_and_evaluation_stay_apart_and_a_check_goes_by_the_evaluation(tmp_path):
    for step, trained, evaluated in ((1, 2.0, 0.2), (2, 0.0, 1.8)):
        write_jsonl(tmp_path / "train" / f"{step}.jsonl", batch(step, [trained] * 20))
        write_jsonl(tmp_path / "val" / f"{step}.jsonl", batch(step, [evaluated] * 20, prompt="v{n}"))
    check = '[[checks]]\nmetric = "reward/r"\nmax_drop = 0.1'
    run = run_of(tmp_path, "train/*.jsonl", f'[checkpoints]\nglob = "val/*.jsonl"\n{check}')
    rows = run.metrics().filter(metric="reward/r").select("split", "step", pl.col("value").round(9)).rows()
    assert rows == [("eval", 1, 0.1), ("eval", 2, 0.9), ("train", 1, 1.0), ("train", 2, 0.0)]
    assert [(c["split"], c["result"]) for c in run.summary["checks"]] == [("eval", "pass")]
    regression = run.findings().row(by_predicate=pl.col("code") == "regression", named=True)
    assert (regression["split"], regression["checkpoint"]) == ("train", "step 2")
    assert (run.summary["recommended"]["name"], run.summary["recommended"]["faults"]) == ("2", [])

    alone = run_of(tmp_path, "train/*.jsonl", check).summary
    assert ([(c["split"], c["result"]) for c in alone["checks"]], alone["verdict"]) == ([("train", "fail")], "fail")


def trl_log(folder, evaluated):
    """Twelve steps that score 0.5. An evaluation leaves its own prompts, which score 4, in that step's file."""
    (folder / "run" / "completions").mkdir(parents=True)
    for step in range(1, 13):
        rows = batch(step, [8] * 4, prompt="eval {n}") if step in evaluated else batch(step, [1] * 4)
        table = pl.DataFrame(rows).with_columns(step=step, advantage=pl.col("r").sign() * 2 - 1)
        table.write_parquet(folder / "run" / "completions" / f"completions_{step:05d}.parquet")
    return "run/completions/*.parquet"


@pytest.mark.parametrize(
    ("evaluated", "saved_until"),
    [((7,), 12), ((5, 10, 12), 6), ((5, 10, 12), None)],
    ids=["by the state", "past the last saved state", "with no state"],
)
def test_files_that_trls_evaluation_overwrote_are_left_out_and_named(tmp_path, evaluated, saved_until):
    files = trl_log(tmp_path, evaluated)
    if saved_until:
        entries = [{"step": step, "reward": 0.5} for step in range(1, saved_until + 1)]
        entries += [{"step": step, "eval_reward": 4.0} for step in evaluated if step <= saved_until]
        state = {"eval_steps": evaluated[0], "max_steps": 12, "log_history": entries}
        write_jsonl(tmp_path / "run" / f"checkpoint-{saved_until}" / "trainer_state.json", [state])
    run = run_of(tmp_path, files)
    assert set(windows(run).values()) == {0.5}
    assert run.summary["training"]["curves"]["reward/r"]["steps"] == [s for s in range(1, 13) if s not in evaluated]
    assert any(
        f" {', '.join(map(str, evaluated))}. The training rollouts" in n["message"] for n in run.summary["notes"]
    )
    with pytest.raises(InputError, match="no rollouts of step"):
        run.rollouts(evaluated[0])


def test_a_growing_log_costs_only_its_new_files_and_outlives_its_deletion(tmp_path):
    files = a_file_a_step(tmp_path)
    run_of(tmp_path, files)
    write_jsonl(tmp_path / "log" / "8.jsonl", batch(8, [1] * 4))
    assert {name for name in plan_sweep(tmp_path).backlog.by_checkpoint if name} == {"8.jsonl"}
    whole = windows(run_of(tmp_path, files))
    shutil.rmtree(tmp_path / "log")
    assert CliRunner().invoke(app, ["gc", str(tmp_path)]).exit_code == 0
    assert windows(run_of(tmp_path, files)) == whole == windows(open_run(tmp_path))


def test_a_log_with_no_steps_is_explained_and_the_evaluation_still_runs(tmp_path):
    write_jsonl(tmp_path / "val" / "1.jsonl", batch(1, [1] * 4))
    run = run_of(tmp_path, write_jsonl(tmp_path / "rank_3.jsonl", batch(1, [1])), '[checkpoints]\nglob = "val/*"')
    ((_, message),) = run.failures()
    assert f"{tmp_path}/rank_3.jsonl, row 1 has no step" in message and "fields = { step" in message
    assert (run.named("1").value("reward/r"), run.summary["verdict"]) == (0.5, "warn")


def test_a_log_that_is_not_there_is_a_mistake_except_to_a_schedule(tmp_path):
    with pytest.raises(InputError, match=r"training\.files: nothing matches"):
        run_of(tmp_path, "log/*.jsonl")
    assert plan_sweep(tmp_path, Request(scheduled=True)).finish().failures() == []


def test_a_whole_log_named_as_one_checkpoint_is_not_averaged_in_silence(tmp_path):
    run = evaluate(write_config(tmp_path, f'[checkpoints]\nglob = "{one_file(tmp_path)}"\n{REWARD}'))
    assert finding_codes(run.summary) == ["several_steps"]


@pytest.mark.slow
def test_trls_real_log(tmp_path):
    files = json.dumps(f"{public_data('trl-completions')}/*.parquet")
    config = f'[training]\nfiles = {files}\n[[rewards]]\nname = "r"\ncolumn = "correctness_reward"'
    run = evaluate(write_config(tmp_path, config))
    training = run.summary["training"]
    assert training["curves"]["reward/r"]["steps"] == list(range(1, 301))
    assert 6 * sum(training["curves"]["reward/r"]["values"]) == pytest.approx(929)
    assert run.summary["verdict"] == "pass"


@pytest.mark.slow
def test_the_public_logs_have_their_steps_groups_and_means(tmp_path):
    for file in sorted(public_data("runs").glob("*/*.parquet")):
        given = {"store": tmp_path, "training": {"files": file}}
        run = evaluate(given | {"rewards": [{"name": "r", "column": "reward"}]})
        rows = pl.read_parquet(file)
        steps, means = rows.group_by("step").agg(pl.col("reward").mean()).sort("step")
        curve = run.summary["training"]["curves"]["reward/r"]
        assert (curve["steps"], curve["values"]) == (steps.to_list(), pytest.approx(means.to_list()))
        assert run.log[0].artifacts["rollouts"].facts["prompts"] == rows.n_unique(["step", "prompt"])


def test_a_first_evaluation_after_the_last_save_is_left_out_as_a_precaution(tmp_path):
    files, state = trl_log(tmp_path, (8,)), {"eval_steps": 8, "log_history": [{"step": 6, "reward": 0.5}]}
    write_jsonl(tmp_path / "run" / "checkpoint-6" / "trainer_state.json", [state])
    run = run_of(tmp_path, files)
    assert set(windows(run).values()) == {0.5}
    assert any("step 8 is left out for now" in note["message"] for note in run.summary["notes"])


def test_a_check_on_the_trainers_curve_holds_while_the_log_runs_ahead_and_a_checkpoint_is_unfinished(tmp_path):
    write_jsonl(tmp_path / "log.jsonl", [row for step in range(1, 31) for row in batch(step, [1] * 10, step=step)])
    entries = [{"step": step, "kl": 5 + step % 2 / 10} for step in range(2, 25, 2)]
    write_jsonl(tmp_path / "state.json", [{"log_history": entries}])
    (tmp_path / "step-30").mkdir()
    more = (
        'state = "state.json"\n[checkpoints]\nglob = "step-*"\n[shards]\n[[checks]]\nmetric = "trainer/kl"\nmax = 0.5'
    )
    (check,) = run_of(tmp_path, "log.jsonl", more).summary["checks"]
    assert (check["result"], check["checkpoint"], check["split"]) == ("fail", "steps 14–24", "train")


@pytest.mark.parametrize(
    "name", ["{step}_0.jsonl", "0/{step}.jsonl", "2024/rollouts_{step}.jsonl", "{step}/rank_1.jsonl"]
)
def test_the_step_in_a_path_is_the_number_that_varies(tmp_path, name):
    for step in (10, 20):
        write_jsonl(tmp_path / "log" / name.format(step=step), batch(step, [1] * 10))
    assert list(windows(run_of(tmp_path, "log/**/*.jsonl"))) == ["step 10", "step 20"]


def test_a_log_that_mixes_the_splits_is_refused(tmp_path):
    write_jsonl(tmp_path / "log.jsonl", batch(1, [1], step=1, split="train") + batch(2, [1], step=1, split="eval"))
    assert "both training and evaluation" in run_of(tmp_path, "log.jsonl").failures()[0][1]
    for folder in ("train", "val"):
        write_jsonl(tmp_path / "run" / folder / "1.jsonl", batch(1, [1]))
    assert "matches val/1.jsonl" in run_of(tmp_path, "run/*/*.jsonl").failures()[0][1]


def test_steps_from_before_a_restart_and_a_renamed_file_do_not_count(tmp_path):
    for step in (1, 2, 3):
        write_jsonl(tmp_path / "log" / f"{step}.jsonl", batch(step, [2] * 10))
    run_of(tmp_path, "log/*.jsonl")
    (tmp_path / "log" / "3.jsonl").unlink()
    (tmp_path / "log" / "1.jsonl").rename(tmp_path / "log" / "old_1.jsonl")
    write_jsonl(tmp_path / "log" / "2.jsonl", batch(2, [0] * 10))
    run = run_of(tmp_path, "log/*.jsonl")
    assert (windows(run), len(run.rollouts(1))) == ({"step 1": 1, "step 2": 0}, 20)
    assert any("as after a restart" in note["message"] for note in run.summary["notes"])


def test_a_schedule_does_not_wait_for_shards_where_the_rewards_are_for_the_log(tmp_path):
    write_jsonl(tmp_path / "checkpoint-1" / "trainer_state.json", [{"log_history": []}])
    run_of(tmp_path, a_file_a_step(tmp_path), '[checkpoints]\nglob = "checkpoint-*"\n[execution]\nquiet_seconds = 0')
    assert plan_sweep(tmp_path, Request(scheduled=True)).planner.waiting == {}


def test_a_tool_that_is_no_longer_called_counts_as_0_in_both_splits(tmp_path):
    call = '<tool_call>{"name": "search", "arguments": {}}</tool_call>'
    for step, text in ((1, call), (2, "7")):
        write_jsonl(tmp_path / "log" / f"{step}.jsonl", batch(step, [1] * 10, prompt="p{n}", completion=text))
    calls = (
        run_of(tmp_path, "log/*.jsonl", '[checkpoints]\nglob = "log/*"').metrics().filter(metric="tool_calls/search")
    )
    assert calls["split", "value", "delta"].rows() == [
        ("eval", 1, None),
        ("eval", 0, -1),
        ("train", 1, None),
        ("train", 0, -1),
    ]


def test_the_log_has_its_own_token_limit(tmp_path):
    rows = [row | {"completion_tokens": 5 + n} for n, row in enumerate(batch(1, [1, 1, 1, 1]))]  # 5 to 12
    run = run_of(tmp_path, write_jsonl(tmp_path / "step_1.jsonl", rows), "max_tokens = 11")
    assert windows(run, "text/truncated_fraction") == {"step 1": 2 / 8}
