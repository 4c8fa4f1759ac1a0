"""posteval.evaluate and posteval.open_run."""

import errno
import json
import shutil
import subprocess
import sys

import polars as pl
import pyarrow.parquet as pq
import pytest
from release.stores import STORE, unpack

import posteval
from helpers import write_config, write_jsonl
from posteval.core.rollouts.jobs import LoadRollouts

CONFIG = '[checkpoints]\nglob = "run/*"\n[[rewards]]\nname = "correct"\nuse = "math.numeric"\n'
RIGHT = {"step-0": 30, "step-10": 10}


@pytest.fixture
def folder(tmp_path):
    """Of 40 prompts with two rollouts each, the first few are right both times."""
    for name, right in RIGHT.items():
        rows = [{"sample_id": n // 2, "output_text": str(int(n // 2 < right)), "gt": 1} for n in range(80)]
        write_jsonl(tmp_path / "run" / f"{name}.jsonl", [row | {"correct": "the script's own"} for row in rows])
    write_config(tmp_path, CONFIG)
    return tmp_path


def accuracy(run):
    rows = run.metrics().filter(metric="reward/correct")
    return dict(zip(rows["checkpoint"], rows["value"] * 40, strict=True))


def test_a_file_a_folder_and_a_dict_are_one_configuration(folder, monkeypatch):
    monkeypatch.chdir(folder)
    given = {"checkpoints": {"glob": folder / "run/*"}, "rewards": [{"name": "correct", "use": "math.numeric"}]}
    runs = [posteval.evaluate(config) for config in (folder / "posteval.toml", str(folder), given)]
    assert accuracy(runs[0]) == RIGHT
    written = json.loads((folder / "posteval-out" / "summary.json").read_text())
    assert runs[0].summary | {"state": ""} == runs[2].summary | {"state": ""}
    assert runs[1].summary == runs[0].summary and runs[2].summary == written


def test_the_tables(folder):
    run = posteval.evaluate(folder)
    assert run.metrics().equals(pl.read_parquet(folder / "posteval-out" / "metrics.parquet"))
    assert set(run.metrics()["split"]) == {"eval"}
    regression = run.findings().row(by_predicate=pl.col("code") == "regression", named=True)
    assert (regression["checkpoint"], regression["severity"], regression["split"]) == ("step-10", "warn", "eval")
    rollouts = run.rollouts("step-10")
    assert (len(rollouts), rollouts["correct"].sum(), rollouts["total"].sum()) == (80, 20, 20)
    assert (rollouts["completion"].cast(float) == rollouts["correct"]).all()
    assert set(rollouts["input.correct"]) == {"the script's own"}
    assert run.compare("step-0", "step-10")["metrics"]["reward/correct"]["delta"]["value"] == -0.5
    with pytest.raises(posteval.InputError, match="Did you mean 'step-10'"):
        run.rollouts("step-100")


def test_a_copy_of_the_store_opens_without_the_run_and_is_not_written_to(folder, tmp_path_factory):
    summary = posteval.evaluate(folder).summary
    copy = shutil.move(folder / "posteval-out", tmp_path_factory.mktemp("elsewhere") / "out")
    shutil.rmtree(folder)
    before = {path: path.stat().st_mtime_ns for path in copy.rglob("*")}
    run = posteval.open_run(copy)
    assert (run.summary, accuracy(run), len(run.rollouts("step-0"))) == (summary, RIGHT, 80)
    assert run.difference("reward/correct", run.checkpoints[1], run.baseline).value == -0.5
    assert {path: path.stat().st_mtime_ns for path in copy.rglob("*")} == before


@pytest.mark.parametrize("name", ["math", "video"])
def test_the_first_releases_store_opens_and_all_of_its_names_are_declared(tmp_path, name):
    folder = unpack(name, tmp_path)
    shutil.rmtree(folder / "checkpoints")
    run = posteval.open_run(folder / STORE)
    assert run.summary == json.loads((folder / STORE / "summary.json").read_bytes())
    assert run.metrics().drop("split").equals(pl.DataFrame(pq.read_table(folder / STORE / "metrics.parquet")))
    assert set(run.findings()["code"]) <= run.catalogue.finding_kinds.keys()
    for results, entry in zip(run.checkpoints, run.summary["checkpoints"], strict=True):
        assert len(run.rollouts(results.name)) == entry["rows"]
        assert {metric: results.value(metric) for metric in results.estimates} == pytest.approx(
            {metric: numbers["value"] for metric, numbers in entry["metrics"].items()}
        )
        assert [metric for metric in entry["metrics"] if run.metric(metric).title == metric] == []


def test_a_checkpoint_that_fails_stops_no_other_and_is_logged(folder, caplog):
    (folder / "run" / "step-20.jsonl").write_text('{"sample_id": 1, "output_text": "1"}\nnot JSON\n{}\n')
    run = posteval.evaluate(folder)
    ((name, message),) = run.failures()
    assert (name, accuracy(run)) == ("step-20", RIGHT)
    assert "step-20.jsonl, line 2" in message and message in caplog.text


def test_a_transient_error_is_retried(folder, monkeypatch):
    build, attempts = LoadRollouts.build, []

    def failing_once(job, store, out):
        attempts.append(job.id)
        if attempts.count(job.id) == 1:
            raise OSError(errno.ESTALE, "Stale file handle")
        build(job, store, out)

    monkeypatch.setattr(LoadRollouts, "build", failing_once)
    run = posteval.evaluate(write_config(folder, CONFIG + "[execution]\nretry_seconds = 0"))
    assert (accuracy(run), run.failures(), len(attempts)) == (RIGHT, [], 4)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda folder: posteval.open_run(folder / "run"), "holds no summary.json"),
        (lambda folder: posteval.evaluate({"checkpoint": {}}), "Did you mean 'checkpoints'"),
        (lambda folder: posteval.evaluate({"rewards": [{"name": "r", "use": len}]}), "rewards.py:my_function"),
    ],
)
def test_a_mistake_is_explained(folder, call, words):
    with pytest.raises(posteval.InputError, match=words):
        call(folder)


def test_importing_loads_nothing_heavy_and_evaluating_no_prefect(folder):
    script = (
        "import sys, posteval; assert not {'numpy', 'pydantic'} & sys.modules.keys(); "
        "posteval.evaluate(sys.argv[1]); assert not {'prefect', 'torch'} & sys.modules.keys()"
    )
    done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
