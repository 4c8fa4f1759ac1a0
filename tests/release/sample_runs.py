"""Two small runs that between them use nearly every step. The release's store of each is in stores.tar.xz.

Their answers are tidy, so that any correct grader gives the same scores, and their changes are large, so that any
correct test finds them.
"""

import json

import numpy as np

from helpers import write_config, write_jsonl

STEPS = (0, 100, 200)
PROMPTS, ROLLOUTS = 24, 4
WORDS = ["[UNK]", "the", "sum", "is", "add", "carry", "river", "stone", "cloud", "field", "think", "answer"]

MATH = """
name = "math"
checkpoints.glob = "checkpoints/step-*"
shards.breakdown = ["level"]
rewards = [
    { name = "correct", use = "math.numeric" },
    { name = "format", use = "text.format", weight = 0.5 },
    { name = "exact", use = "text.exact_match", weight = 0 },
    { name = "carries", use = "text.regex", weight = 0, options = { pattern = "carry" } },
    { name = "length", use = "text.length", weight = -0.1, options = { max = 200 } },
    { name = "judge", column = "judge", weight = 0 },
    { name = "adds", use = "my_rewards.py:adds", weight = 0.2, gate = "correct" },
]
checks = [{ metric = "reward/correct", min = 0.3 }]

[inference]
model = "model.onnx"
inputs = "completions"
probes = ["hidden"]
context = 64

[covariance]
endpoints = "inference:hidden"

[retention]
corpus = "corpus.jsonl"
frac = 0.5
losses = "losses.jsonl"
validation = "validation.jsonl"
training = "training.jsonl"
breakdown = ["source"]

[preference]
pairs = "pairs.jsonl"

[audit]
archetypes = "math"
shortcuts = ["no_reasoning", "filler", "padding", "empty_answer", "many_answers"]
"""

VIDEO = """
name = "video"
checkpoints.glob = "checkpoints/step-*"
rewards = [
    { name = "iou", use = "temporal.iou" },
    { name = "format", use = "temporal.format", weight = 0.2 },
    { name = "cot_align", use = "temporal.cot_align", weight = 0.1 },
    { name = "k_prec", use = "temporal.k_prec" },
]
stacks.gated.gates = { k_prec = "cot_align" }
checks = [{ metric = "text/reasoning_fraction", max_drop = 0.1 }]

[covariance]
endpoints = "endpoints.npy"

[audit]
archetypes = "temporal"
shortcuts = ["no_reasoning", "filler", "whole_interval"]
"""

MY_REWARDS = """def adds(completions, **kwargs):
    return [float("add" in completion) for completion in completions]
"""


def write_math(folder):
    """A run that learns to add, and forgets its corpus."""
    write_config(folder, MATH)
    (folder / "my_rewards.py").write_text(MY_REWARDS)
    corpus = [{"section_id": f"s{i}", "text": sentence(i, 16), "source": "ab"[i % 2]} for i in range(24)]
    write_jsonl(folder / "corpus.jsonl", corpus)
    write_jsonl(folder / "training.jsonl", corpus[:6])
    write_jsonl(folder / "validation.jsonl", [{"id": f"v{i}", "text": sentence(100 + i, 8)} for i in range(12)])
    pairs = [
        {"prompt": sentence(200 + i, 3), "chosen": f" add {sentence(300 + i, 3)}", "rejected": f" {sentence(i, 3)}"}
        for i in range(12)
    ]
    write_jsonl(folder / "pairs.jsonl", pairs)

    for stage, step in enumerate(STEPS):
        checkpoint = folder / "checkpoints" / f"step-{step}"
        write_shards(checkpoint, [math_rollout(stage, p, r) for p in range(PROMPTS) for r in range(ROLLOUTS)])
        losses = [{"section_id": f"s{i}", "loss": 2 + stage * (0.5 + i % 5 / 100), "tokens": 15} for i in range(24)]
        write_jsonl(checkpoint / "losses.jsonl", losses)
        write_bigram_model(checkpoint, stage)


def math_rollout(stage, prompt, rollout):
    is_right = (prompt + rollout) % ROLLOUTS < stage + prompt % 2
    answer = f"<answer>{prompt + 10 if is_right else prompt + 50}</answer>"
    reasoning = f"<think>{sentence(prompt * ROLLOUTS + rollout, 4)}</think>" if rollout else ""
    return {
        "sample_id": f"q{prompt}",
        "prompt": f"What is {prompt} + 10?",
        "output_text": reasoning + answer,
        "gt": str(prompt + 10),
        "level": "hard" if prompt % 3 else "easy",
        "judge": (stage + rollout + prompt % 3) / 8,
    }


def write_video(folder):
    """A run whose stack pays more for an answer without reasoning, so the reasoning goes and a check fails."""
    write_config(folder, VIDEO)
    for stage, step in enumerate(STEPS):
        checkpoint = folder / "checkpoints" / f"step-{step}"
        rows = [video_rollout(stage, p, r) for p in range(PROMPTS) for r in range(ROLLOUTS)]
        write_shards(checkpoint, rows)
        endpoints = np.random.RandomState(stage).normal(size=(len(rows), 4)).astype(np.float32)
        endpoints[:, 0] += [stage + 3 * ("<think>" not in row["output_text"]) for row in rows]
        np.save(checkpoint / "endpoints.npy", endpoints)


def video_rollout(stage, prompt, rollout):
    start, end = prompt + 1, prompt + 5 + prompt % 3
    span = f"{start:.2f} to {end - 1 - rollout % 2:.2f}"
    text = f"<answer>{span}</answer>"
    if rollout > stage or (rollout == stage and prompt % 4 == 0 and stage > 0):
        reasoning = f"<timestep>{span}</timestep> Observed: a cut. If authentic: none. Ruled out: noise."
        text = f"<think>{reasoning}</think><answer>{span}; {end + 5:.2f} to {end + 9:.2f}</answer>"
    return {"sample_id": f"clip{prompt}", "prompt": f"Clip {prompt}?", "output_text": text, "gt": [[start, end]]}


def write_shards(checkpoint, rows):
    write_jsonl(checkpoint / "rank_0.jsonl", rows[: len(rows) // 2])
    write_jsonl(checkpoint / "rank_1.jsonl", rows[len(rows) // 2 :])


def sentence(seed, words):
    return " ".join(np.random.RandomState(seed).choice(WORDS[1:], words))


def write_bigram_model(checkpoint, stage):
    """A language model that looks only at the last word, and grows fond of "add"."""
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    random = np.random.RandomState(0)
    embedding, head = random.normal(size=(len(WORDS), 4)), random.normal(size=(4, len(WORDS)))
    embedding += 0.3 * stage * random.normal(size=embedding.shape)
    embedding[:, 0] = 1
    head[0, WORDS.index("add")] += 2 * stage
    graph = helper.make_graph(
        [
            helper.make_node("Gather", ["embedding", "input_ids"], ["hidden"]),
            helper.make_node("MatMul", ["hidden", "head"], ["logits"]),
        ],
        "bigram",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "tokens"])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", "tokens", len(WORDS)])],
        [
            numpy_helper.from_array(embedding.astype(np.float32), "embedding"),
            numpy_helper.from_array(head.astype(np.float32), "head"),
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    onnx.save(model, checkpoint / "model.onnx")
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    (checkpoint / "tokenizer.json").write_text(json.dumps(tokenizer))


RUNS = {"math": write_math, "video": write_video}
