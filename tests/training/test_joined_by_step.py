"""Weights and evaluation rollouts that lie in different places, and at different steps."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from helpers import write_config, write_jsonl
from posteval import evaluate

CONFIG = """
[checkpoints]
glob = "weights/global_step_*"
[shards]
files = "val/{step}.jsonl"
[inference]
model = "model.onnx"
inputs = "x.npy"
[[rewards]]
name = "r"
column = "r"
[[checks]]
metric = "reward/r"
max_drop = 0.1
"""
RIGHT_OF_40 = {0: 30, 10: 36, 20: 32, 30: 10}


@pytest.fixture
def folder(tmp_path):
    """Evaluated at steps 0 to 30, and saved at 20 and 40. A checkpoint multiplies its input by its step."""
    for step, right in RIGHT_OF_40.items():
        rows = [{"sample_id": n, "completion": "x", "r": int(n < right)} for n in range(40)]
        write_jsonl(tmp_path / "val" / f"{step:03}.jsonl", rows)
    for step in (20, 40):
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 2]) for name in "xy")
        scale = numpy_helper.from_array(np.float32(step), "scale")
        graph = helper.make_graph([helper.make_node("Mul", ["x", "scale"], ["y"])], "scaled", [x], [y], [scale])
        (tmp_path / "weights" / f"global_step_{step}").mkdir(parents=True)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
        onnx.save(model, tmp_path / "weights" / f"global_step_{step}" / "model.onnx")
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(8, 2)).astype("f4"))
    return write_config(tmp_path, CONFIG).parent


def by_step(run, metric):
    return dict(run.metrics().filter(metric=metric)["step", "value"].iter_rows())


def test_every_step_has_what_was_left_at_it(folder):
    run = evaluate(folder)
    assert [results.name for results in run.checkpoints] == [
        "step-0",
        "step-10",
        "global_step_20",
        "step-30",
        "global_step_40",
    ]
    assert run.failures() == []
    assert by_step(run, "reward/r") == pytest.approx({step: right / 40 for step, right in RIGHT_OF_40.items()})
    assert by_step(run, "drift/relative_change/outputs/y") == pytest.approx({20: 0, 40: 1})
    (check,) = run.summary["checks"]
    assert (check["checkpoint"], check["result"], check["estimate"]["value"]) == ("step-30", "fail", -0.5)
    kept = run.summary["recommended"]
    assert (kept["best"], kept["name"]) == ("step-10", "global_step_20") and "weights were not saved" in kept["message"]

    shutil.rmtree(folder / "val")
    assert by_step(evaluate(folder), "reward/r") == by_step(run, "reward/r")


def test_a_first_checkpoint_without_rollouts_does_not_unsettle_the_gate(folder):
    for step in (0, 10):
        (folder / "val" / f"{step:03}.jsonl").unlink()
    shutil.copytree(folder / "weights" / "global_step_20", folder / "weights" / "global_step_5")
    (check,) = evaluate(folder, ["step-30"]).summary["checks"]
    assert (check["result"], check["estimate"]["value"]) == ("fail", pytest.approx(-0.55))
