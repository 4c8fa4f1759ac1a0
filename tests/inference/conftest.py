"""Tiny models. The ONNX ones are written out in ONNX's text syntax, each with its definition in NumPy."""

import json
import string
from types import SimpleNamespace

import h5py
import numpy as np
import onnx
import pytest
import tokenizers
from inference.hf_models import StoreThatExportsInProcess, planned

from helpers import build
from posteval.core.models.language import open_language_model

VOCABULARY = ["<pad>", "<s>", "</s>", "?", *string.ascii_lowercase, " ", ":", "\n"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def _save_onnx(path, text, external=False, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> model {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save_model(model, path, save_as_external_data=external, all_tensors_to_one_file=False, size_threshold=0)
    return path


def _save_tokenizer(folder, single=None, pair=None, **settings):
    """A token a character."""
    ids = {token: index for index, token in enumerate(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], unk_token="?"))
    tokenizer.add_special_tokens(VOCABULARY[:3])
    if single:
        special = [("<s>", 1), ("</s>", 2)]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single, pair, special)
    tokenizer.enable_truncation(5)  # as some published files do
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names | settings))


@pytest.fixture(scope="session")
def save_onnx():
    return _save_onnx


@pytest.fixture(scope="session")
def save_tokenizer():
    return _save_tokenizer


@pytest.fixture(scope="session")
def chat_template():
    return TEMPLATE


@pytest.fixture(scope="session")
def ids_of():
    return lambda text: [VOCABULARY.index(letter) for letter in text]


@pytest.fixture(scope="session")
def save_mlp():
    def save(path, seed=0, external=False):
        rng = np.random.default_rng(seed)
        w, v = rng.normal(size=(4, 300)).astype("f4"), rng.normal(size=(300, 5)).astype("f4") / 20
        text = """(float[B, 4] x) => (float[B, 5] y) { product = MatMul(x, w)  hidden = Relu(product)
                                                       y = MatMul(hidden, v) }"""
        _save_onnx(path, text, external, w=w, v=v)
        return lambda x: SimpleNamespace(hidden=np.maximum(x @ w, 0), y=np.maximum(x @ w, 0) @ v)

    return save


@pytest.fixture(scope="session")
def save_language_model():
    """A causal model with learned positions: each state is the running sum of all before it."""

    def save(folder, seed=0, context=16, shape="B, T", extra_inputs="", reverse=0, declared=True, **tokenizer):
        rng, size = np.random.default_rng(seed), len(VOCABULARY)
        table, places, head = (rng.normal(size=s).astype("f4") / 2 for s in ((size, 8), (context, 8), (8, size)))
        text = f"""(int64[{shape}] input_ids {extra_inputs}) => (float[{shape}, {size}] logits) {{
            lengths = Shape<start = 1>(input_ids)  length = Squeeze(lengths)  range = Range(zero, length, one)
            tokens = Gather(table, input_ids)  positions = Gather(places, range)  embedded = Add(tokens, positions)
            summed = CumSum<reverse = {reverse}>(embedded, one)  state = Tanh(summed)  logits = MatMul(state, head)
            across = Transpose<perm = [0, 2, 1]>(state)  attention = MatMul(state, across) }}"""
        _save_onnx(folder / "model.onnx", text, table=table, places=places, head=head, zero=0, one=1)
        _save_tokenizer(folder, **tokenizer)
        if declared:
            (folder / "config.json").write_text(json.dumps({"max_position_embeddings": context}))

        def state(ids):
            return np.tanh(np.cumsum(table[ids].astype(float) + places[: len(ids)], axis=0))

        def logprobs(ids):
            weights = np.exp(state(ids) @ head)
            return np.log(weights / weights.sum(axis=1, keepdims=True))[np.arange(len(ids) - 1), ids[1:]]

        return SimpleNamespace(state=state, logprobs=logprobs)

    return save


@pytest.fixture(scope="session")
def save_classifier():
    """Scores the mean of its tokens' and segments' embeddings. Unless `masked`, padding counts too."""

    def save(folder, labels=1, masked=True, context=32, **tokenizer):
        rng = np.random.default_rng(1)
        table, kinds, head = (rng.normal(size=s).astype("f4") for s in ((len(VOCABULARY), 6), (2, 6), (6, labels)))
        text = f"""(int64[B, T] input_ids, int64[B, T] attention_mask, int64[B, T] token_type_ids)
            => (float[B, {labels}] logits, float[B, T, 6] hidden) {{
            tokens = Gather(table, input_ids)  segments = Gather(kinds, token_type_ids)  hidden = Add(tokens, segments)
            real = Cast<to = 1>(attention_mask)  counted = Max(real, floor)  mask = Unsqueeze(counted, last)
            kept = Mul(hidden, mask)  total = ReduceSum<keepdims = 0>(kept, time)
            count = ReduceSum<keepdims = 0>(mask, time)  mean = Div(total, count)  logits = MatMul(mean, head) }}"""
        constants = {"floor": np.float32(not masked), "last": [2], "time": [1]}
        _save_onnx(folder / "model.onnx", text, table=table, kinds=kinds, head=head, **constants)
        _save_tokenizer(folder, **{"single": "<s> $A </s>", "pair": "<s> $A </s> $B:1 </s>:1"} | tokenizer)
        names = dict(enumerate(["bad", "good", "odd"][:labels]))
        (folder / "config.json").write_text(json.dumps({"max_position_embeddings": context, "id2label": names}))

        def hidden(ids, segments=None):
            return table[ids] + kinds[segments or [0] * len(ids)]

        return SimpleNamespace(hidden=hidden, logits=lambda *tokens: hidden(*tokens).mean(axis=0) @ head)

    return save


@pytest.fixture(scope="session")
def save_llama():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

    def save(folder, seed=0, dtype=torch.float32, head="ForCausalLM", rope=None, **saving):
        sizes = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_labels": 1, "rope_parameters": rope}
        config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True, initializer_range=0.3)
        torch.manual_seed(seed)
        model = getattr(transformers, f"Llama{head}")(config).to(dtype)
        model.save_pretrained(folder, **saving)
        _save_tokenizer(folder)
        return type(model).from_pretrained(folder, dtype=torch.float32)

    return save


@pytest.fixture(scope="session")
def save_adapter():
    """Give a model a LoRA adapter, move all that training would, and save it."""
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")

    def save(folder, model, seed=0, size=0.1, task_type="CAUSAL_LM", **settings):
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, task_type=task_type, **settings))
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.data += size * torch.randn_like(weight)
        adapted.save_pretrained(folder)
        return adapted.eval()

    return save


@pytest.fixture
def infer(tmp_path):
    """Run [inference] on the checkpoint `run/step-1`, and read back what it wrote with plain h5py."""

    def run(settings, model='model = "model.onnx"', checkpoints='glob = "run/*"'):
        plan = build(tmp_path, f"[checkpoints]\n{checkpoints}\n[inference]\n{model}\n{settings}")
        artifact = plan.store.open(plan.baseline.jobs["activations"])
        with h5py.File(artifact.path("activations.h5")) as file:
            names = []
            file.visit(names.append)
            tensors = {name: file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}
        return SimpleNamespace(plan=plan, artifact=artifact, tensors=tensors, notes=artifact.manifest.notes)

    return run


@pytest.fixture
def step(tmp_path):
    return tmp_path / "run" / "step-1"


@pytest.fixture(scope="session")
def open_model(tmp_path_factory):
    """All share a store, so an architecture is exported once."""
    store = StoreThatExportsInProcess(str(tmp_path_factory.mktemp("store")))

    def open_(folder, **running):
        return open_language_model(store, planned(folder, **running))

    open_.store = store
    return open_
