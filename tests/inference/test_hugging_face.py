"""Checkpoint folders as trainers save them, against transformers itself."""

import json
import shutil

import h5py
import numpy as np
import onnx
import pytest
from inference.hf_models import assert_logprobs_as_in_torch, export_ahead, logprobs_in_torch, planned

from helpers import build, hub_model, write_jsonl
from posteval.core.errors import IncompleteError, InputError
from posteval.core.inference.jobs import Activations, Recording
from posteval.core.models.engines import load_graph
from posteval.core.models.model import LATE_DEFAULTS
from posteval.core.models.rewrites import rewrite_for_cpu
from posteval.core.models.settings import RewardOptions
from posteval.core.rewards.model_scores import RewardModel
from posteval.core.store.sources import Digests

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

SEQUENCES = [[1, 5, 9], list(range(4, 30)), [7, 7, 0, 8, 20, 21, 22, 4], list(range(29, 4, -1))]


def test_checkpoints_share_one_export_and_keep_their_own_weights(tmp_path, save_llama, open_model):
    models = {
        tmp_path / "plain": save_llama(tmp_path / "plain"),
        tmp_path / "sharded": save_llama(tmp_path / "sharded", 1, torch.bfloat16, max_shard_size="5KB"),
        tmp_path / "half": save_llama(tmp_path / "half", 2, torch.float16),
    }
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 2
    for folder, model in models.items():
        assert_logprobs_as_in_torch(open_model(folder), model, SEQUENCES)
    [export] = {planned(folder).export.key: planned(folder).export for folder in models}.values()
    assert open_model.store.open(export).facts["difference_from_torch"] < 1e-4
    next((tmp_path / "sharded").glob("*.safetensors")).unlink()
    with pytest.raises(IncompleteError, match=r"lacks model-0000\d-of"):
        planned(tmp_path / "sharded")


def export_of(folder, model_type, architecture, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": model_type, "architectures": [architecture], **settings}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").touch()
    return planned(folder).export


@pytest.mark.parametrize(
    ("model_type", "architecture", "change", "shared"),
    [
        ("llama", "LlamaForCausalLM", {"mlp_bias": False, "eos_token_id": 7, "pad_token_id": 7}, True),
        ("llama", "LlamaForCausalLM", {"mlp_bias": True}, False),
        ("llama", "LlamaForCausalLM", {"rope_theta": 5e5}, False),
        ("llama", "LlamaForSequenceClassification", {"pad_token_id": 7}, False),
        ("gpt_neox", "GPTNeoXForCausalLM", {"attention_bias": False}, False),  # there, absent means true
        ("camembert", "CamembertForCausalLM", {"pad_token_id": 0}, False),
        ("clip_text_model", "CLIPTextModel", {"eos_token_id": 7}, False),
    ],
)
def test_only_one_architecture_shares_an_export(step, model_type, architecture, change, shared):
    plain = export_of(step, model_type, architecture)
    assert (export_of(step, model_type, architecture, **change).key == plain.key) == shared


@pytest.mark.parametrize("model_type", LATE_DEFAULTS)
def test_a_setting_left_out_of_an_export_is_at_transformers_default(model_type):
    config, defaults = transformers.CONFIG_MAPPING[model_type](), LATE_DEFAULTS[model_type]
    assert {name: getattr(config, name) for name in defaults} == defaults


def test_probes_are_named_after_torch_modules(tmp_path, step, save_llama, open_model, ids_of):
    model, seen = save_llama(step), {}
    for name in ("model.layers.0.mlp.down_proj", "model.layers.0.mlp", "model.layers.0", "model.norm"):
        model.get_submodule(name).register_forward_hook(lambda _, __, out, name=name: seen.update({name: out}))
    with torch.no_grad():
        model(torch.tensor([ids_of("hello there")]))
    (tmp_path / "texts.txt").write_text("hello there\nhello the rest")
    probes = ("model.norm", "model.layers.?", "model.embed_tokens", "*.mlp", "*.down_proj")
    job = Activations(planned(step), Digests({}).file(str(tmp_path / "texts.txt")), {}, Recording(probes=probes))
    artifact = open_model.store.make(job)
    assert list(artifact.facts["datasets"].values()) == ["model.embed_tokens", *seen, "logprobs"]
    with h5py.File(artifact.path("activations.h5")) as file:
        for name, states in seen.items():
            np.testing.assert_allclose(file[f"probes/{name}"][0], states[0].mean(0), atol=1e-4)


def test_a_probe_is_what_its_module_returned_though_the_model_then_adds_to_it_in_place():
    from posteval.core.models.states import named_results

    config = transformers.FalconConfig(vocab_size=40, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.FalconModel(config).eval().requires_grad_(False)
    results = named_results(model, {"input_ids": torch.tensor([SEQUENCES[0]])})
    torch.testing.assert_close(results["h.0.mlp"], model.h[0].mlp(results["h.0.input_layernorm"]))


def test_a_graph_that_is_right_only_for_short_texts_is_refused(tmp_path):
    """Qwen3.5's linear attention loops over chunks of tokens, and a trace keeps as many turns as it saw."""
    from posteval.core.models import export

    sizes = {"vocab_size": 40, "dim": 8, "n_layers": 0}
    model = export.random_model({"model_type": "distilbert", "architectures": ["DistilBertModel"], **sizes})
    model.embeddings.register_forward_hook(lambda _, __, x: x * len(range((x.shape[1] + 255) // 256)))
    parameters = export.describe_parameters(model)
    onnx.save_model(export.trace(model, parameters), tmp_path / export.GRAPH)
    with pytest.raises(InputError, match=r"on \d{3} tokens, the graph's last_hidden_state differs from torch's"):
        export.verify(model, parameters, tmp_path)


def test_an_infinite_setting_is_read_as_transformers_wrote_it():
    from posteval.core.models.export import special_float

    text = transformers.Mamba2Config(time_step_limit=(0.0, np.inf)).to_json_string()
    assert json.loads(text, object_hook=special_float)["time_step_limit"] == [0, np.inf]


def test_a_model_without_a_head_gives_its_hidden_states(tmp_path, step, save_llama, open_model, ids_of):
    """Its rotary embedding is also one that changes beyond the context, which tracing can't follow."""
    model = save_llama(step, head="Model", rope={"rope_type": "dynamic", "factor": 2.0})
    (tmp_path / "texts.txt").write_text("hello there")
    job = Activations(planned(step), Digests({}).file(str(tmp_path / "texts.txt")), {}, Recording(probes=("norm",)))
    with torch.no_grad(), h5py.File(open_model.store.make(job).path("activations.h5")) as file:
        expected = model(torch.tensor([ids_of("hello there")])).last_hidden_state.mean(1)
        for dataset in ("outputs/last_hidden_state", "probes/norm"):
            np.testing.assert_allclose(file[dataset], expected, atol=1e-4)


def test_long_rope_goes_by_a_texts_own_length_and_not_its_batchs(step, save_tokenizer, open_model):
    """The vocabulary also ends before Phi-3's usual pad id."""
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "pad_token_id": 0}
    lengths = {"original_max_position_embeddings": 16, "max_position_embeddings": 64}
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    torch.manual_seed(0)
    model = transformers.Phi3ForCausalLM(
        transformers.Phi3Config(**sizes, **lengths, num_attention_heads=2, rope_parameters=rope, initializer_range=0.3)
    )
    model.save_pretrained(step)
    save_tokenizer(step)
    opened = open_model(step)
    for batch in ([17], [15, 16, 18]):
        assert_logprobs_as_in_torch(opened, model, [list(range(4, 4 + length)) for length in batch])


def test_every_rewrite_recognises_what_transformers_exports(step, save_llama, open_model):
    save_llama(step)
    graph = load_graph(open_model.store, planned(step))
    graph.reduce_logits()
    rewrite_for_cpu(graph)
    operators = {node.op_type for node in graph.proto.graph.node}
    assert operators >= {"BlockedAttention", "RotaryEmbedding", "Split"}
    assert operators.isdisjoint({"Softmax", "Neg", "Reciprocal"})


NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda weights: weights.pop(NORM), f"they lack {NORM}"),
        (lambda weights: weights.update({"v_head.weight": torch.ones(3)}), "have left over v_head.weight"),
        (lambda weights: weights.update({NORM: torch.ones(3)}), r"is \[3\], where its config.json calls for \[32\]"),
        (lambda weights: weights.update({"lm_head.weight": weights[EMBEDDING] + 1}), "ties .* but they differ"),
        (lambda weights: weights[NORM].fill_(float("nan")), "'logits' is not finite for sequence 1"),
        (lambda weights: weights.update({"lm_head.weight": weights[EMBEDDING].clone()}), None),
        (lambda weights: weights.update({"lm_head.weight": weights.pop(EMBEDDING)}), None),
        (lambda weights: weights.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}), None),
        (lambda weights: weights.update({f"_orig_mod.{name}": weights.pop(name) for name in list(weights)}), None),
    ],
)
def test_every_weight_must_be_there_and_no_other(step, save_llama, open_model, edit, message):
    expected = logprobs_in_torch(save_llama(step), SEQUENCES[0])
    weights = safetensors.load((step / "model.safetensors").read_bytes())
    edit(weights)
    safetensors.save_file(weights, step / "model.safetensors")
    if message:
        with pytest.raises(InputError, match=message):
            open_model(step).logprobs(SEQUENCES)
    else:
        np.testing.assert_allclose(open_model(step).logprobs(SEQUENCES)[0], expected, atol=1e-4)


def test_weights_that_are_cut_short_are_incomplete(step, save_llama, open_model):
    save_llama(step)
    (step / "model.safetensors").write_bytes((step / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(IncompleteError, match="not a whole safetensors file"):
        open_model(step)


def test_a_deleted_checkpoint_keeps_its_key(tmp_path, step, save_llama, open_model):
    save_llama(step)
    export_ahead(step, open_model.store.url)
    (tmp_path / "texts.txt").write_text("abc\nde")
    config = f"""
        store = "{open_model.store.url}"
        checkpoints.glob = "run/*"
        inference = {{ model = ".", inputs = "texts.txt" }}
    """
    key = build(tmp_path, config).baseline.jobs["drift"].key
    shutil.rmtree(step)
    assert build(tmp_path, config).baseline.jobs["drift"].key == key


@pytest.mark.parametrize("engine", ["auto", "pytorch"])
def test_a_decoder_reward_model_scores_its_last_token(step, save_llama, open_model, ids_of, engine):
    model, texts = save_llama(step, head="ForSequenceClassification"), ["a" * 20, "bc" * 9 + "d", "short"]
    got = RewardModel(open_model.store, planned(step, engine=engine), RewardOptions()).score([None] * 3, texts)
    with torch.no_grad():
        np.testing.assert_allclose(got, [model(torch.tensor([ids_of(t)])).logits.item() for t in texts], atol=1e-4)


def test_quantised_weights_are_refused(step, save_llama):
    save_llama(step)
    config = json.loads((step / "config.json").read_text())
    (step / "config.json").write_text(json.dumps(config | {"quantization_config": {"bits": 4}}))
    with pytest.raises(InputError, match="quantised"):
        planned(step)


def test_a_hub_embedder_reads_long_completions_to_their_end(step, infer):
    import onnxruntime

    folder = hub_model("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    texts = ["The answer is 42.", "So it goes on. " * 40, "word " * 600 + "cat", "word " * 600 + "a volcano erupts"]
    write_jsonl(step / "rank_0.jsonl", [{"sample_id": "q", "output_text": text} for text in texts])
    settings = 'inputs = "completions"\n[shards]\nfiles = "rank_*.jsonl"'
    got = infer(settings, model='fixed_model = "Xenova/all-MiniLM-L6-v2"').tensors["outputs/last_hidden_state"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx")
    for row in (0, 1):
        states = session.run(None, dict(tokenizer([texts[row]], return_tensors="np")))[0]
        np.testing.assert_allclose(got[row], states[0].mean(axis=0), atol=1e-4)
    assert np.abs(got[2] - got[3]).max() > 1e-3
