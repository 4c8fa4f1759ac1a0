"""The command, as a user runs it: its work, its output and its exit code."""

import json
import shutil

import h5py
import pyarrow.parquet as pq
import pytest
from operations.support import on_shared_server, posteval_here

from helpers import build, hub_model, posteval, public_data, value_of, write_config, write_jsonl

ROWS = [{"sample_id": prompt, "output_text": f"{prompt % 2}", "gt": 1} for prompt in range(40)]
SMALL = '[checkpoints]\nglob = "step-*"\n[[rewards]]\nname = "correct"\nuse = "math.numeric"\n'
PPO = """
[checkpoints]
glob = "run/*"
[shards]
files = "*.jsonl"
fields = { sample_id = "qid", completion = "rollouts[].text", ground_truth = "gold" }
[inference]
fixed_model = "Xenova/all-MiniLM-L6-v2"
inputs = "completions"
[covariance]
endpoints = "inference:last_hidden_state"
[retention]
corpus = "corpus.txt"
[[rewards]]
name = "correct"
use = "math.numeric"
"""


def artifacts(folder):
    return {path.parent: path.stat().st_mtime_ns for path in folder.glob("posteval-out/artifacts/*/*/manifest.json")}


@pytest.mark.slow
def test_a_real_run_goes_through_all_six_steps_and_then_redoes_only_what_changed(tmp_path):
    hub_model("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    right = []  # of each question's 8 rollouts, by the published grades
    for name in ("sft", "step-100"):
        lines = next(public_data(f"ppo-run/{name}").iterdir()).read_bytes().splitlines()
        questions = [json.loads(line) for line in lines[:5]]
        write_jsonl(tmp_path / "run" / name / "raw.jsonl", questions)
        right.append([question["n_correct"] for question in questions])
    shutil.copyfile(public_data("text/wikitext-2-valid.txt"), tmp_path / "corpus.txt")

    first = posteval("run", write_config(tmp_path, PPO), "--json", env=on_shared_server())
    assert first.returncode == 0 and "Traceback" not in first.stderr, first.stderr
    summary = json.loads(first.stdout)
    for index, counts in enumerate(right):
        assert value_of(summary, "reward/correct", index) == pytest.approx(sum(counts) / 40)
        # Embeddings of different texts differ, so a group is active unless it is dead.
        active = sum(0 < count < 8 for count in counts)
        assert value_of(summary, "covariance/active_fraction", index) == pytest.approx(active / 5)
    shown = summary["checkpoints"][1]["artifacts"]
    assert [len(pq.read_table(shown[name])) for name in ("rollouts", "scores", "covariance")] == [40, 40, 5]
    with h5py.File(shown["activations"]) as file:
        assert file["outputs/last_hidden_state"].shape == (40, 384)
    assert len(pq.read_table(summary["artifacts"]["slice"])) > 100

    before = artifacts(tmp_path)
    second = posteval("run", tmp_path, "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in second.stderr.splitlines()}
    assert (json.loads(second.stdout), artifacts(tmp_path)) == (summary, before)
    assert "pydantic" in imported and not imported & {"prefect", "torch", "onnxruntime", "scipy"}

    build(tmp_path, PPO + "weight = 2")
    redone = {path.parent.name for path in artifacts(tmp_path).keys() - before.keys()}
    assert "scores" in redone and not redone & {"rollouts", "reward", "activations", "slice"}


def test_bad_checkpoints_exit_2_and_the_good_ones_still_finish(tmp_path):
    for step in (1, 2, 3, 5):
        write_jsonl(tmp_path / f"step-{step}/rank_0.jsonl", ROWS)
    (tmp_path / "step-4").mkdir()
    for step, ending in ((2, "{oops\n"), (3, '{"sample_id": 4')):
        with (tmp_path / f"step-{step}/rank_0.jsonl").open("a") as shard:
            shard.write(ending)
    config = write_config(tmp_path, SMALL)

    run = posteval_here("run", config, "--json", "--in-process")
    statuses = [checkpoint["status"] for checkpoint in json.loads(run.stdout)["checkpoints"]]
    assert (run.returncode, statuses) == (2, ["complete", "failed", "incomplete", "failed", "complete"])
    assert "step-2/rank_0.jsonl, line 41: not valid JSON" in run.stderr and "Traceback" not in run.stderr
    assert "nothing matches 'rank_*.jsonl'" in run.stderr
    assert "2 complete, 2 failed, 1 incomplete" in posteval_here("status", config).stdout
    assert posteval_here("run", config, "--checkpoint", "step-5", "--in-process").returncode == 0


@pytest.mark.parametrize(
    ("config", "arguments", "reason"),
    [
        (SMALL.replace("step-*", "steps/*"), (), "nothing matches"),
        ('store = "step-1/rank_0.jsonl/out"\n' + SMALL, (), "Can't write to the store"),
        (SMALL, ("--checkpoint", "step-11"), "Did you mean 'step-1'"),
        ('[checkpoints]\nglob = "step-*"', (), "has nothing to evaluate"),
    ],
    ids=["glob", "store", "name", "empty"],
)
def test_bad_input_exits_2_with_one_line(tmp_path, caplog, config, arguments, reason):
    write_jsonl(tmp_path / "step-1/rank_0.jsonl", ROWS)
    run = posteval_here("run", write_config(tmp_path, config), "--in-process", *arguments)
    assert (run.returncode, run.stdout, len(run.stderr.splitlines())) == (2, "", 1)
    assert reason in run.stderr and not caplog.text


@pytest.mark.slow
def test_a_failed_check_exits_1_and_names_stay_text(tmp_path):
    write_jsonl(tmp_path / "step-1/rank_0.jsonl", [row | {"output_text": "1"} for row in ROWS])
    write_jsonl(tmp_path / "step-2 [b]/rank_0.jsonl", ROWS)
    build(tmp_path, SMALL + '[[checks]]\nmetric = "reward/correct"\nmax_drop = 0.02')
    run = posteval("run", tmp_path)
    assert run.returncode == 1 and "At step-2 [b], reward/correct changed by −0.500" in run.stdout

    compared = json.loads(posteval_here("compare", tmp_path, "step-1", "step-2 [b]", "--json").stdout)["comparison"]
    assert compared["metrics"]["reward/correct"]["delta"]["value"] == -0.5
    assert compared["prompts"]["reward/correct"]["fell"] == 20
