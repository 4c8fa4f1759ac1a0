"""Published models against transformers and torch. They are in one file so that SmolLM2 is exported only once."""

import json

import pyarrow.parquet as pq
import pytest
from inference.hf_models import assert_logprobs_as_in_torch, planned

from helpers import build, hub_model, public_data, write_jsonl
from posteval.core.engine.publishing import run_of
from posteval.core.models.language import open_language_model
from posteval.core.models.tokenizer import Tokenizer
from posteval.core.results.run import Run
from posteval.core.retention.findings import forgetting
from posteval.core.store import Store

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.slow

MODELS = {"base": "HuggingFaceTB/SmolLM2-135M", "instruct": "HuggingFaceTB/SmolLM2-135M-Instruct"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store(str(tmp_path_factory.mktemp("store")))


@pytest.mark.parametrize("name", [*MODELS.values(), "distilbert/distilgpt2"])
def test_log_probabilities_are_those_of_transformers(store, name):
    folder, lines = hub_model(name), public_data("text/wikitext-2-valid.txt").read_text(encoding="utf-8").splitlines()
    texts = [*[line for line in lines if line.strip()][:5], "In 2024, 12345 émigrés   paid $3.50 🙂\n\n"]
    opened = open_language_model(store, planned(folder))
    sequences = opened.encode(texts)
    assert sequences == transformers.AutoTokenizer.from_pretrained(folder)(texts)["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_logprobs_as_in_torch(opened, model, sequences, atol=1e-3)


def test_a_base_model_and_its_post_trained_one_share_an_export():
    base, instruct = (planned(hub_model(name)) for name in MODELS.values())
    assert base.export.key == instruct.export.key


def test_a_real_chat_template_renders_as_in_transformers():
    folder = hub_model(MODELS["instruct"])
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    asked, answer = [{"role": "user", "content": "What is 12 + 30?"}], {"role": "assistant", "content": "It is 42."}
    ids, start = Tokenizer(planned(folder)).encode_response(asked, [answer])
    assert ids == reference.apply_chat_template([*asked, answer])["input_ids"]
    assert ids[:start] == reference.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]


@pytest.fixture(scope="module")
def run(tmp_path_factory, store):
    """A run over the base model, its copy and its post-trained version, and transformers' figures for each model."""
    folder = tmp_path_factory.mktemp("smollm")
    for name, repository in (MODELS | {"copy": MODELS["base"]}).items():
        (folder / name).symlink_to(hub_model(repository))
    records = json.loads(public_data("preferences/dpo_en_demo.json").read_bytes())
    pairs = sorted((r for r in records if len(r["conversations"]) == 1), key=lambda r: len(json.dumps(r)))[:6]
    write_jsonl(folder / "pairs.jsonl", pairs)
    plan = build(
        folder,
        f"""
        store = "{store.url}"
        checkpoints.paths = ["base", "copy", "instruct"]
        inference.model = "."
        retention = {{ corpus = '{public_data("text/wikitext-2-valid.txt")}', frac = 0.007 }}
        preference.pairs = "pairs.jsonl"
        """,
    )
    history = run_of(plan)
    texts = pq.read_table(history.artifacts["slice"].path("sections.parquet"))["text"].to_pylist()

    def score(name):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / name, dtype=torch.float32)
        # AutoTokenizer would rebuild it as GPT-2's, without the file's rule for digits.
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / name / "tokenizer.json"))

        def logprobs(text):
            ids = tokenizer(text, return_tensors="pt").input_ids
            # In float32, the sum over the vocabulary loses its smallest terms, and an answer adds those losses up.
            return model(ids).logits[0, :-1].double().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]

        def answer(pair, side):
            prompt = f"Human: {pair['conversations'][0]['value']}\n\nAssistant:"
            return logprobs(f"{prompt} {pair[side]['value']}")[len(tokenizer(prompt).input_ids) - 1 :].sum()

        with torch.inference_mode():
            answers = {side: torch.stack([answer(pair, side) for pair in pairs]) for side in ("chosen", "rejected")}
            return answers | {"loss": -torch.cat([logprobs(text) for text in texts]).mean().item()}

    return history, {name: score(name) for name in MODELS}


def test_the_loss_is_that_of_transformers_and_post_training_raised_it(run):
    history, expected = run
    base, _, instruct = history.checkpoints
    for results in (base, instruct):
        assert results.estimates["retention/loss"].value == pytest.approx(expected[results.name]["loss"], abs=1e-3)
    delta = history.difference("retention/loss", instruct, base)
    assert delta.paired
    assert 0 < delta.low < expected["instruct"]["loss"] - expected["base"]["loss"] < delta.high
    assert [(finding.code, finding.checkpoint) for finding in forgetting(history)] == [("forgetting", "instruct")]


def test_a_copy_gives_zero_and_no_finding(run):
    history, _ = run
    base, copy, _ = history.checkpoints
    delta = history.difference("retention/loss", copy, base)
    assert (delta.value, delta.low, delta.high) == (0, 0, 0)
    assert not list(forgetting(Run(history.config, history.catalogue, [base, copy], base, artifacts=history.artifacts)))


def test_dpo_figures_are_those_of_torch(run):
    history, expected = run
    policy, reference = expected["instruct"], expected["base"]
    margins = 0.1 * ((policy["chosen"] - policy["rejected"]) - (reference["chosen"] - reference["rejected"]))
    for metric, values in {
        "accuracy": (margins > 0).double(),
        "margin": margins,
        "loss": -torch.nn.functional.logsigmoid(margins),
        "chosen_logprob": policy["chosen"],
    }.items():
        found = history.checkpoints[2].estimates[f"preference/{metric}"].value
        assert found == pytest.approx(values.mean().item(), abs=1e-3), metric
