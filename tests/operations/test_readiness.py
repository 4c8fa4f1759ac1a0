"""A schedule waits for a checkpoint that the trainer is still writing, and takes it once it is whole."""

import os
import shutil
import time

import pytest

from helpers import write_jsonl
from posteval.core.engine.announcements import news
from posteval.core.engine.requests import Request
from posteval.core.engine.sweep import plan_sweep
from posteval.core.store import Store

AT_ONCE = "quiet_seconds = 0"


def waiting(run):
    sweep = plan_sweep(run.config, Request(scheduled=True))
    assert not sweep.planner.waiting.keys() & sweep.backlog.by_checkpoint.keys()
    return sweep.planner.waiting


def test_files_must_have_been_quiet_whatever_their_modification_time(run, monkeypatch):
    for file in run.save(0).iterdir():
        os.utime(file, (0, 0))  # as rsync leaves them
    run.configure(execution="quiet_seconds = 1000")
    assert waiting(run) == {"checkpoint-0": "its files changed within the last 1000 s"}
    later = time.time() + 1001
    monkeypatch.setattr(time, "time", lambda: later)
    assert not waiting(run)


def test_the_users_own_marker_needs_no_quiet(run):
    run.configure(execution='ready_file = "DONE"')
    folder = run.save(0)
    assert waiting(run) == {"checkpoint-0": "it has no DONE"}
    (folder / "DONE").touch()
    assert not waiting(run)


def test_the_hugging_face_trainer_writes_its_state_last(run):
    run.configure(execution=AT_ONCE)
    first = run.save(0, 10)
    (first / "training_args.bin").touch()
    assert waiting(run) == {"checkpoint-10": "it has no trainer_state.json"}
    (first / "trainer_state.json").write_text('{"global_step": 10, "log_hist')
    assert waiting(run) == {"checkpoint-10": "its trainer_state.json is cut short"}
    (first / "trainer_state.json").write_text('{"loss": NaN}')
    run.save(20)
    assert waiting(run) == {"checkpoint-20": "it has no trainer_state.json"}


def test_verl_notes_a_step_once_it_is_whole(run):
    run.configure(execution=AT_ONCE, glob="run/global_step_*")
    (run.save(5, name="global_step_{}") / "model_world_size_2_rank_0.pt").touch()
    assert list(waiting(run)) == ["global_step_5"]
    tracker = run.folder / "run" / "latest_checkpointed_iteration.txt"
    tracker.write_text("5")
    run.save(10, name="global_step_{}")
    assert waiting(run) == {"global_step_10": "latest_checkpointed_iteration.txt has not reached step 10"}
    tracker.write_text("10\n")
    assert not waiting(run)


@pytest.mark.parametrize(
    ("more", "ranks", "reason"),
    [
        ("", 0, "nothing in it matches 'rank_*.jsonl'"),
        ("[shards]\nranks = 2", 1, "it has 1 of its 2 shards"),
        ("", 1, "it has 1 of the 2 shards that checkpoint-0 has"),
    ],
)
def test_shards_that_come_late_are_waited_for_in_silence(run, more, ranks, reason):
    run.configure(more, AT_ONCE)
    run.save(0)
    (run.folder / "run/checkpoint-10").mkdir()
    run.save(10, ranks=ranks)
    assert waiting(run) == {"checkpoint-10": reason}
    summary = run.sweep(scheduled=True)
    assert run.statuses(summary) == {"checkpoint-0": "complete", "checkpoint-10": "pending"}
    assert summary["verdict"] == "pass"

    run.save(10)
    assert run.accuracy(run.sweep(scheduled=True)) == run.right


def test_rewards_that_only_judge_pairs_wait_for_no_shards(run):
    write_jsonl(run.folder / "pairs.jsonl", [{"prompt": "3 + 4?", "chosen": "7", "rejected": "8", "gt": "7"}])
    run.configure('[preference]\npairs = "pairs.jsonl"', AT_ONCE)
    for step in (0, 20):
        (run.folder / f"run/checkpoint-{step}").mkdir(parents=True)
    run.save(0, 20, ranks=0)
    assert not waiting(run)
    run.save(10)
    assert waiting(run) == {"checkpoint-20": "it has 0 of the 2 shards that checkpoint-10 has"}


def test_a_checkpoint_that_is_being_deleted_is_not_evaluated_from_what_is_left(run, monkeypatch):
    folder = run.save(0, 10)
    run.sweep()
    run.configure(execution="quiet_seconds = 1000")
    written = max(path.stat().st_ctime for path in folder.parent.rglob("*"))
    (folder / "rank_1.jsonl").unlink()
    while folder.stat().st_ctime <= written + 0.001:  # the file system's clock is coarse
        os.utime(folder)
    monkeypatch.setattr(time, "time", lambda: written + 1000.0005)
    assert list(waiting(run)) == ["checkpoint-10"]
    shutil.rmtree(folder)
    assert run.accuracy(run.sweep(scheduled=True)) == run.right


def test_a_half_written_baseline_is_not_evaluated_either(run):
    run.configure("[shards]\nranks = 2", AT_ONCE)
    run.save(0, ranks=1)
    sweep = plan_sweep(run.config, Request(scheduled=True))
    summary = (published := sweep.finish()).summary
    assert (
        sweep.backlog.jobs,
        sweep.failures(published),
        news(sweep.backlog.plan.store, summary, sweep.planner.awaited),
    ) == ([], [], [])
    assert run.statuses(summary) == {"checkpoint-0": "incomplete"}


def test_a_checkpoint_that_is_being_overwritten_is_left_alone(run):
    run.save(0, 10)
    run.sweep()
    run.configure(execution="quiet_seconds = 1000")
    run.save(10, ranks=1, accuracy=0.9)
    assert run.statuses(run.sweep(scheduled=True)) == {"checkpoint-0": "complete", "checkpoint-10": "incomplete"}
    assert len(run.manifests("rollouts")) == 2


def test_a_stuck_checkpoint_is_reported_once_and_never_evaluated(run):
    run.configure("[shards]\nranks = 2", f"{AT_ONCE}\nstuck_seconds = 0")
    run.save(0)
    run.save(10, ranks=1)
    summary = run.sweep(scheduled=True)
    assert run.statuses(summary)["checkpoint-10"] == "incomplete"
    assert list(run.accuracy(summary)) == ["checkpoint-0"]
    (item,) = news(Store(str(run.store)), summary)
    assert (item.event, item.checkpoints) == ("posteval.work.failed", ("checkpoint-10",))
    assert "1 of its 2 shards" in item.message
    assert not news(Store(str(run.store)), run.sweep(scheduled=True))


def test_a_schedule_may_start_before_the_training_and_outlast_its_checkpoints(run):
    run.configure(execution=AT_ONCE)
    assert run.sweep(scheduled=True)["checkpoints"] == []
    run.save(0, 10)
    run.sweep(scheduled=True)
    shutil.rmtree(run.folder / "run/checkpoint-0")
    (run.folder / "run/checkpoint-10/rank_0.jsonl").unlink()
    (run.folder / "run/checkpoint-10/rank_1.jsonl").unlink()
    run.save(20)
    assert not waiting(run)
    assert run.accuracy(run.sweep(scheduled=True)) == run.right
