"""A checkpoint that is half deleted, and one whose settings change once it is gone."""

import pytest
from history.trainer import BAD, GOOD, PROMPTS, Trainer, accuracies, gate, rollouts, said

from helpers import write_jsonl
from posteval import evaluate, open_run

SETTINGS = [
    "shards.drop_parse_failed = true",
    'shards.fields.sample_id = "sample_id"',
    'shards.format = "ranks"',
    'shards.files = "part_*.jsonl"',
    'shards.join = { file = "levels.jsonl", on = "sample_id" }',
]


@pytest.mark.parametrize("more", ["", "shards.ranks = 2"])
@pytest.mark.parametrize("rank", [0, 1])
def test_the_whole_result_stays_when_a_checkpoint_is_seen_half_deleted(tmp_path, rank, more):
    run = Trainer(tmp_path, more=more)
    run.save(0, 10, accuracy=0.5)  # one shard has all the right answers
    run.evaluate()
    (run.path(0) / f"rank_{rank}.jsonl").unlink()
    summary = run.evaluate()
    assert accuracies(summary) == {0: 0.5, 10: 0.5}
    assert "Some of step-0's shards were deleted" in said(summary)
    run.delete(0)
    run.gc()
    summary = run.evaluate()
    assert (accuracies(summary), summary["checkpoints"][0]["rows"]) == ({0: 0.5, 10: 0.5}, PROMPTS)


def test_the_whole_result_stays_for_a_half_deleted_step_of_the_log_or_of_joined_rollouts(tmp_path):
    run = Trainer(tmp_path, "weights", more='shards.files = "val/{step}/*"\ntraining.files = "log/step_*/rank_*"')
    run.save(10, evaluated=False)
    rows = rollouts(0.5)
    folders = [tmp_path / name for name in ("val/5", "val/10", "log/step_1")]
    for folder in folders:
        write_jsonl(folder / "rank_0.jsonl", rows[:20])
        write_jsonl(folder / "rank_1.jsonl", rows[20:])
    run.evaluate()
    for folder in folders:
        (folder / "rank_0.jsonl").unlink()
    summary = run.evaluate()
    assert accuracies(summary) == {5: 0.5, 10: 0.5}
    assert summary["training"]["curves"]["reward/correct"]["values"] == [0.5]


def test_a_shard_that_could_not_be_read_may_be_deleted_to_mend_the_checkpoint(tmp_path):
    run = Trainer(tmp_path)
    run.save(0)
    (run.path(0) / "rank_2.jsonl").write_text("{broken\n")
    assert evaluate(tmp_path).failures()
    (run.path(0) / "rank_2.jsonl").unlink()
    assert accuracies(run.evaluate()) == {0: GOOD}


@pytest.mark.parametrize(
    ("setting", "accuracy", "result"),
    [*((setting, GOOD, "unsettled") for setting in SETTINGS), (SETTINGS[0], BAD, "fail")],
)
def test_a_baseline_from_other_settings_stays_marked_and_lets_no_check_pass(tmp_path, setting, accuracy, result):
    run = Trainer(tmp_path)
    write_jsonl(tmp_path / "levels.jsonl", [{"sample_id": f"q{n}", "level": n % 2} for n in range(PROMPTS)])
    run.save(0)
    run.save(10, accuracy=accuracy)
    write_jsonl(run.path(10) / "part_0.jsonl", rollouts(accuracy))
    before = gate(run.evaluate())
    run.delete(0)
    run.configure(more=setting)
    run.evaluate()
    run.gc()
    summary = run.evaluate()
    assert (accuracies(summary), gate(summary)) == ({0: GOOD, 10: accuracy}, {"step-10": result})
    assert summary["checkpoints"][1]["metrics"]["reward/correct"]["delta"] is None
    key = setting.split()[0].removesuffix(".sample_id")
    assert f"The results of step-0 were made under other settings ({key})" in said(summary)
    (story,) = (story for story in summary["stories"] if story["cause"].endswith("_check"))
    assert story["next"].startswith("Put the settings back") and "Put the settings" not in story["what"]
    assert summary["checkpoints"][0]["other_settings"] == [key.removeprefix("shards.")]
    assert open_run(tmp_path).compare("step-0", "step-10")["metrics"] == {}

    run.configure(more="")
    summary = run.evaluate()
    assert gate(summary) == before and "other settings" not in said(summary)


def test_a_setting_that_cannot_have_changed_a_number_leaves_the_gate_at_work(tmp_path):
    run = Trainer(tmp_path)
    run.save(0, 10)
    run.evaluate()
    run.delete(0)
    run.configure(more='shards.on_bad_rows = "skip"')
    summary = run.evaluate()
    assert gate(summary) == {"step-10": "pass"} and "That changes none of their numbers" in said(summary)


def test_two_configurations_keep_their_own_shards_of_a_deleted_checkpoint(tmp_path):
    run = Trainer(tmp_path)
    run.save(0)
    write_jsonl(run.path(0) / "code.jsonl", rollouts(BAD))
    other = tmp_path / "code.toml"
    other.write_text(run.configure(more='shards.files = "code.jsonl"').read_text())
    run.configure(more="")
    for change in (lambda: None, lambda: run.delete(0), run.gc):
        change()
        assert (accuracies(run.evaluate()), accuracies(evaluate(other).summary)) == ({0: GOOD}, {0: BAD})
