"""Models that don't export, against transformers' own forward pass on one text at a time."""

import h5py
import numpy as np
import pytest
import torch
from inference.hf_models import export_ahead

import posteval
from helpers import write_config, write_jsonl
from posteval.core.errors import InputError
from posteval.core.models.listing import list_tensors
from posteval.core.store.files import cache_folder

pytestmark = pytest.mark.slow

transformers = pytest.importorskip("transformers")

TEXTS = ["the cat sat on the mat", "a short one", "and a text that passes a chunk and a window " * 3, "a short two"]
PAIRS = [{"prompt": "say: ", "chosen": text, "rejected": text[::-1]} for text in TEXTS]
SIZES = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2, "pad_token_id": 0}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
LINEAR |= {"layer_types": ["linear_attention", "full_attention"]}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
ARCHITECTURES = {
    "Qwen3MoeForCausalLM": SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "GptOssForCausalLM": SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16},
    "Qwen3_5ForCausalLM": SIZES | LINEAR,
    "Qwen3_5ForConditionalGeneration": {"text_config": SIZES | LINEAR, "vision_config": VISION},  # as it is published
}
MOE = "Qwen3MoeForCausalLM"
CONFIG = """
checkpoints.glob = "run/*"
retention = {{ corpus = "corpus.jsonl", frac = 0.999 }}
preference.pairs = "pairs.jsonl"
[inference]
model = "."
inputs = "texts.txt"
probes = "layers"
{}
"""


@pytest.fixture
def project(tmp_path):
    write_jsonl(tmp_path / "corpus.jsonl", [{"section_id": f"s{i}", "text": text} for i, text in enumerate(TEXTS)])
    write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    return lambda settings="": posteval.evaluate(write_config(tmp_path, CONFIG.format(settings)))


@pytest.fixture
def save(save_tokenizer):
    def save(folder, name, seed=0, dtype=torch.float32):
        kind = getattr(transformers, name)
        torch.manual_seed(seed)
        kind(kind.config_class(**ARCHITECTURES[name])).to(dtype).save_pretrained(folder)
        save_tokenizer(folder)
        return kind.from_pretrained(folder, dtype=dtype).requires_grad_(False)

    return save


def loss_of(model, ids_of):
    rows = [torch.tensor([ids_of(text)]) for text in TEXTS]
    counts = [row.shape[1] - 1 for row in rows]
    return np.average([model(input_ids=row, labels=row).loss.item() for row in rows], weights=counts)


def notes_of(run):
    return " ".join(note["message"] for note in run.summary["notes"])


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_loss_and_the_probes_are_transformers_own(tmp_path, project, save, ids_of, name):
    models = [save(tmp_path / f"run/step-{seed}", name, seed) for seed in (1, 2)]
    if name != "GptOssForCausalLM":  # one refusal is left to the export's own process
        export_ahead(tmp_path / "run/step-1", tmp_path / "posteval-out")
    run = project()
    assert not run.failures()
    for model, results in zip(models, run.checkpoints, strict=True):
        assert results.value("retention/loss") == pytest.approx(loss_of(model, ids_of), abs=1e-4)
        with h5py.File(results.urls["activations"]) as file:
            first, _ = file["probes"]
            for row, text in enumerate(TEXTS):
                states = model(input_ids=torch.tensor([ids_of(text)]), output_hidden_states=True).hidden_states
                np.testing.assert_allclose(file["probes"][first][row], states[1][0].mean(0), atol=1e-3)
    last = run.summary["checkpoints"][-1]["metrics"]
    assert last["retention/loss"]["delta"] and last["preference/margin"]["value"]
    assert last[f"drift/relative_change/{first}"]["value"] > 0.1
    assert run.summary["engines"] == {"pytorch": ["step-1", "step-2"]}
    assert f"since {name} can't be exported to ONNX" in notes_of(run)
    assert "PyTorch ran the checkpoints, in float32" in (tmp_path / "posteval-out/report.html").read_text()


def test_half_precision_stays_as_it_is(tmp_path, project, save, ids_of):
    model = save(tmp_path / "run/step-1", MOE, dtype=torch.bfloat16)
    run = project('engine = "pytorch"')
    assert run.baseline.value("retention/loss") == pytest.approx(loss_of(model, ids_of), abs=1e-3)
    assert run.baseline.artifacts["activations"].facts["provider"] == "PyTorch bfloat16"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_has_its_base_models_probes(tmp_path, project, save, save_adapter, ids_of):
    base = save(tmp_path / "base", MOE)
    before = loss_of(base, ids_of)
    adapted = save_adapter(tmp_path / "run/step-1", base, target_modules=["q_proj", "v_proj"])
    config = CONFIG.format('engine = "pytorch"').replace('"layers"', '"*.0.self_attn.*"')
    run = posteval.evaluate(write_config(tmp_path, config))
    assert [c.value("retention/loss") for c in run.checkpoints] == pytest.approx([before, loss_of(adapted, ids_of)])
    assert len({tuple(c.artifacts["activations"].facts["datasets"]) for c in run.checkpoints}) == 1
    change = "drift/relative_change/model.layers.0.self_attn.{}_proj"
    assert run.checkpoints[1].value(change.format("k")) == 0 < run.checkpoints[1].value(change.format("q"))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_on_the_experts_are_swapped_cleanly(tmp_path, project, save, save_adapter, ids_of):
    experts = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
    expected = [loss_of(save(tmp_path / "base", MOE), ids_of)]
    for step in (1, 2):
        adapted = save_adapter(tmp_path / f"run/step-{step}", save(tmp_path / "base", MOE), step, **experts)
        expected.append(loss_of(adapted, ids_of))
    assert [c.value("retention/loss") for c in project('engine = "pytorch"').checkpoints] == pytest.approx(expected)


def test_two_engines_are_never_compared(tmp_path, project, save, save_language_model):
    """Here the baseline is an ONNX file, with the same tokenizer and a tensor of the same name."""
    save_language_model(tmp_path / "run/step-1", context=256)
    save(tmp_path / "run/step-2", MOE)
    config = CONFIG.format('engine = "pytorch"').replace('probes = "layers"', "")
    run = posteval.evaluate(write_config(tmp_path, config))
    metrics = run.summary["checkpoints"][1]["metrics"]
    assert set(metrics) == {"retention/loss", "retention/bits_per_byte", "retention/perplexity"}
    assert not any(metric["delta"] for metric in metrics.values())
    assert not run.failures() and not run.summary["findings"]
    assert "ONNX Runtime ran step-1, and PyTorch ran step-2" in notes_of(run)


def test_a_token_beyond_the_vocabulary_is_explained(step, save_llama, open_model):
    save_llama(step)
    with pytest.raises(InputError, match=r"only for the token ids from 0 to 39.*is the tokenizer the model's own"):
        open_model(step, engine="pytorch").logprobs([[1, 2, 40]])


def test_a_model_too_large_to_export_is_refused_before_its_weights_are_made(tmp_path):
    from posteval.core.models.export import export

    huge = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 1 << 17}
    assert "in float32, too much for this machine's memory" in export(huge, tmp_path)["refused"]
    # Another release of transformers may know it, so this is no lasting refusal.
    mine = {"model_type": "mine", "architectures": ["Mine"], "auto_map": {"AutoModel": "mine.Mine"}}
    assert "needs its own code" in export(mine, tmp_path)["failed"]


def test_the_probes_of_a_model_that_does_not_export_are_listed(step, save):
    save(step, MOE)
    export_ahead(step, cache_folder() / "exports")
    assert [name for _, name, _ in list_tensors(str(step), "*.mlp", False)] == [f"model.layers.{i}.mlp" for i in (0, 1)]
