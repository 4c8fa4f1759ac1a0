"""Which files a model is, and what its jobs are keyed by."""

import shutil
import subprocess
import sys

import fsspec
import huggingface_hub.constants
import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from helpers import summarise, write_config, write_jsonl
from posteval.cli.probes import probes
from posteval.core.config import load_config
from posteval.core.engine.ledger import remember
from posteval.core.engine.planning import make_plan
from posteval.core.engine.publishing import publish
from posteval.core.errors import IncompleteError, InputError
from posteval.core.models.files import model_files
from posteval.core.store.sources import Digests

X = np.random.default_rng(0).normal(size=(9, 4)).astype("f4")


@pytest.fixture
def run(tmp_path, save_mlp):
    np.save(tmp_path / "x.npy", X)
    return [save_mlp(tmp_path / f"run/step-{seed}/model.onnx", seed, external=True) for seed in (1, 2)]


def keys(plan, slot="activations"):
    return [checkpoint.jobs[slot].key for checkpoint in plan.checkpoints.values()]


def test_keys_follow_content_and_not_how_it_runs(run, infer):
    first = keys(infer('inputs = "x.npy"').plan)
    assert len(set(first)) == 2  # though their graphs are the same bytes
    assert keys(infer('inputs = "x.npy"\nbatch_size = 2\ndevice = "cpu"\nthreads = 1\nmax_gb = 5').plan) == first
    assert not set(keys(infer('inputs = "x.npy"\nprobes = ["hidden"]').plan)) & set(first)


def test_a_fixed_model_on_fixed_inputs_is_inferred_once(run, infer):
    got = infer('inputs = "x.npy"', model='fixed_model = "run/step-2/model.onnx"')
    assert len(set(keys(got.plan))) == 1
    assert "drift" not in got.plan.baseline.jobs
    np.testing.assert_allclose(got.tensors["outputs/y"], run[1](X).y, atol=1e-5)


def test_results_outlive_the_baseline_and_later_drift_still_works(tmp_path, run, save_mlp, infer):
    before = keys(infer('inputs = "x.npy"').plan, "drift")
    shutil.rmtree(tmp_path / "run/step-1")
    third = save_mlp(tmp_path / "run/step-3/model.onnx", 3)
    plan = infer('inputs = "x.npy"').plan
    assert keys(plan, "drift")[:2] == before
    change = plan.store.open(plan.checkpoints["step-3"].jobs["drift"]).manifest.metrics
    expected = np.linalg.norm(third(X).y - run[0](X).y) / np.linalg.norm(run[0](X).y)
    assert change["drift/relative_change/outputs/y"] == pytest.approx(expected, rel=1e-5)


def drift_notes(summary):
    return [note for note in summary["notes"] if "drift" in note["message"].lower()]


def test_a_baseline_deleted_before_these_settings_gives_no_drift(tmp_path, run, infer):
    infer('inputs = "x.npy"')
    shutil.rmtree(tmp_path / "run/step-1")
    plan = infer('inputs = "x.npy"\nprobes = ["hidden"]').plan
    assert set(plan.checkpoints["step-2"].jobs) == {"activations"}
    [note] = drift_notes(publish(plan).summary)
    assert note["message"].startswith("Drift was not measured: the baseline, step-1, was deleted")


def test_a_baseline_deleted_before_it_ran_at_all_says_why_there_is_no_drift(tmp_path, run):
    config = 'checkpoints.glob = "run/*"\ninference = { model = "model.onnx", inputs = "x.npy" }'
    remember(make_plan(load_config(write_config(tmp_path, config))))
    shutil.rmtree(tmp_path / "run/step-1")
    summary = summarise(tmp_path, config)
    assert [checkpoint["status"] for checkpoint in summary["checkpoints"]] == ["deleted", "complete"]
    assert "the baseline, step-1, was deleted" in drift_notes(summary)[0]["message"]


def test_a_checkpoint_deleted_before_these_settings_says_why_it_has_no_drift(tmp_path, run, infer):
    assert not drift_notes(publish(infer('inputs = "x.npy"').plan).summary)
    shutil.rmtree(tmp_path / "run/step-2")
    [note] = drift_notes(publish(infer('inputs = "x.npy"\nprobes = ["hidden"]').plan).summary)
    assert (note["message"][:22], note["checkpoints"]) == ("Drift was not measured", ["step-2"])


def test_models_and_inputs_may_be_on_an_object_store(tmp_path, run, infer):
    bucket = f"memory://{tmp_path}"
    fsspec.filesystem("memory").put(str(tmp_path), bucket, recursive=True)
    got = infer(f'inputs = "{bucket}/x.npy"', checkpoints=f'paths = ["{bucket}/run/step-2"]')
    np.testing.assert_allclose(got.tensors["outputs/y"], run[1](X).y, atol=1e-5)


def test_a_mistyped_path_is_not_taken_for_a_hub_name(run, infer):
    with pytest.raises(InputError, match=r"run/step-9 does not exist\. Check"):
        infer('inputs = "x.npy"', model='fixed_model = "run/step-9"')


def test_one_broken_checkpoint_stops_no_other(tmp_path, run):
    (tmp_path / "run/step-2/w").unlink()
    config = 'checkpoints.glob = "run/*"\ninference = { model = "model.onnx", inputs = "x.npy" }'
    plan = make_plan(load_config(write_config(tmp_path, config)))
    [problem] = plan.checkpoints["step-2"].problems
    assert isinstance(problem, IncompleteError)
    assert "keeps weights in w" in str(problem)
    assert plan.store.make(plan.baseline.jobs["drift"]).manifest.metrics["drift/cka/outputs/y"] == 1


def test_a_cached_hub_model_is_planned_offline_and_imports_nothing_heavy(tmp_path, step, save_classifier, monkeypatch):
    repository = tmp_path / "hub/models--some--embedder"
    save_classifier(repository / "snapshots/abc")
    (repository / "snapshots/abc/onnx").mkdir()
    (repository / "snapshots/abc/model.onnx").rename(repository / "snapshots/abc/onnx/model.onnx")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    write_jsonl(step / "rank_0.jsonl", [{"sample_id": "a", "output_text": "abc"}])
    config = """
        checkpoints.glob = "run/*"
        shards.files = "rank_*.jsonl"
        inference = { fixed_model = "some/embedder", inputs = "completions" }
    """
    script = """
import sys
from posteval.core.config import load_config
from posteval.core.engine.planning import make_plan
model = make_plan(load_config(sys.argv[1])).baseline.jobs["activations"].model
print(len(model.text_files), *sorted({"onnx", "onnxruntime", "torch", "h5py", "httpx", "httpx2"} & set(sys.modules)))
"""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    file = write_config(tmp_path, config)
    make_plan(load_config(file))  # only the first plan reads the graph, to find its files
    assert subprocess.check_output([sys.executable, "-c", script, file], text=True, timeout=300) == "3\n"


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        (["adapter_config.json", "adapter_model.bin"], "a pickled adapter, which posteval never loads"),
        (["actor/model_world_size_8_rank_0.pt"], "verl.model_merger"),
        (["pytorch_model_fsdp_0/__0_0.distcp"], "accelerate merge-weights"),
        (["config.json", "pytorch_model.bin"], "pickled weights, which posteval never loads"),
        (["config.json", "model-00001-of-00002.safetensors"], "If it is not still being written"),
        (["a.onnx", "b.onnx"], "several models: a.onnx, b.onnx"),
        (["notes.txt"], "No model in .* It holds notes.txt"),
    ],
)
def test_a_folder_without_usable_weights_says_what_to_do(step, files, advice):
    for name in files:
        (step / name).parent.mkdir(parents=True, exist_ok=True)
        (step / name).touch()
    with pytest.raises(InputError, match=advice):
        model_files(Digests({}), str(step))


@pytest.mark.parametrize("adapter", ["adapter_config.json", "lora_adapter/adapter_config.json"])
def test_base_weights_are_not_scored_without_the_adapter_beside_them(step, adapter):
    for name in (adapter, "config.json", "model.safetensors"):
        (step / name).parent.mkdir(parents=True, exist_ok=True)
        (step / name).touch()
    with pytest.raises(InputError, match=r"holds an adapter .* already merged .* name model\.safetensors"):
        model_files(Digests({}), str(step))
    named = model_files(Digests({}), str(step / "model.safetensors"))
    assert [file.name for file in named] == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ('inputs = "x.npy"', "needs a `model`"),
        ('model = "."\nprobes = ["a"]', "needs `inputs`"),
        ('device = "gpu"', "cuda"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, section, message):
    with pytest.raises(InputError, match=message):
        load_config(write_config(tmp_path, f"[inference]\n{section}"))


def test_the_probes_command_lists_names_in_graph_order(tmp_path, run):
    app = typer.Typer()
    app.command()(probes)
    listed = CliRunner().invoke(app, [str(tmp_path / "run/step-1")]).output.splitlines()
    assert [" ".join(line.split()) for line in listed] == [
        "input x float32 [any, 4]",
        "probe product MatMul float32 [any, 300]",
        "probe hidden Relu float32 [any, 300]",
        "output y MatMul float32 [any, 5]",
    ]
    assert CliRunner().invoke(app, [str(tmp_path / "run/step-1"), "h*"]).output.split()[:2] == ["probe", "hidden"]
