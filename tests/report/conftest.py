"""Small runs whose scores are written into their shards, and one run that has every step and every mishap."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from helpers import build, write_jsonl
from posteval.core.config import load_config
from posteval.core.engine.planning import make_plan
from posteval.core.engine.publishing import publish

# Names and text as models and their users write them. None may be read as markup.
LAST = "<b>last&amp;<i>-40"
REWARD = "<u>right</u>"
LEVEL = '<a href="#data">hard</a>'
TENSOR = "<b>h</b>.layer.29.self_attn.o_proj"
COMPLETION = '</script><!--<script>window.ran = 1</script><img src="x.png" onerror="window.ran = 1"><answer>7</answer>'


def _outputs(summary, folder):
    store = folder / "posteval-out"
    html, markdown = ((store / name).read_text(encoding="utf-8") for name in ("report.html", "summary.md"))
    data = json.loads(html.split('<script id="report-data" type="application/json">')[1].split("</script>")[0])
    words = html.split("<body>")[1].split('<script id="report-data"')[0]
    return SimpleNamespace(summary=summary, path=store / "report.html", words=words, data=data, markdown=markdown)


@pytest.fixture
def evaluated(tmp_path):
    """The plan of a finished run, from {step: {field: a value per row}}. `sample_id` counts the rows by default."""

    def make(steps, settings="", rewards=("score",)):
        for step, columns in steps.items():
            size = len(next(iter(columns.values())))
            columns = {"sample_id": range(size), "completion": ["text"] * size} | columns
            rows = zip(*(np.asarray(values).tolist() for values in columns.values()), strict=True)
            write_jsonl(tmp_path / f"run/step-{step}.jsonl", (dict(zip(columns, row, strict=True)) for row in rows))
        stack = "".join(f'[[rewards]]\nname = "{name}"\ncolumn = "{name}"\n' for name in rewards)
        return build(tmp_path, f'[checkpoints]\nglob = "run/*"\n{stack}{settings}')

    return make


@pytest.fixture
def report(evaluated, tmp_path):
    """Such a run's summary, page and Markdown."""
    return lambda *given, **named: _outputs(publish(evaluated(*given, **named)).summary, tmp_path)


@pytest.fixture
def run_from(evaluated):
    """Such a run, with no report written."""
    return lambda *given, **named: publish(evaluated(*given, **named), write=False)


EVERYTHING = f"""
name = "<em>night</em> | *run*"
[checkpoints]
glob = "run/*"
[shards]
files = "rank_*.jsonl"
on_bad_rows = "skip"
breakdown = ["level"]
[[rewards]]
name = "{REWARD}"
use = "math.numeric"
[[rewards]]
name = "brief"
use = "mine.py:brief"
weight = 0.1
[stacks."<s>plain</s>"]
weights = {{ brief = 0 }}
[audit]
archetypes = "math"
[inference]
model = "model.onnx"
inputs = "inputs.npy"
probes = ["{TENSOR}"]
[retention]
corpus = "corpus.jsonl"
frac = 0.5
losses = "losses.jsonl"
validation_losses = "validation.jsonl"
[[checks]]
metric = "reward/{REWARD}"
max_drop = 0.05
at = "every"
"""
MINE = """
def brief(completions, **others):
    if "unreadable" in completions:
        raise ValueError("<h1>no</h1>")
    return [float("<think>" not in text) for text in completions]
"""


def _rollouts(is_last):
    for prompt in range(24):
        for rollout in range(4):
            is_right = rollout < (0 if is_last and prompt < 16 else 3)
            text = "<think>Count.</think>" * (rollout % 2) + f"<answer>{prompt if is_right else 99}</answer>"
            text = {(True, 5, 0): COMPLETION, (True, 23, 3): "unreadable"}.get((is_last, prompt, rollout), text)
            identity = {"sample_id": f"q{prompt}", "prompt": f"What is {prompt} (in digits)?", "ground_truth": prompt}
            yield identity | {"completion": text, "level": LEVEL if prompt % 2 else "easy"}


def _save_model(path, shift):
    node, describe = onnx.helper.make_node, onnx.helper.make_tensor_value_info
    graph = onnx.helper.make_graph(
        [node("Add", ["x", "shift"], [TENSOR]), node("Relu", [TENSOR], ["y"])],
        "model",
        *([describe(name, onnx.TensorProto.FLOAT, ["batch", 3])] for name in "xy"),
        [onnx.numpy_helper.from_array(np.float32([shift] * 3), "shift")],
    )
    onnx.save(onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 18)]), path)


@pytest.fixture(scope="session")
def everything(tmp_path_factory):
    """Its last checkpoint gets 16 of 24 prompts wrong and forgets, and the one before that has no shards."""
    folder, rng = tmp_path_factory.mktemp("everything"), np.random.default_rng(0)
    (folder / "mine.py").write_text(MINE)
    np.save(folder / "inputs.npy", rng.normal(size=(16, 3)).astype(np.float32))
    write_jsonl(folder / "corpus.jsonl", ({"section_id": f"s{i}", "text": f"<marquee>{i}"} for i in range(40)))
    for place, name in enumerate(("step-0", "step-10", LAST)):
        home = write_jsonl(folder / "run" / name / "rank_0.jsonl", _rollouts(name == LAST)).parent
        _save_model(home / "model.onnx", place / 2)
        for file, change in (("losses", 0.5), ("validation", -0.5)):
            losses = 2 + change * (name == LAST) + rng.normal(0, 0.01, 40)
            rows = ({"section_id": f"s{i}", "loss": loss, "tokens": 9} for i, loss in enumerate(losses))
            write_jsonl(home / f"{file}.jsonl", rows)
    with (folder / "run/step-10/rank_0.jsonl").open("a") as shard:
        shard.write('{"sample_id": "q0", <blink>\n{"sample_id": "q0", "completion": "0", "ground_truth": 0}\n')
    build(folder, EVERYTHING)
    (folder / "run/step-20").mkdir()
    found = _outputs(publish(make_plan(load_config(folder))).summary, folder)
    return SimpleNamespace(**vars(found), last=LAST, reward=REWARD, level=LEVEL, tensor=TENSOR, completion=COMPLETION)
