"""LoRA adapters as peft saves them, against peft's own forward pass with nothing merged."""

import json
import shutil

import numpy as np
import pytest
from inference.hf_models import assert_logprobs_as_in_torch, logprobs_in_torch, planned

from posteval.core.errors import IncompleteError, InputError
from posteval.core.generate.serving import merged_for_a_server
from posteval.core.models.engines import load_graph
from posteval.core.models.settings import RewardOptions
from posteval.core.rewards.model_scores import RewardModel
from posteval.core.store import Draft

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

SEQUENCES = [[1, 5, 9], list(range(4, 30)), [7, 7, 0, 8, 20, 21, 39, 4]]
ATTENTION = ["q_proj", "v_proj"]


def load(base, tokens=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    return model


def assert_as_in_peft(opened, base, adapter, tokens=None, sequences=SEQUENCES, atol=1e-4):
    reference = peft.PeftModel.from_pretrained(load(base, tokens), adapter).eval()
    assert_logprobs_as_in_torch(opened, reference, sequences, atol)
    without = logprobs_in_torch(load(base), SEQUENCES[1])
    assert np.abs(logprobs_in_torch(reference, SEQUENCES[1]) - without).max() > 10 * atol, "the adapter does nothing"


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "lora_dropout": 0.5},
        {"target_modules": ATTENTION, "use_rslora": True},
        {"target_modules": "all-linear", "use_dora": True},
        {"target_modules": ATTENTION, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 32}},
        {"target_modules": ATTENTION, "init_lora_weights": "pissa"},
        {"target_modules": ATTENTION, "init_lora_weights": "olora"},
        {"target_modules": ATTENTION, "modules_to_save": ["norm", "mlp"]},
        # The base model's head is tied to its embeddings. Most of these train them apart.
        {"target_modules": ATTENTION, "modules_to_save": ["lm_head"]},
        {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ATTENTION, "trainable_token_indices": [5, 7]},
    ],
    ids=lambda settings: ",".join(f"{name}={value}" for name, value in settings.items()),
)
def test_an_adapter_gives_pefts_log_probabilities(tmp_path, step, save_llama, save_adapter, open_model, settings):
    save_llama(tmp_path / "base")
    save_adapter(step, load(tmp_path / "base"), **settings)
    assert_as_in_peft(open_model(step), tmp_path / "base", step)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ATTENTION, "trainable_token_indices": [40, 41]},
        {"target_modules": ATTENTION},
    ],
)
def test_tokens_that_were_added_for_training(tmp_path, step, save_llama, save_adapter, open_model, settings):
    save_llama(tmp_path / "base")
    save_adapter(step, load(tmp_path / "base", tokens=42), **settings)
    assert_as_in_peft(open_model(step), tmp_path / "base", step, 42, [*SEQUENCES, [1, 40, 5, 41, 9]])


@pytest.mark.parametrize("targets", [ATTENTION, ["lm_head"], ["embed_tokens"]], ids=str)
def test_an_adapter_merged_for_a_server_changes_only_its_own_tied_layer(
    tmp_path, step, save_llama, save_adapter, targets
):
    save_llama(tmp_path / "base")
    save_adapter(step, load(tmp_path / "base"), target_modules=targets)
    expected = logprobs_in_torch(peft.PeftModel.from_pretrained(load(tmp_path / "base"), step).eval(), SEQUENCES[1])
    with merged_for_a_server(planned(step), Draft(tmp_path / "out", tmp_path / "parts")) as folder:
        np.testing.assert_allclose(logprobs_in_torch(load(folder), SEQUENCES[1]), expected, atol=1e-4, rtol=0)


def test_an_update_too_small_for_bfloat16_is_kept(tmp_path, step, save_llama, save_adapter, open_model):
    base = tmp_path / "base"
    save_llama(base, dtype=torch.bfloat16, max_shard_size="5KB")
    save_adapter(step, load(base), size=2e-3, target_modules="all-linear")
    assert_as_in_peft(open_model(step), base, step, atol=2e-5)
    in_bfloat16 = peft.PeftModel.from_pretrained(load(base).bfloat16(), step).merge_and_unload().float()
    [got] = open_model(step).logprobs(SEQUENCES[1:2])
    assert np.abs(got - logprobs_in_torch(in_bfloat16, SEQUENCES[1])).max() > 1e-3


def test_gpt2s_transposed_layers_and_their_biases(tmp_path, step, save_tokenizer, save_adapter, open_model):
    config = transformers.GPT2Config(vocab_size=40, n_embd=16, n_layer=1, n_head=2, n_positions=64)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    save_tokenizer(tmp_path / "base")
    save_adapter(step, load(tmp_path / "base"), target_modules=["c_attn", "c_proj"], bias="all", lora_bias=True)
    assert_as_in_peft(open_model(step), tmp_path / "base", step)


def test_a_reward_model_trained_as_an_adapter_on_a_language_model(
    tmp_path, step, save_llama, save_adapter, open_model, ids_of
):
    save_llama(tmp_path / "base")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=1)
    trained = save_adapter(step, classifier, task_type="SEQ_CLS", target_modules=ATTENTION)
    texts = ["a" * 20, "bc" * 9 + "d", "short"]
    got = RewardModel(open_model.store, planned(step), RewardOptions()).score([None] * 3, texts)
    with torch.no_grad():
        np.testing.assert_allclose(got, [trained(torch.tensor([ids_of(t)])).logits.item() for t in texts], atol=1e-4)


@pytest.fixture
def adapter(tmp_path, step, save_llama, save_adapter):
    save_llama(tmp_path / "base")
    save_adapter(step, load(tmp_path / "base"), target_modules=ATTENTION)
    return step


def test_it_shares_its_bases_export_and_leaves_no_merged_copy(tmp_path, adapter, open_model):
    base, adapted = (load_graph(open_model.store, planned(folder)) for folder in (tmp_path / "base", adapter))
    assert adapted.proto.graph.node == base.proto.graph.node
    [scratch] = open_model.store.scratch.iterdir()
    changed = safetensors.load((scratch / "model.safetensors").read_bytes())
    assert sorted(changed) == [f"model.layers.0.self_attn.{name}.weight" for name in ATTENTION]
    del adapted
    opened = open_model(adapter)
    assert not list(open_model.store.scratch.iterdir())
    assert_as_in_peft(opened, tmp_path / "base", adapter)


def test_the_trainers_reference_adapter_is_not_the_checkpoint(tmp_path, adapter, save_adapter, open_model):
    save_adapter(adapter / "ref", load(tmp_path / "base"), seed=1, target_modules=ATTENTION)
    assert_as_in_peft(open_model(adapter), tmp_path / "base", adapter)
    (adapter / "adapter_model.safetensors").unlink()
    with pytest.raises(IncompleteError, match=r"lacks adapter_model\.safetensors"):
        planned(adapter)


def test_verl_keeps_its_adapter_beside_the_shards(tmp_path, adapter):
    actor = tmp_path / "global_step_5" / "actor"
    shutil.copytree(adapter, actor / "lora_adapter")
    (actor / "model_world_size_1_rank_0.pt").touch()
    assert planned(actor) == planned(actor.parent) == planned(adapter)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "peft_type is 'PREFIX_TUNING', and posteval applies only LoRA"),
        ({"task_type": "TOKEN_CLS"}, "task_type 'TOKEN_CLS'"),
        ({"alora_invocation_tokens": [5]}, "acts only on the tokens after its invocation"),
        ({"layer_replication": [[0, 1], [0, 1]]}, "adds layers"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the base weights before training"),
        ({"lora_alpha": 0}, "lora_alpha is 0"),
        ({"use_next_years_lora": True}, "needs a newer peft .* use_next_years_lora"),
        ({"r": 3}, r"can't be applied to .*base: .*size mismatch for .*q_proj"),
        ({"target_modules": ["q_proj"]}, r"has no place for model\.layers\.0\.self_attn\.v_proj"),
        ({"target_modules": [*ATTENTION, "k_proj"]}, r"it lacks model\.layers\.0\.self_attn\.k_proj"),
        ({"target_modules": ["c_attn"]}, "c_attn.* not found in the base model"),
        ({"modules_to_save": ["lm_head"]}, "it lacks .*lm_head"),
        ({"base_model_name_or_path": None}, r"adapter_config\.json is an adapter. It names no base model. Set check"),
    ],
)
def test_what_would_not_be_the_trained_model_is_refused(adapter, open_model, change, message):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        open_model(adapter)
    assert not list(open_model.store.scratch.glob("*"))


def test_a_weight_that_nobody_saved_is_not_left_random(tmp_path, adapter, open_model):
    weights = safetensors.load((tmp_path / "base" / "model.safetensors").read_bytes())
    del weights["model.norm.weight"]
    safetensors.save_file(weights, tmp_path / "base" / "model.safetensors")
    with pytest.raises(InputError, match=r"model\.norm\.weight has diverged, or is missing from both"):
        open_model(adapter)


def test_an_adapter_that_is_cut_short_is_incomplete(adapter, open_model):
    path = adapter / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(IncompleteError, match="not a whole safetensors file"):
        open_model(adapter)
