"""Sampling with transformers, against transformers' own `generate` and the definition of each distribution."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from generate.runs import make_run, texts, varied_questions
from scipy.stats import chisquare

import posteval
from helpers import hub_model, write_jsonl
from posteval.core.models.replies import Request
from posteval.core.models.reply_settings import Sampling

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
from posteval.core.models.sampling import Sampler, choose_tokens  # noqa: E402

pytestmark = pytest.mark.slow

IDS_AS_TEXT = SimpleNamespace(pad_id=0, decode=lambda ids: " ".join(map(str, ids)))


def transformers_own(model, tokenizer, messages, max_tokens):
    """Greedy, one prompt at a time: the text, its tokens and the prompt's."""
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    start = inputs["input_ids"].shape[1]
    said = model.generate(**inputs, do_sample=False, max_new_tokens=max_tokens)[0, start:]
    return tokenizer.decode(said, skip_special_tokens=True), len(said), start


def seen(run, checkpoint):
    return run.rollouts(checkpoint).select("completion", "completion_tokens", "prompt_tokens").rows()


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [8, 4, 2, 1, 1, 0, 4]),
        ({"temperature": 0.5}, [64, 16, 4, 1, 1, 0, 16]),
        ({"top_k": 3}, [8, 4, 0, 0, 0, 0, 4]),
        ({"top_p": 0.85}, [8, 4, 2, 0, 0, 0, 4]),
    ],
)
def test_tokens_are_drawn_from_the_right_distribution(settings, weights):
    rows, weights = 20_000, np.array(weights)
    logits = torch.tensor([8.0, 4, 2, 1, 1, 0, 4]).log().repeat(rows, 1)
    drawn = choose_tokens(logits, [np.random.default_rng(0)] * rows, Sampling(**settings))
    counts = np.bincount(drawn, minlength=len(weights))
    assert not counts[weights == 0].any()
    assert chisquare(counts[weights > 0], rows * weights[weights > 0] / weights.sum()).pvalue > 0.001


def test_greedy_adapters_give_pefts_own_text_whatever_the_checkpoints_settings(tmp_path):
    config = make_run(tmp_path, adapters=True, temperature=0, max_tokens=20, rollouts=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base-model")
    expected = {}
    for name in ("base", "checkpoint-1", "checkpoint-2"):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base-model")
        model = model if name == "base" else peft.PeftModel.from_pretrained(model, tmp_path / "run" / name)
        expected[name] = [transformers_own(model, tokenizer, row["prompt"], 20) for row in varied_questions(4)]
    own = {"do_sample": True, "temperature": 5, "repetition_penalty": 3, "eos_token_id": 1}
    (tmp_path / "base-model/generation_config.json").write_text(json.dumps(own))
    run = posteval.evaluate(config)
    assert {name: seen(run, name) for name in expected} == expected
    assert len({str(rows) for rows in expected.values()}) == 3


def test_sampled_text_depends_on_neither_the_batch_nor_the_other_prompts(tmp_path):
    config = make_run(tmp_path, prompts=6, rollouts=3, max_tokens=20)
    config["checkpoints"] = {"paths": ["base-model"]}

    def sampled(store, **settings):
        run = posteval.evaluate(config | {"store": store, "generate": config["generate"] | settings})
        return texts(run, "base-model")

    whole = sampled("whole")
    assert len(set(whole)) > 15
    assert sampled("single", batch_size=1) == sampled("fours", batch_size=4) == whole
    write_jsonl(tmp_path / "two.jsonl", varied_questions(6)[:3:-1])
    assert sampled("two", prompts="two.jsonl") == whole[15:] + whole[12:15]
    assert sampled("seeded", seed=1) != whole


TINY = {"vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
DECODER = TINY | {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 16}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
ARCHITECTURES = {
    "gpt2": TINY,
    "qwen3_moe": DECODER | {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6},
    "qwen3_5_text": DECODER | LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
ARCHITECTURES["qwen3_5"] = {"text_config": ARCHITECTURES["qwen3_5_text"], "vision_config": VISION}


def tiny(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **ARCHITECTURES[kind], bos_token_id=None, eos_token_id=None)
    auto = transformers.AutoModelForImageTextToText if kind == "qwen3_5" else transformers.AutoModelForCausalLM
    return auto.from_config(config).eval()


def replies_of(sampler, requests, batch_size=None):
    return {key: reply for some in sampler.replies(requests, batch_size) for key, reply in some.items()}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_every_kind_of_cache_survives_rows_leaving_the_batch(kind):
    model, stops = tiny(kind), [1, 2, 3]
    prompts = [(5,), (6, 7, 8), (6, 7, 8), (9, 10, 11, 12, 13, 14, 15, 16), (20, 21), (30, 31, 32, 33), (17, 18)]
    requests = [Request(str(place), ids, 24) for place, ids in enumerate(prompts)]
    replies = replies_of(Sampler(model, IDS_AS_TEXT, Sampling(temperature=0), frozenset(stops), kind), requests)
    for request in requests:
        said = model.generate(torch.tensor([request.ids]), max_new_tokens=24, eos_token_id=stops, pad_token_id=0)
        said = said[0, len(request.ids) :].tolist()
        reply = replies[request.key]
        assert reply.text == IDS_AS_TEXT.decode(token for token in said if token not in stops)
        assert (reply.tokens, reply.finish_reason) == (len(said), "stop" if said[-1] in stops else "length")
    assert len({reply.tokens // 8 for reply in replies.values()}) > 1


def test_a_token_that_the_model_has_no_embedding_for_is_explained():
    sampler = Sampler(tiny("gpt2"), IDS_AS_TEXT, Sampling(), frozenset([1]), "tiny")
    with pytest.raises(posteval.InputError, match="below 40, and a prompt has the id 40"):
        replies_of(sampler, [Request("a", (5, 40), 4)])


def test_a_batch_is_halved_when_memory_runs_out():
    sampler = Sampler(tiny("gpt2"), IDS_AS_TEXT, Sampling(), frozenset([1]), "tiny")
    requests = [Request(str(seed), (5, 6), 12, seed) for seed in range(8)]
    expected = replies_of(sampler, requests)

    def hold_two_rows(module, arguments):
        if len(arguments[0]) > 2:
            raise torch.OutOfMemoryError

    sampler.net.lm_head.register_forward_pre_hook(hold_two_rows)
    assert replies_of(sampler, requests) == expected


def test_greedy_output_of_a_real_model_is_transformers_own_at_any_batch_size(tmp_path):
    folder = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    asked = ["What is the capital of France?", "Hi", "Name three primes, and then say why each of them is prime."]
    conversations = [[{"role": "user", "content": question}] for question in asked]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = [transformers_own(model, tokenizer, messages, 14) for messages in conversations]
    write_jsonl(tmp_path / "eval.jsonl", [{"question": question} for question in asked])
    for size in (1, 2, 8):
        generate = {"prompts": "eval.jsonl", "temperature": 0, "max_tokens": 14, "batch_size": size, "device": "cpu"}
        run = posteval.evaluate(
            {"folder": tmp_path, "store": f"out-{size}", "checkpoints": {"paths": [folder]}, "generate": generate}
        )
        assert seen(run, run.checkpoints[0].name) == expected
        assert set(run.rollouts(run.checkpoints[0].name)["finish_reason"]) == {"stop", "length"}
