"""The baseline stays what it was, through deletions and wherever the run goes."""

import json
import shutil

import pytest
from history.trainer import BAD, GOOD, Trainer, accuracies, gate, rollouts, said
from release.stores import unpack

from helpers import write_jsonl
from posteval import InputError, evaluate

FAILS = ("step-0", {"step-20": "fail"}, {0: GOOD, 10: BAD, 20: BAD})


def outcome(summary):
    return summary["baseline"], gate(summary), accuracies(summary)


def without_its_baseline(folder, **settings):
    """Against step 10, step 20 would pass."""
    run = Trainer(folder, **settings)
    run.save(0)
    run.save(10, 20, accuracy=BAD)
    run.evaluate()
    run.delete(0)
    return run


@pytest.mark.parametrize("pattern", ["run/step-*", "**/step-*", "run/**/step-*"])
def test_a_deleted_baseline_stays_the_baseline(tmp_path, pattern):
    run = without_its_baseline(tmp_path, glob=pattern)
    assert outcome(run.evaluate()) == FAILS
    run.configure(glob="r*/step-*")
    assert outcome(run.evaluate()) == FAILS


def test_a_baseline_whose_record_is_lost_too_is_not_replaced_in_silence(tmp_path):
    run = without_its_baseline(tmp_path)
    next((tmp_path / "out" / "checkpoints").glob("step-0-*")).unlink()
    with pytest.raises(InputError, match="The baseline, step-0, is deleted"):
        run.evaluate()
    run.configure(checkpoints='baseline = "step-10"')
    assert gate(run.evaluate()) == {"step-20": "pass"}


def test_a_record_that_the_first_release_took_for_a_checkpoint_is_ignored(tmp_path):
    run = without_its_baseline(tmp_path, glob="**/step-*")
    file = next((tmp_path / "out" / "checkpoints").glob("step-20-*"))
    record = json.loads(file.read_text())
    record["checkpoint"] |= {"name": file.stem, "url": str(file), "is_file": True}
    file.with_stem(f"{file.stem}-0a1b2c3d").write_text(json.dumps(record))
    assert [entry["name"] for entry in run.evaluate()["checkpoints"]] == ["step-0", "step-10", "step-20"]


def test_an_earlier_step_that_comes_late_is_the_baseline_only_if_the_user_says_so(tmp_path):
    run = Trainer(tmp_path)
    run.save(10)
    run.save(20, accuracy=BAD)
    run.evaluate()
    run.save(0, accuracy=BAD)
    summary = run.evaluate()
    assert (summary["baseline"], gate(summary)) == ("step-10", {"step-20": "fail"})
    assert "To measure against step-0, name it in checkpoints.baseline" in said(summary)
    run.configure(glob="run/**/step-*")
    assert run.evaluate()["baseline"] == "step-10"
    run.configure(checkpoints='baseline = "step-0"')
    assert gate(run.evaluate()) == {"step-20": "pass"}


def test_a_late_evaluation_does_not_replace_the_stand_in_for_a_baseline_without_rollouts(tmp_path):
    run = Trainer(tmp_path, "weights", more='shards.files = "val/{step}.jsonl"')
    run.save(0, 10, 20, 30, evaluated=False)
    for step, accuracy in ((20, GOOD), (30, BAD), (10, BAD)):
        write_jsonl(tmp_path / "val" / f"{step}.jsonl", rollouts(accuracy))
        summary = run.evaluate()
    assert gate(summary) == {"step-30": "fail"}
    assert "step-20 was already the baseline when step-10 appeared" in said(summary)


def test_a_baseline_on_an_abandoned_branch_is_not_taken_for_the_latest(tmp_path):
    run = Trainer(tmp_path, "weights", checkpoints='baseline = "step-30"')
    run.save(10, 20, 30)
    run.evaluate()
    run.save(20, accuracy=BAD)
    summary = run.evaluate()
    assert (summary["baseline"], gate(summary)) == ("step-30", {"step-20": "fail"})
    assert "The baseline, step-30, was abandoned" in said(summary)


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("store", ["out", "../shared"])
def test_the_history_moves_with_the_folder_and_back(tmp_path, store, copy):
    run = without_its_baseline(tmp_path / "a", store=store, more='training.files = "log/*.jsonl"')
    for step in (1, 2):
        write_jsonl(run.folder / "log" / f"{step}.jsonl", rollouts(GOOD))
    run.evaluate()
    (run.folder / "log" / "1.jsonl").unlink()
    run.move(tmp_path / "b[1]", copy)
    run.gc()
    summary = run.evaluate()
    assert outcome(summary) == FAILS
    assert summary["training"]["curves"]["reward/correct"]["steps"] == [1, 2]
    if copy:
        assert outcome(evaluate(tmp_path / "a").summary) == FAILS
    else:
        run.save(30, accuracy=BAD)
        run.evaluate()
        run.delete(10, 30)
        run.move(tmp_path / "a")
        assert accuracies(run.evaluate()) == FAILS[2] | {30: BAD}


def test_the_history_follows_checkpoints_that_are_moved_away_from_the_configuration(tmp_path):
    run = without_its_baseline(tmp_path)
    (tmp_path / "run").rename(tmp_path / "archive")
    run.configure(glob="archive/step-*")
    assert outcome(run.evaluate()) == FAILS


def test_a_moved_run_is_known_by_its_name_once_all_that_the_store_saw_is_pruned(tmp_path):
    run = without_its_baseline(tmp_path / "a", store="../shared")
    run.move(tmp_path / "b")
    run.delete(10, 20)
    run.save(30, accuracy=BAD)
    summary = run.evaluate()
    assert (summary["baseline"], gate(summary)) == ("step-0", {"step-30": "fail"})
    assert f"seems to continue the one that was in {tmp_path}/a/run" in said(summary)


@pytest.mark.parametrize("is_deleted", [False, True])
def test_another_run_from_the_same_model_takes_over_nothing(tmp_path, is_deleted):
    first, second = (Trainer(tmp_path / name, store="../shared") for name in "ab")
    first.save(0, 10, 20)
    first.evaluate()
    shutil.copytree(first.path(0), second.path(0))
    if is_deleted:
        shutil.rmtree(first.folder)
    assert accuracies(second.evaluate()) == {0: GOOD}
    second.save(10, accuracy=BAD)
    assert accuracies(second.evaluate()) == {0: GOOD, 10: BAD}


def test_a_store_of_the_first_release_moves_with_its_run(tmp_path):
    folder = unpack("video", tmp_path)
    shutil.rmtree(folder / "checkpoints" / "step-0")
    summary = evaluate(folder.rename(tmp_path / "moved")).summary
    assert (summary["baseline"], gate(summary)) == ("step-0", {"step-200": "fail"})
    assert "other settings" not in said(summary)
