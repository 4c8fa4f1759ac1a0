"""Drift against its definitions, written the slow way."""

import h5py
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy, ortho_group

from helpers import write_jsonl
from posteval.core.engine.publishing import run_of
from posteval.core.errors import InputError
from posteval.core.inference import drift


def cka(x, y):
    """By HSIC, with the centring matrix."""
    centring = np.eye(len(x)) - 1 / len(x)
    k, m = (centring @ z @ z.T @ centring for z in (np.reshape(z, (len(z), -1)).astype(float) for z in (x, y)))
    return np.trace(k @ m) / np.sqrt(np.trace(k @ k) * np.trace(m @ m))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setattr(drift, "BLOCK_BYTES", 4000)
    with h5py.File(tmp_path / "pair.h5", "w") as file:
        yield lambda *arrays: [file.create_dataset(None, data=array) for array in arrays]


@pytest.mark.parametrize("shape", [(90, 7), (90, 1), (30, 5, 16)])
@pytest.mark.parametrize("offset", [0, 1e4])
def test_streamed_measures_equal_their_definitions(stored, shape, offset):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=shape) + offset).astype("f4")
    y = (x + rng.normal(size=shape)).astype("f4")
    got = drift.compare(*stored(x, y), cka_rows=100)
    assert got["cka"] == pytest.approx(cka(x - offset, y - offset), rel=1e-6)
    assert got["relative_change"] == pytest.approx(np.linalg.norm(y - x) / np.linalg.norm(x), rel=1e-5)


def test_cka_ignores_rotation_and_scale_and_is_unknown_for_a_constant(stored):
    x = np.random.default_rng(0).normal(size=(40, 6))
    assert drift.compare(*stored(x, 3 * x @ ortho_group.rvs(6, random_state=0)), 100)["cka"] == pytest.approx(1)
    assert drift.compare(*stored(np.full((40, 6), 0.1), x), 100)["cka"] is None
    assert drift.compare(*stored(0 * x, x), 100)["relative_change"] is None


def test_only_a_wide_tensor_is_sampled(stored):
    x = np.random.default_rng(0).normal(size=(40, 50))
    assert drift.compare(*stored(x, x**3), 10)["cka_rows"] == 10
    assert drift.compare(*stored(x.T, x.T**3), 10)["cka_rows"] == 50


@pytest.mark.parametrize("head", [lambda logits: logits, lambda logits: softmax(logits, axis=1)])
def test_policy_shift_takes_logits_or_probabilities(stored, head):
    x, y = np.random.default_rng(0).normal(size=(2, 200, 4))
    divergences, agreements = drift.policy_shift(*stored(head(x), head(y)))
    np.testing.assert_allclose(divergences, entropy(softmax(y, axis=1), softmax(x, axis=1), axis=1))
    np.testing.assert_array_equal(agreements, x.argmax(axis=1) == y.argmax(axis=1))


def test_the_user_sees_which_layer_moved_and_when(tmp_path, save_onnx, infer):
    rng = np.random.default_rng(0)
    x, w, v, moved = (rng.normal(size=shape).astype("f4") for shape in ((50, 4), (4, 6), (6, 3), (6, 3)))
    np.save(tmp_path / "x.npy", x)
    text = """(float[B, 4] x) => (float[B, 3] moves) {
        z_early = MatMul(x, w)  late = MatMul(z_early, v)  moves = Neg(late) }"""
    for number, late in enumerate((v, v, moved), 1):
        save_onnx(tmp_path / f"run/step-{number}/model.onnx", text, w=w, v=late)
    settings = 'inputs = "x.npy"\nprobes = ["late", "z_early"]\n'
    _, same, changed = run_of(infer(settings + 'policy_head = "moves"').plan).checkpoints

    table = changed.artifacts["drift"].table("drift.parquet").to_pydict()
    assert table["tensor"] == ["z_early", "late", "outputs/moves"]
    assert table["cka"] == pytest.approx([1, cka(x @ w @ v, x @ w @ moved), cka(x @ w @ v, x @ w @ moved)], rel=1e-5)
    assert changed.estimates["drift/relative_change/z_early"].value == 0
    kl = entropy(softmax(-x @ w @ moved, axis=1), softmax(-x @ w @ v, axis=1), axis=1).mean()
    assert changed.estimates["drift/policy_kl"].value == pytest.approx(kl, rel=1e-4)
    assert changed.estimates["drift/policy_kl"].low < kl
    unmoved = {"drift/cka/late": 1, "drift/policy_kl": 0, "drift/top1_agreement": 1}
    assert {metric: same.estimates[metric].value for metric in unmoved} == unmoved
    with pytest.raises(InputError, match="policy_head: 'move' is not among the recorded tensors"):
        infer(settings + 'policy_head = "move"')


def test_policy_drift_weighs_prompts_alike_and_a_row_without_an_id_as_one(tmp_path, save_mlp, infer):
    x = np.random.default_rng(0).normal(size=(5, 4)).astype("f4")
    np.savez(tmp_path / "x.npz", x=x, sample_id=["a", "a", "a", "", ""])
    before, after = (softmax(save_mlp(tmp_path / f"run/step-{n}/model.onnx", n)(x).y, axis=1) for n in (0, 1))
    changed = run_of(infer('inputs = "x.npz"\npolicy_head = "y"').plan).checkpoints[1]
    kl = entropy(after, before, axis=1)
    assert changed.estimates["drift/policy_kl"].value == pytest.approx((kl[:3].mean() + kl[3:].sum()) / 3, rel=1e-4)


def test_with_completions_every_checkpoint_reads_the_baselines(tmp_path, save_language_model, ids_of, infer):
    models, written = [], (["abc", "hello", "go on", "zz"], ["other", "words"])
    for number, texts in enumerate(written):
        models.append(save_language_model(tmp_path / f"run/step-{number}", seed=number))
        write_jsonl(tmp_path / f"run/step-{number}/rank_0.jsonl", [{"sample_id": t, "output_text": t} for t in texts])
    plan = infer('inputs = "completions"\nprobes = ["state"]\n[shards]\nfiles = "rank_*.jsonl"').plan
    states = [[model.state(ids_of(text)).mean(axis=0) for text in written[0]] for model in models]
    assert run_of(plan).checkpoints[1].estimates["drift/cka/state"].value == pytest.approx(cka(*states), rel=1e-5)
