"""From a real run of TRL's GRPOTrainer, with LoRA and an eval set, to a report: only `init` and `run`."""

import contextlib
import json
import tomllib

import pytest
from inference.hf_models import export_ahead
from trainers.trl_run import WEIGHTS, train
from typer.testing import CliRunner

from posteval import open_run
from posteval.cli.main import app

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    for package in ("trl", "peft"):
        pytest.importorskip(package)
    # Sixteen prompts a step are enough for an interval, so each step is a window of its own.
    run = train(tmp_path_factory.mktemp("trl"), steps=6, save_steps=3, eval_steps=3, prompts_per_step=16)
    export_ahead(run.base, run.folder / "posteval-out")
    for command in ("init run --rewards rewards.py --data train.jsonl", "run posteval.toml --in-process"):
        with contextlib.chdir(run.folder):
            done = CliRunner().invoke(app, command, catch_exceptions=False)
        assert done.exit_code == 0, done.output
    return run


@pytest.fixture(scope="module")
def summary(run):
    return json.loads((run.folder / "posteval-out/summary.json").read_text())


def test_the_weights_are_recovered_and_each_reward_has_its_function(run):
    rewards = tomllib.loads((run.folder / "posteval.toml").read_text())["rewards"]
    assert [(reward.get("column"), reward["use"], reward["weight"]) for reward in rewards] == [
        *((name, f"rewards.py:{name}", weight) for name, weight in WEIGHTS.items()),
        (None, "math.numeric", 0),
    ]


def test_the_training_curve_is_the_trainers_without_the_evaluation_rollouts(run):
    metrics = open_run(run.folder / "posteval-out").metrics().filter(split="train")
    trained = [entry for entry in run.log_history if "reward" in entry and entry["step"] not in run.eval_steps]
    for metric, key in {"total": "reward", **{name: f"rewards/{name}/mean" for name in WEIGHTS}}.items():
        ours = dict(metrics.filter(metric=f"reward/{metric}").select("step", "value").iter_rows())
        assert list(ours.values()) == pytest.approx([entry[key] for entry in trained], abs=1e-6)


def test_what_the_evaluations_overwrote_is_told(summary):
    assert "evaluation rollouts over its log of steps 3, 6" in str(summary["notes"])
    assert summary["errors"] == []


def test_the_baseline_is_the_base_model_and_every_adapter_has_drift(run, summary):
    base, *adapters = summary["checkpoints"]
    assert (summary["baseline"], base["step"], [c["step"] for c in adapters]) == ("base", 0, run.saved_steps)
    for adapter in adapters:
        changes = [m["value"] for name, m in adapter["metrics"].items() if name.startswith("drift/relative_change/")]
        assert adapter["status"] == "complete"
        assert len(changes) >= 2
        assert min(changes) > 0


def test_the_audit_tries_shortcuts_against_the_functions(summary):
    assert summary["audit"]["current"]["shortcuts"]
