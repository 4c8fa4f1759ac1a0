"""A run whose checkpoints are LoRA adapters, from the configuration to the summary."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from inference.hf_models import export_ahead

from helpers import build, summarise, value_of, write_config, write_jsonl
from posteval.core.config import load_config
from posteval.core.engine.planning import make_plan

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

TEXTS = ["hello there", "a quick brown fox", "the end"]
NAMES = ["checkpoint-10", "checkpoint-20"]


@pytest.fixture
def config(tmp_path, save_llama, save_adapter):
    """The trainer ran in project/, and was given the relative path models/start. The configuration is elsewhere."""
    save_llama(tmp_path / "project/models/start")
    for seed, name in enumerate(NAMES):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "project/models/start")
        save_adapter(tmp_path / "project/out" / name, model, seed, target_modules="all-linear")
    name_base(tmp_path, "models/start")
    write_jsonl(tmp_path / "texts.jsonl", [{"section_id": str(n), "text": text} for n, text in enumerate(TEXTS)])
    write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "say ", "chosen": "yes", "rejected": "never"}])
    return """
        inference = { model = ".", inputs = "texts.jsonl", probes = "layers" }
        retention = { corpus = "texts.jsonl", frac = 0.999 }
        preference = { pairs = "pairs.jsonl", beta = 0.5 }
        [checkpoints]
        glob = "project/out/checkpoint-*"
    """


@pytest.fixture
def exported(tmp_path, config, open_model):
    """The same, in the store that has the export. Without a name of its own it would pass for another test's run."""
    export_ahead(tmp_path / "project/models/start", open_model.store.url)
    return f'name = "{tmp_path.name}"\nstore = "{open_model.store.url}"\n{config}'


def name_base(tmp_path, name, **others):
    for path in tmp_path.glob("project/out/*/adapter_config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": name, **others}))


def plan_of(folder, text):
    return make_plan(load_config(write_config(folder, text)))


def keys(plan):
    return {name: {slot: job.id for slot, job in planned.jobs.items()} for name, planned in plan.checkpoints.items()}


def base_of(plan, name="checkpoint-10"):
    return plan.checkpoints[name].jobs["activations"].model.graph.url.removesuffix("/config.json")


@pytest.mark.slow
@torch.no_grad()
def test_drift_retention_and_preferences_are_pefts_and_are_against_the_base_model(tmp_path, exported, ids_of):
    summary = summarise(tmp_path, exported)
    assert [entry["name"] for entry in summary["checkpoints"]] == ["base", *NAMES]
    assert summary["baseline"] == "base"
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "project/models/start")
    model = peft.PeftModel.from_pretrained(base, tmp_path / "project/out/checkpoint-20")
    states = []
    base.model.layers[0].register_forward_hook(lambda _, __, state: states.append(state[0].mean(0).numpy()))

    def logprobs(text):
        ids = torch.tensor(ids_of(text))
        return model(ids[None]).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]

    def measure():
        states.clear()
        loss = -torch.cat([logprobs(text) for text in TEXTS]).mean().item()
        layer = np.array(states)
        return loss, layer, (logprobs("say yes")[3:].sum() - logprobs("say never")[3:].sum()).item()

    loss, layer, lead = measure()
    with model.disable_adapter():
        base_loss, base_layer, base_lead = measure()
    metrics = summary["checkpoints"][2]["metrics"]
    assert metrics["retention/loss"]["value"] == pytest.approx(loss, abs=1e-4)
    assert metrics["retention/loss"]["delta"]["value"] == pytest.approx(loss - base_loss, abs=1e-4)
    assert metrics["preference/margin"]["value"] == pytest.approx(0.5 * (lead - base_lead), abs=1e-3)
    change = np.linalg.norm(layer - base_layer) / np.linalg.norm(base_layer)
    assert value_of(summary, "drift/relative_change/model.layers.0", 2) == pytest.approx(change, abs=1e-4)
    assert {name for name in metrics if name.startswith("drift/cka/")} == {
        "drift/cka/model.layers.0",
        "drift/cka/outputs/logprobs",
    }


@pytest.mark.slow
def test_results_and_the_base_model_outlive_the_adapters(tmp_path, exported):
    before = keys(build(tmp_path, exported))
    for gone in ("out/checkpoint-10", "out", "models"):
        shutil.rmtree(tmp_path / "project" / gone)
        plan = build(tmp_path, exported)
        assert keys(plan) == before and plan.baseline.name == "base"
    assert plan.jobs["base/note"].text.startswith(f"The base model is no longer at {tmp_path}/project/models/start.")


def test_a_key_covers_the_adapter_and_its_base_model(tmp_path, config, save_llama):
    def loss_keys():
        return [slots["retention"] for slots in keys(plan_of(tmp_path, config)).values()]

    first = loss_keys()
    assert len(set(first)) == 3
    path = tmp_path / "project/out/checkpoint-20/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 9}))
    second = loss_keys()
    assert second[:2] == first[:2] and second[2] != first[2]
    save_llama(tmp_path / "project/models/start", seed=1)
    assert set(loss_keys()).isdisjoint(second)


def test_a_missing_base_model_is_reported_with_the_file_and_the_fix(tmp_path, config):
    name_base(tmp_path, "/cluster/models/start")
    for name in NAMES:
        write_jsonl(tmp_path / "project/out" / name / "rank_0.jsonl", [{"sample_id": "q", "output_text": "a", "r": 1}])
    rewards = '[shards]\n[[rewards]]\nname = "r"\ncolumn = "r"'
    plan = plan_of(tmp_path, config + rewards)
    assert list(plan.checkpoints) == NAMES
    for name, planned in plan.checkpoints.items():
        [message] = set(map(str, planned.problems))
        assert message.startswith(f"{tmp_path}/project/out/{name}/adapter_config.json is an adapter.")
        assert "/cluster/models/start does not exist. Set checkpoints.base" in message
        assert "scores" in planned.jobs
    fixed = plan_of(tmp_path, config + 'base = "project/models/start"\n' + rewards)
    assert fixed.baseline.name == "base" and base_of(fixed) == f"{tmp_path}/project/models/start"


def test_an_adapter_stays_on_the_model_that_it_names_unless_that_cannot_be_run(tmp_path, config, save_llama):
    save_llama(tmp_path / "pretrained", seed=1)
    plan = plan_of(tmp_path, config + 'base = "pretrained"')
    assert (base_of(plan, "base"), base_of(plan)) == (f"{tmp_path}/pretrained", f"{tmp_path}/project/models/start")
    path = tmp_path / "project/models/start/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": {"load_in_4bit": True}}))
    assert base_of(plan_of(tmp_path, config + 'base = "pretrained"')) == f"{tmp_path}/pretrained"
    assert "with unquantised weights" in str(plan_of(tmp_path, config).checkpoints[NAMES[0]].problems[0])


def test_verls_adapters_and_their_base_model_read_the_tokenizer_that_it_saved(tmp_path, config, save_tokenizer):
    for name in NAMES:
        actor = tmp_path / "project/verl" / name / "actor"
        shutil.copytree(tmp_path / "project/out" / name, actor / "lora_adapter")
        save_tokenizer(actor / "huggingface", add_bos_token=True)
    plan = plan_of(tmp_path, config.replace("/out/", "/verl/"))
    models = [planned.jobs["activations"].model for planned in plan.checkpoints.values()]
    assert [model.settings("tokenizer_config.json").get("add_bos_token") for model in models] == [True] * 3


def test_the_base_model_can_be_turned_off(tmp_path, config):
    plan = plan_of(tmp_path, config + "base = false")
    assert list(plan.checkpoints) == NAMES and "drift" in plan.checkpoints[NAMES[1]].jobs


def test_the_adapter_that_training_went_on_from_can_be_the_base_model(tmp_path, config):
    shutil.copytree(tmp_path / "project/out/checkpoint-10", tmp_path / "project/out/checkpoint-20/ref")
    assert "checkpoint-20/ref" in plan_of(tmp_path, config).jobs["base/note"].text
    shutil.copytree(tmp_path / "project/out/checkpoint-20/ref", tmp_path / "project/sft")
    plan = plan_of(tmp_path, config + 'base = "project/sft"')
    assert "base/note" not in plan.jobs
    assert keys(plan)["base"]["retention"] == keys(plan)["checkpoint-10"]["retention"]


def test_a_hub_model_is_fetched_only_for_a_step_that_needs_it(tmp_path, config, monkeypatch):
    import huggingface_hub

    asked = []

    def download(name, revision, allow_patterns):
        asked.append((name, revision))
        snapshot = tmp_path / "cache/models--lab--start/snapshots/abc123"
        return shutil.copytree(tmp_path / "project/models/start", snapshot, dirs_exist_ok=True)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    name_base(tmp_path, "lab/start", revision="abc123")
    unused = 'rewards = [{ name = "r", column = "r" }]\n[checkpoints]\nglob = "project/out/checkpoint-*"'
    assert list(plan_of(tmp_path, unused).checkpoints) == NAMES and not asked
    plan = plan_of(tmp_path, config)
    assert set(asked) == {("lab/start", "abc123")}
    assert base_of(plan) == base_of(plan, "base") == f"{tmp_path}/cache/models--lab--start/snapshots/abc123"
    asked.clear()
    assert keys(plan_of(tmp_path, config)) == keys(plan) and not asked


def test_planning_imports_neither_peft_nor_torch(tmp_path, config):
    script = """if True:
        import sys
        from posteval.core.config import load_config
        from posteval.core.engine.planning import make_plan
        plan = make_plan(load_config(sys.argv[1]))
        print("drift" in plan.checkpoints["checkpoint-20"].jobs, {"peft", "torch", "transformers"} & set(sys.modules))
    """
    command = [sys.executable, "-c", script, write_config(tmp_path, config)]
    assert subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout == "True set()\n"
