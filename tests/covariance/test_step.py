"""The covariance, reward pressure and the realised move, from a configuration to metrics and findings."""

import shutil
import subprocess
import sys

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from helpers import build, write_jsonl
from posteval.core.covariance import art_pairwise_covariance
from posteval.core.errors import InputError

pytest.importorskip("pydantic", reason="the pipeline's libraries are not installed")

from posteval.core.covariance import findings
from posteval.core.engine.publishing import run_of

CONFIG = """
[checkpoints]
glob = "checkpoint-*"
[[rewards]]
name = "a"
column = "a"
[[rewards]]
name = "b"
column = "b"
weight = {weight}
"""
FILES = '[covariance]\nendpoints = "endpoints_*.h5"\n'


def write_checkpoint(folder, step, x, a, b=None, texts=None, *, ids=True, prefix="p", **columns):
    """x is [prompts, rollouts, values]. Two ranks each hold half of every group."""
    checkpoint = folder / f"checkpoint-{step}"
    columns |= {"a": a, "b": np.zeros_like(a) if b is None else b}
    for rank, half in enumerate(np.array_split(range(x.shape[1]), 2)):
        held = [(p, r) for p in range(len(x)) for r in half]
        rows = [
            {"sample_id": f"{prefix}{p}", "output_text": "text" if texts is None else texts[p][r]}
            | {name: float(values[p, r]) for name, values in columns.items()}
            for p, r in held
        ]
        write_jsonl(checkpoint / f"rank_{rank}.jsonl", rows)
        with h5py.File(checkpoint / f"endpoints_{rank}.h5", "w") as file:
            held = held[::-1] if ids else held
            file["endpoints"] = np.float32([x[p, r] for p, r in held])
            if ids:
                file["sample_id"], file["rollout"] = [f"{prefix}{p}" for p, _ in held], [r for _, r in held]


def history(folder, more=FILES, weight=1.0):
    return run_of(build(folder, CONFIG.format(weight=weight) + more))


def covariances(x, r):
    return np.array([np.cov(xs.T, rs)[-1, :-1] for xs, rs in zip(x, r, strict=True)])


def cosines(u, v):
    return (u * v).sum(1) / np.linalg.norm(u, axis=1) / np.linalg.norm(v, axis=1)


def codes(run):
    finders = (
        findings.signal_fading,
        findings.reward_opposed,
        findings.moved_against_reward,
        findings.reasoning_pushed_down,
    )
    return [(found.code, found.checkpoint) for finder in finders for found in finder(run)]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("ids", [True, False])
def test_groups_split_across_ranks_give_numpys_covariance(tmp_path, rng, ids):
    x, (a, b) = rng.normal(size=(6, 8, 70)), rng.normal(size=(2, 6, 8))
    a[5], b[5] = 0.1, 0
    write_checkpoint(tmp_path, 0, x, a, b, ids=ids)
    (results,) = history(tmp_path, weight=-0.5).checkpoints
    expected = covariances(x, a - 0.5 * b)[:5]
    rms = np.sqrt((expected**2).mean(1))
    table = results.artifacts["covariance"].table("covariance.parquet").to_pydict()
    assert table["sample_id"] == [f"p{p}" for p in range(6)] and table["count"] == [8] * 6
    assert table["rms"] == pytest.approx([*rms, 0], rel=1e-5)
    assert table["agreement/b"][:5] == pytest.approx(cosines(covariances(x, -b)[:5], expected), abs=1e-5)
    assert table["agreement/b"][5] is None
    with h5py.File(results.artifacts["covariance"].path("directions.h5")) as file:
        np.testing.assert_allclose(file["directions"][:5], expected / rms[:, None], atol=1e-5)
        assert file["sample_id"].asstr()[:].tolist() == table["sample_id"]
    assert results.estimates["covariance/rms"].value == pytest.approx(rms.sum() / 6)
    assert results.estimates["covariance/active_fraction"].value == pytest.approx(5 / 6)
    assert results.estimates["covariance/phantom_fraction"].value == pytest.approx(1 / 6)


def test_unscored_rollouts_stay_out_of_their_groups(tmp_path, rng):
    x, a = rng.normal(size=(3, 4, 5)), rng.normal(size=(3, 4))
    a[0, 1] = a[2] = x[0, 1] = np.nan
    write_checkpoint(tmp_path, 0, x, a, a * 0)
    write_checkpoint(tmp_path, 1, x + 1, a, a * 0)
    first, second = history(tmp_path).checkpoints
    table = first.artifacts["covariance"].table("covariance.parquet").to_pydict()
    assert table["count"] == [3, 4, 0]
    assert table["rms"][0] == pytest.approx(np.sqrt((covariances(x[:1, [0, 2, 3]], a[:1, [0, 2, 3]]) ** 2).mean()))
    assert first.estimates["covariance/active_fraction"].n == 2
    assert second.samples["covariance/move_rms"].values == pytest.approx([1, 1])


def test_pairwise_is_the_public_function_under_any_budget(tmp_path, rng):
    x, a = rng.normal(size=(5, 4, 100)), rng.integers(3, size=(5, 4)).astype(float)
    expected = art_pairwise_covariance(
        torch.tensor(x).flatten(0, 1).float(), torch.tensor(a).flatten(), 4, seed=3, zero_signal_mode="exact"
    )
    for budget in 0.007, 100:
        write_checkpoint(tmp_path / str(budget), 0, x, a)
        run = history(tmp_path / str(budget), f'{FILES}method = "pairwise"\nseed = 3\nmemory_mb = {budget}')
        artifact = run.checkpoints[0].artifacts["covariance"]
        with h5py.File(artifact.path("directions.h5")) as file:
            np.testing.assert_allclose(file["directions"], expected["group_directions"], atol=1e-6)
        rows = (
            artifact.table("pairs.parquet").sort_by([("sample_id", "ascending"), ("rollout", "ascending")]).to_pydict()
        )
        assert rows["binary_rewards"] == expected["binary_rewards"].tolist()
        assert rows["restore_anchor"] == expected["row_restore_anchor"].tolist()
        assert all(rows["partner"][i] == j % 4 for i, j in expected["pair_rows"].tolist())


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (FILES + 'method = "pairwise"', "'p0' has 6"),
        (FILES + 'device = "cuda:99"', "cuda:99"),
        (FILES + 'zero_signal_mode = "threshold"', "covariance: zero_signal_atol"),
        (FILES + 'features = ["tokns"]', "no column 'tokns'. Did you mean 'tokens'"),
        (FILES + 'features = ["completion"]', "isn't all numbers"),
        ('[covariance]\nendpoints = "*.npy"', "No endpoints in"),
        ('[covariance]\nendpoints = "inference:x"', r"needs an \[inference\] section"),
        ("[covariance]", "give `endpoints`"),
    ],
)
def test_bad_settings(tmp_path, rng, more, message):
    write_checkpoint(tmp_path, 0, rng.normal(size=(2, 6, 3)), rng.normal(size=(2, 6)), tokens=np.ones((2, 6)))
    with pytest.raises(InputError, match=message):
        history(tmp_path, more)


def test_keys_ignore_device_and_budget_and_results_outlive_the_files(tmp_path, rng):
    for step in 0, 1:
        write_checkpoint(tmp_path, step, rng.normal(size=(2, 4, 3)), rng.normal(size=(2, 4)))

    def keys(more):
        return {slot: made.root for slot, made in history(tmp_path, more).checkpoints[1].artifacts.items()}

    first, other = keys(FILES), keys(FILES + 'reduction = "population"')
    assert {slot for slot in first if first[slot] != other[slot]} == {"covariance", "move"}
    shutil.rmtree(tmp_path / "checkpoint-0")
    assert keys(FILES + 'device = "cpu"\nmemory_mb = 9') == first
    assert "move" not in keys(FILES + "eps = 0.1")


@pytest.mark.parametrize("sign", [1, -1])
def test_a_move_along_the_direction_or_against_it(tmp_path, rng, sign):
    x, a = rng.normal(size=(20, 4, 30)), rng.normal(size=(20, 4))
    write_checkpoint(tmp_path, 0, x, a)
    moved = x + sign * 0.1 * covariances(x, a)[:, None]
    write_checkpoint(tmp_path, 1, moved[:15], a[:15])
    run = history(tmp_path)
    for metric in "covariance/move_cosine", "covariance/move_cosine_net":
        assert run.checkpoints[1].samples[metric].values == pytest.approx([sign] * 15, abs=1e-4)
    assert codes(run) == ([] if sign > 0 else [("moved_against_reward", "checkpoint-1")])


def test_the_net_cosine_sees_no_move_in_a_policy_that_stood_still(tmp_path, rng):
    for step in 0, 1:
        right = (rng.random((400, 4)) < 0.9).astype(float)
        write_checkpoint(tmp_path, step, right[..., None] + 0.1 * rng.normal(size=(400, 4, 5)), right)
    estimates = history(tmp_path).checkpoints[1].estimates
    assert estimates["covariance/move_cosine"].low > 0.3
    assert estimates["covariance/move_cosine_net"].low < 0 < estimates["covariance/move_cosine_net"].high


def test_other_prompts_leave_the_pooled_move_and_another_shape_none(tmp_path, rng):
    x, a = rng.normal(size=(3, 4, 6)), rng.normal(size=(3, 4))
    write_checkpoint(tmp_path, 0, x, a)
    write_checkpoint(tmp_path, 1, x + np.arange(6), a, prefix="q")
    write_checkpoint(tmp_path, 2, x[..., :5], a, prefix="q")
    _, second, third = history(tmp_path).checkpoints
    c = covariances(x, a)
    guidance = (c / np.linalg.norm(c, axis=1, keepdims=True)).mean(0)
    assert second.estimates["covariance/move_cosine_pooled"].value == pytest.approx(
        cosines(guidance[None], np.arange(6)[None])[0], abs=1e-5
    )
    assert second.estimates["covariance/move_cosine"].value is None
    assert "changed shape" in third.artifacts["move"].manifest.notes[0]


def test_fading_signal_and_an_outweighed_reward_are_findings(tmp_path, rng):
    for step, live in enumerate([40, 36, 10, 8]):
        a = rng.normal(size=(40, 4)) * (np.arange(40) < live)[:, None]
        write_checkpoint(tmp_path, step, np.repeat(a[..., None], 3, 2) + rng.normal(size=(40, 4, 3)), a, -a / 2)
    found = codes(history(tmp_path))
    assert found == [("signal_fading", "checkpoint-2"), ("reward_opposed", "checkpoint-0")]


def test_pressure_says_where_the_stack_pushes(tmp_path, rng):
    thought, tokens = rng.integers(2, size=(40, 6)) * rng.integers(5, 50, size=(40, 6)), rng.normal(size=(40, 6))
    texts = [[f"<think>{'x' * n}</think>" * bool(n) + "<answer>1</answer>" for n in row] for row in thought]
    a, b = 0.1 * rng.normal(size=(40, 6)), (thought == 0).astype(float)
    write_checkpoint(tmp_path, 0, np.ones((40, 6, 1)), a, b, texts, tokens=tokens)
    run = history(tmp_path, '[covariance]\nfeatures = ["tokens"]', weight=2)
    (results,) = run.checkpoints
    for feature, values in ("reasoning_length", thought), ("has_reasoning", thought > 0), ("tokens", tokens):
        expected = covariances(values[..., None], a + 2 * b)[:, 0]
        assert results.samples[f"pressure/{feature}"].values == pytest.approx(expected)
    assert results.estimates["pressure/answers"].value == 0
    pressure = results.artifacts["pressure"]
    assert pressure.facts["pushes"].keys() == {"length", "reasoning_length", "has_reasoning"}
    push = pressure.facts["pushes"]["reasoning_length"]
    assert sum(push["by_reward"].values()) == pytest.approx(push["value"])
    assert pressure.manifest.notes[1].startswith("The rewards push reasoning length down, mostly through b:")
    assert codes(run) == [("reasoning_pushed_down", "checkpoint-0")]


def test_pressure_needs_no_section_and_no_torch(tmp_path, rng):
    write_checkpoint(tmp_path, 0, np.ones((1, 6, 1)), np.arange(6.0)[None], texts=[["x" * n for n in range(1, 7)]])
    script = f"""
import pathlib, sys
sys.path[:0] = {sys.path!r}
sys.modules["torch"] = None
import helpers
plan = helpers.build(pathlib.Path({str(tmp_path)!r}), {CONFIG.format(weight=1)!r})
print(plan.store.open(plan.baseline.jobs["pressure"]).path("measures-pressure.parquet"))
"""
    path = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=300).strip()
    assert pq.read_table(path)["pressure/length"].to_pylist() == [3.5]


@pytest.mark.parametrize("name", ["probes/body/relu", "/body/relu", "relu", "hidden", "rellu"])
def test_an_inferred_tensor_is_an_endpoint(tmp_path, rng, name):
    import onnx.parser

    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        net (float[N, 3] x) => (float[N, 3] hidden) { "/body/relu" = Relu(x)
                                                      hidden = Identity("/body/relu") }""")
    x, a = rng.normal(size=(3, 4, 3)), rng.normal(size=(3, 4))
    write_checkpoint(tmp_path, 0, x, a)
    onnx.save(model, tmp_path / "checkpoint-0" / "model.onnx")
    np.save(tmp_path / "x.npy", np.float32([*x[:, :2].reshape(-1, 3), *x[:, 2:].reshape(-1, 3)]))
    more = '[inference]\nmodel = "model.onnx"\ninputs = "x.npy"\nprobes = ["/body/relu"]\n'
    more += f'[covariance]\nendpoints = "inference:{name}"'
    if name == "rellu":
        with pytest.raises(InputError, match=r"no output or probe 'rellu'.*body/relu"):
            history(tmp_path, more)
        return
    rms = history(tmp_path, more).checkpoints[0].samples["covariance/rms"].values
    assert rms == pytest.approx(np.sqrt((covariances(x.clip(0), a) ** 2).mean(1)), rel=1e-5)


@pytest.mark.parametrize(
    ("inputs", "name", "serves"), [("x.npy", "hidden", True), ("x.npy", "inner", False), ("y.npy", "hidden", False)]
)
def test_a_deleted_models_activations_serve_only_where_they_mean_the_same(tmp_path, rng, inputs, name, serves):
    import onnx.parser

    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        net (float[N, 3] x) => (float[N, 3] hidden) { inner = Relu(x)  hidden = Neg(inner) }""")
    write_checkpoint(tmp_path, 0, rng.normal(size=(3, 4, 3)), rng.normal(size=(3, 4)))
    onnx.save(model, tmp_path / "checkpoint-0" / "model.onnx")
    for file in ("x.npy", "y.npy"):
        np.save(tmp_path / file, rng.normal(size=(12, 3)))
    more = '[inference]\nmodel = "model.onnx"\ninputs = "{}"\nprobes = {}\n[covariance]\nendpoints = "inference:{}"'
    before = history(tmp_path, more.format("x.npy", [], "hidden")).checkpoints[0].artifacts
    (tmp_path / "checkpoint-0" / "model.onnx").unlink()
    after = history(tmp_path, more.format(inputs, ["inner"], name)).checkpoints[0].artifacts
    if serves:
        assert after["covariance"].manifest.key == before["covariance"].manifest.key
    else:
        assert "covariance" not in after
        assert "was deleted before" in after["covariance/note"].manifest.notes[0]
