"""What is redone, and what is kept."""

import json
import os
import shutil
from dataclasses import dataclass

import pyarrow.parquet as pq
import pytest

from helpers import build, summarise, value_of, write_jsonl
from posteval.core.errors import IncompleteError
from posteval.core.store import Job, Source, Store
from posteval.core.store.sources import Digests

CONFIG = """
[checkpoints]
glob = "step-*"
[[rewards]]
name = "correct"
use = "math.numeric"
[[rewards]]
name = "mine"
use = "rewards.py:mine"
"""
MINE = "def mine(completions): return [len(c) for c in completions]\n"


def shard(folder, step, said):
    rows = [{"sample_id": prompt, "output_text": f"{said + extra}", "gt": 1} for prompt in "ab" for extra in (0, 10)]
    return write_jsonl(folder / f"step-{step}/rank_0.jsonl", rows)


@pytest.fixture
def run(tmp_path):
    shard(tmp_path, 1, 1)
    shard(tmp_path, 2, 2)
    (tmp_path / "rewards.py").write_text(MINE)
    build(tmp_path, CONFIG)
    return tmp_path


def redone(folder, config=CONFIG):
    """The slots that get a new artifact."""
    before = set(folder.glob("posteval-out/artifacts/*/*"))
    plan = build(folder, config)
    return {
        f"{name} {slot}"
        for name, checkpoint in plan.checkpoints.items()
        for slot, job in checkpoint.jobs.items()
        if folder / "posteval-out/artifacts" / job.id not in before and slot != "pressure"
    }


def test_nothing_is_redone_for_a_touch_a_move_or_more_workers(run, tmp_path_factory):
    os.utime(run / "step-1/rank_0.jsonl")
    moved = shutil.copytree(run, tmp_path_factory.mktemp("moved") / "run")
    assert redone(run) == redone(moved, CONFIG + "[execution]\nworkers = 5") == set()


def test_a_new_weight_rescores_nothing(run):
    assert redone(run, CONFIG + "weight = 3") == {"step-1 scores", "step-2 scores"}


def test_an_edited_function_rescores_that_reward_alone(run):
    (run / "rewards.py").write_text(MINE.replace("len(c)", "-len(c)"))
    assert redone(run) == {f"step-{n} {slot}" for n in (1, 2) for slot in ("reward/mine", "scores")}


def test_an_edited_shard_redoes_only_its_checkpoint(run):
    shard(run, 2, 3)
    assert redone(run) == {f"step-2 {s}" for s in ("rollouts", "features", "reward/correct", "reward/mine", "scores")}


def test_results_outlive_their_checkpoint_and_can_still_be_rescored(run):
    shutil.rmtree(run / "step-1")
    summary = summarise(run, CONFIG + "weight = 2")
    assert [(c["name"], c["status"]) for c in summary["checkpoints"]] == [
        ("step-1", "complete"),
        ("step-2", "complete"),
    ]
    assert value_of(summary, "reward/total") == 0.5 + 2 * 1.5


def test_an_artifact_that_was_cut_short_is_made_again(run):
    scores = next(run.glob("posteval-out/artifacts/scores/*/scores.parquet"))
    whole = scores.read_bytes()
    os.truncate(scores, 10)
    build(run, CONFIG)
    assert scores.read_bytes() == whole


def test_each_checkpoint_has_its_own_scores_in_the_summary_and_the_tidy_table(run):
    summary = summarise(run, CONFIG)
    assert [value_of(summary, "reward/correct", index) for index in (0, 1)] == [0.5, 0]
    assert json.loads((run / "posteval-out/summary.json").read_text()) == summary
    columns = pq.read_table(summary["checkpoints"][0]["artifacts"]["scores"]).column_names
    assert columns == ["sample_id", "rollout", "correct", "mine", "total", "advantage"]
    rows = pq.read_table(run / "posteval-out/metrics.parquet").to_pylist()
    found = [(r["checkpoint"], r["step"], r["value"], r["delta"]) for r in rows if r["metric"] == "reward/correct"]
    assert found == [("step-1", 1, 0.5, None), ("step-2", 2, 0, -0.5)]


@dataclass(frozen=True, eq=False)
class Appends(Job):
    """Changes its own input while it works, as a trainer might."""

    kind = "test"
    source: Source

    def build(self, store, out):
        out.path("copy").write_bytes(self.source.local().read_bytes())
        with self.source.local().open("a") as file:
            file.write("more")


def test_a_file_that_changes_midway_publishes_nothing(tmp_path):
    (tmp_path / "input").write_text("text")
    store, job = Store(f"{tmp_path}/store"), Appends(Digests({}).file(f"{tmp_path}/input"))
    with pytest.raises(IncompleteError, match="changed while"):
        store.make(job)
    assert store.find(job) is None and not list(store.scratch.iterdir())


def test_a_large_files_hash_is_remembered_until_it_changes(tmp_path):
    path = tmp_path / "large"
    path.write_bytes(bytes(2 << 20))
    digests = Digests({})
    first = digests.file(str(path))
    assert Digests({str(path): [first.stamp, "remembered"]}).file(str(path)).digest == "remembered"
    path.write_bytes(b"x" * (2 << 20))
    assert digests.file(str(path)).digest != first.digest
