"""Training is resumed from an earlier step. What it left behind takes no part, and nothing else is taken for that."""

import json
import os
import shutil

import pytest
from history.trainer import BAD, GOOD, Trainer, abandoned, accuracies, gate, rollouts, said
from operations.support import posteval_here

from helpers import write_jsonl
from posteval import InputError, evaluate, open_run
from posteval.core.engine.announcements import CHECK_FAILED, news
from posteval.core.engine.in_process import run_in_process
from posteval.core.engine.requests import Request
from posteval.core.engine.sweep import begin_sweep
from posteval.core.store import Store

ANY_FILES = pytest.mark.parametrize("saves", [None, "weights", "state"])
BOTH_ENDS = {"step-20": "fail", "step-30": "pass"}


def seen_until_30(tmp_path, saves, **settings):
    run = Trainer(tmp_path / "a", saves, **settings)
    run.save(0, 10, 20, 30)
    assert gate(run.evaluate()) == {"step-30": "pass"}
    return run


@ANY_FILES
def test_the_deleted_branch_is_shown_as_abandoned_and_takes_no_part(tmp_path, saves):
    run = seen_until_30(tmp_path, saves)
    run.delete(20, 30)
    run.save(20, accuracy=BAD)
    summary = run.evaluate()
    assert (summary["verdict"], gate(summary)) == ("fail", {"step-20": "fail"})
    assert accuracies(summary) == {0: GOOD, 10: GOOD, 20: BAD}
    assert summary["recommended"]["name"] in ("step-0", "step-10")
    assert "step-30" not in json.dumps([summary[part] for part in ("findings", "recommended", "changes")])
    assert [(e["name"], e["metrics"]["reward/correct"]["value"]) for e in summary["abandoned"]] == [
        ("step-20", pytest.approx(GOOD)),
        ("step-30", pytest.approx(GOOD)),
    ]
    for report in ("report.html", "summary.md"):
        assert "leave out what it abandoned" in (run.folder / "out" / report).read_text()

    run.gc()
    run.save(30, accuracy=0.8)
    summary = run.evaluate()
    assert (accuracies(summary), abandoned(summary)) == ({0: GOOD, 10: GOOD, 20: BAD, 30: 0.8}, [20, 30])
    assert [old.value("reward/correct") for old in open_run(run.folder).abandoned] == pytest.approx([GOOD, GOOD])


@pytest.mark.parametrize("saves", ["weights", "state"])
def test_the_old_step_30_is_abandoned_though_it_is_left_on_disk(tmp_path, saves):
    run = seen_until_30(tmp_path, saves)
    run.save(20, accuracy=BAD)
    summary = run.evaluate()
    assert (gate(summary), abandoned(summary)) == ({"step-20": "fail"}, [20, 30])
    with pytest.raises(InputError, match="step-30 was abandoned when training resumed"):
        evaluate(run.folder, "step-30")

    run.roll_out(30)  # evaluating it again doesn't bring it back, nor does a copy, nor training past it
    run.move(tmp_path / "b", copy=True)
    assert gate(run.evaluate()) == {"step-20": "fail"}
    run.save(40)
    assert accuracies(run.evaluate()) == {0: GOOD, 10: GOOD, 20: BAD, 40: GOOD}


@ANY_FILES
def test_a_resumed_run_that_saves_at_other_steps(tmp_path, saves):
    run = seen_until_30(tmp_path, saves)
    run.delete(20, 30)
    run.save(15, accuracy=BAD)
    summary = run.evaluate()
    assert (gate(summary), abandoned(summary)) == ({"step-15": "fail"}, [20, 30])


def test_the_trainers_state_shows_a_branch_that_a_later_step_has_passed(tmp_path):
    run = seen_until_30(tmp_path, "state")
    run.log_history = [entry for entry in run.log_history if entry["step"] <= 10]
    run.save(40, accuracy=BAD)
    assert accuracies(run.evaluate()) == {0: GOOD, 10: GOOD, 40: BAD}


@pytest.mark.parametrize("order", [(0, 10, 30, 20), (0, 10, 20, 30), (30, 20, 10, 0)])
def test_the_trainers_state_shows_a_branch_at_first_sight_whatever_the_times(tmp_path, order):
    run = Trainer(tmp_path, "state")
    run.save(0, 10, 20, 30)
    run.save(20, accuracy=BAD)
    run.written_in_order(*order)
    summary = run.evaluate()
    assert (gate(summary), abandoned(summary)) == ({"step-20": "fail"}, [30])


@pytest.mark.parametrize(("saves", "expected"), [(None, {}), ("state", {}), ("weights", {"step-20": "fail"})])
def test_times_alone_abandon_nothing_and_only_those_of_weights_raise_a_doubt(tmp_path, saves, expected):
    run = Trainer(tmp_path, saves)
    for step in (0, 10, 20, 30):
        run.save(step, accuracy=BAD if step == 20 else GOOD)
    run.written_in_order(10, 30, 0, 20)
    summary = run.evaluate()
    assert (gate(summary), abandoned(summary)) == (expected | {"step-30": "pass"}, [])


@ANY_FILES
def test_pruning_a_late_evaluation_and_a_copy_are_no_branch(tmp_path, saves):
    run = Trainer(tmp_path / "a", saves)
    run.save(0, 10)
    run.save(20, evaluated=False)
    run.save(30)
    if not saves:
        run.delete(20)
    run.evaluate()
    run.delete(0, 10)
    run.roll_out(20, BAD)
    expected = ({0: GOOD, 10: GOOD, 20: BAD, 30: GOOD}, {"step-30": "pass"}, [])
    summary = run.evaluate()
    assert (accuracies(summary), gate(summary), abandoned(summary)) == expected
    run.move(tmp_path / "b", copy=True)
    run.written_in_order(30, 20)
    summary = run.evaluate()
    assert (accuracies(summary), gate(summary), abandoned(summary)) == expected


@pytest.mark.parametrize("saves", ["weights", "state"])
def test_the_same_weights_evaluated_again_are_no_branch_even_if_the_later_ones_are_deleted(tmp_path, saves):
    run = seen_until_30(tmp_path, saves)
    run.delete(30)
    run.roll_out(20, BAD)
    summary = run.evaluate()
    assert (accuracies(summary)[20], gate(summary), abandoned(summary)) == (BAD, {"step-30": "pass"}, [])


def test_a_shard_that_grows_or_is_mended_is_no_branch(tmp_path):
    run = Trainer(tmp_path)
    run.save(0, 10, 20, 30)
    grows, broken = (run.path(step) / "rank_0.jsonl" for step in (10, 20))
    whole = {file: file.read_text() for file in (grows, broken)}
    grows.write_text(whole[grows].splitlines(keepends=True)[0])
    broken.write_text("{broken\n" + whole[broken])
    run.evaluate()
    for file, text in whole.items():
        file.write_text(text)
    assert gate(run.evaluate()) == {"step-30": "pass"}


def test_where_the_files_cannot_tell_the_gate_judges_both_ends_until_the_trainer_settles_it(tmp_path):
    run = seen_until_30(tmp_path, None)
    run.save(20, accuracy=BAD)
    for summary in (run.evaluate(), run.evaluate()):
        assert (summary["verdict"], gate(summary), abandoned(summary)) == ("fail", BOTH_ENDS, [])
        assert "The files don't show" in said(summary) and "both possible last" in summary["checks"][0]["message"]
    run.save(30)
    assert gate(run.evaluate()) == {"step-30": "pass"}


@pytest.mark.parametrize(("name", "code", "left"), [("step-20", 1, [30]), ("step-30", 0, [])])
def test_the_user_can_say_which_end_it_is(tmp_path, name, code, left):
    run = seen_until_30(tmp_path, None)
    run.save(20, accuracy=BAD)
    assert posteval_here("latest", run.folder, name).returncode == 0
    done = posteval_here("run", run.folder, "--in-process")
    summary = open_run(run.folder).summary
    assert (done.returncode, list(gate(summary)), abandoned(summary)) == (code, [name], left)
    assert ("leave out what it abandoned" in done.stdout) == bool(left)


def test_a_final_checkpoint_from_before_the_training_went_on_is_not_the_only_end(tmp_path):
    run = Trainer(tmp_path, glob="run/*")
    run.save(0, 10)
    write_jsonl(tmp_path / "run" / "final" / "rank_0.jsonl", rollouts(GOOD))
    run.evaluate()
    run.save(20, accuracy=BAD)
    assert gate(run.evaluate()) == {"step-20": "fail", "final": "pass"}


def test_old_rollouts_do_not_pass_for_those_of_new_weights(tmp_path):
    run = seen_until_30(tmp_path, "weights")
    run.save(20, evaluated=False)
    ((name, error),) = evaluate(run.folder).failures()
    assert name == "step-20" and "is from before step-20 was saved again" in error
    run.roll_out(20, BAD)
    assert gate(run.evaluate()) == {"step-20": "fail"}


def test_putting_the_old_checkpoint_back_brings_its_branch_back(tmp_path):
    run = seen_until_30(tmp_path, "weights")
    shutil.copytree(run.path(20), tmp_path / "backup")
    run.save(20, accuracy=BAD)
    run.evaluate()
    shutil.copytree(tmp_path / "backup", run.path(20), dirs_exist_ok=True)
    summary = run.evaluate()
    assert (gate(summary), abandoned(summary), accuracies(summary)[20]) == ({"step-30": "pass"}, [], GOOD)


def test_a_step_that_is_saved_again_in_another_folder(tmp_path):
    run = seen_until_30(tmp_path, "weights", glob="**/step-*")
    run.delete(20, 30)
    run.save(20, accuracy=BAD)
    (run.folder / "resumed").mkdir()
    run.path(20).rename(run.folder / "resumed" / "step-20")
    for summary in (run.evaluate(), run.evaluate()):
        assert (gate(summary), abandoned(summary)) == ({"step-20": "fail"}, [20, 30])


def test_verls_tracker_shows_the_branch_with_the_rollouts_that_are_joined_by_step(tmp_path):
    run = Trainer(tmp_path, glob="run/global_step_*/actor", more='shards.files = "val/{step}.jsonl"')

    def train(step, accuracy):
        write_jsonl(tmp_path / "val" / f"{step}.jsonl", rollouts(accuracy))
        if step and step % 10 == 0:
            if accuracy == BAD:  # verl validates a step before it saves it, and a schedule may look in between
                run.evaluate()
            write_jsonl(tmp_path / f"run/global_step_{step}/actor/model_world_size_1_rank_0.pt", rollouts(0))
            (tmp_path / "run" / "latest_checkpointed_iteration.txt").write_text(str(step))

    for step in range(0, 40, 5):
        train(step, GOOD)
    assert gate(run.evaluate()) == {"step-35": "pass"}
    shutil.rmtree(tmp_path / "run" / "global_step_10")
    train(15, GOOD)
    train(20, BAD)
    summary = run.evaluate()
    assert accuracies(summary) == {0: GOOD, 5: GOOD, 10: GOOD, 15: GOOD, 20: BAD}
    assert gate(summary) == {"global_step_20": "fail"}

    run.configure(store="another")
    assert gate(run.evaluate()) == {"global_step_20": "fail"}


def test_a_slow_sweep_from_before_the_resume_does_not_undo_it(tmp_path):
    run = Trainer(tmp_path, "weights")
    run.save(0, 10, 20, 30)
    slow = begin_sweep(tmp_path)
    for job in slow.backlog.jobs:
        slow.backlog.plan.store.make(job)
    run.save(20, accuracy=BAD)
    run.evaluate()
    slow.finish()
    assert gate(run.evaluate()) == {"step-20": "fail"}


def test_a_schedule_waits_for_the_new_checkpoint_and_announces_its_failure_again(tmp_path):
    run = Trainer(tmp_path, "weights", more="execution.quiet_seconds = 0")

    def tick():
        summary = run_in_process(begin_sweep(tmp_path, Request(scheduled=True))).summary
        return [item.checkpoints for item in news(Store(str(tmp_path / "out")), summary) if item.event == CHECK_FAILED]

    run.save(0, 10)
    run.save(20, accuracy=BAD)
    assert (tick(), tick()) == ([("step-20",)], [])
    run.delete(20)
    run.save(20, evaluated=False)
    assert tick() == []
    run.roll_out(20, BAD)
    assert (tick(), tick()) == ([("step-20",)], [])


def log_steps(folder, steps, accuracy, start=None):
    for step in steps:
        file = write_jsonl(folder / "log" / f"{step:03}.jsonl", rollouts(accuracy))
        if start is not None:
            os.utime(file, (start + 10 * step,) * 2)


def logged(folder, **more):
    config = {
        "folder": folder,
        "training": {"files": "log/*.jsonl", **more},
        "rewards": [{"name": "r", "column": "score"}],
    }
    curve = evaluate(config | {"behaviours": {"enabled": False}}).summary["training"]["curves"]["reward/r"]
    return dict(zip(curve["steps"], (round(value, 9) for value in curve["values"]), strict=True))


@pytest.mark.parametrize("was_seen", [True, False])
def test_the_logs_abandoned_steps_are_not_pooled_with_the_new_ones(tmp_path, was_seen):
    log_steps(tmp_path, range(1, 9), GOOD, start=1e9)
    if was_seen:
        logged(tmp_path)
    log_steps(tmp_path, (3, 4), BAD, start=2e9 if not was_seen else None)
    assert logged(tmp_path) == logged(tmp_path) == {1: GOOD, 2: GOOD, 3: BAD, 4: BAD}
    log_steps(tmp_path, (5,), BAD, start=2e9 if not was_seen else None)
    assert logged(tmp_path) == {1: GOOD, 2: GOOD, 3: BAD, 4: BAD, 5: BAD}
    assert len(logged(tmp_path, keep_all_files=True)) == 8


@pytest.mark.parametrize(
    ("later_steps", "expected"),
    [
        ((3, 4), {1: GOOD, 2: GOOD, 3: BAD, 4: BAD}),
        (range(1, 7), dict.fromkeys(range(1, 7), 0.5)),  # another rank's rows
        ((5,), dict.fromkeys(range(1, 7), GOOD) | {5: 0.5}),  # a worker that was late
    ],
)
def test_a_log_in_one_file_that_goes_back(tmp_path, later_steps, expected):
    rows = [row for step in range(1, 7) for row in rollouts(GOOD, step=step)]
    write_jsonl(tmp_path / "log" / "all.jsonl", rows + [r for step in later_steps for r in rollouts(BAD, step=step)])
    assert logged(tmp_path) == expected


def test_a_log_that_is_edited_or_copied_loses_no_step(tmp_path):
    log_steps(tmp_path, range(1, 7), GOOD)
    logged(tmp_path)
    log_steps(tmp_path, (2,), BAD)
    assert len(logged(tmp_path)) == 6
    log_steps(tmp_path, (4, 2, 6, 1, 5, 3), BAD)
    assert logged(tmp_path) == dict.fromkeys(range(1, 7), BAD)


@pytest.mark.parametrize("with_checkpoints", [True, False])
def test_the_trainers_curves_are_those_of_the_live_branch(tmp_path, with_checkpoints):
    run = Trainer(tmp_path, "state", more='training.state = "run/step-*/trainer_state.json"')
    run.save(10, 20, 30)
    run.save(20)
    run.written_in_order(10, 30, 20)
    config = tmp_path if with_checkpoints else {"folder": tmp_path, "training": {"state": "run/*/trainer_state.json"}}
    curve = evaluate(config).summary["training"]["trainer_curves"]["trainer/loss"]
    assert curve["values"] == [entry["loss"] for entry in run.log_history]
