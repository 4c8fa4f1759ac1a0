"""What the demo's trainer saves: rollouts on fixed prompts, their endpoints, and the model."""

from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from random import Random

import h5py
import onnx
import torch
import torch.nn.functional as F

from posteval.core.rewards.stack import Stack
from posteval.demo import grpo
from posteval.demo.data import write_jsonl
from posteval.demo.export import to_onnx
from posteval.demo.policy import Policy
from posteval.demo.task import END_ANSWER, draw_clip
from posteval.demo.tokens import PAD, TOKENIZER, VOCABULARY

SAVED_STEPS = (0, 4, 8, 32, 64, grpo.STEPS)
EVALUATION_PROMPTS = 128
RANKS = 2


def train_and_save(start: Policy, stack: Stack, seed: int, run: Path, on_step: Callable[[], object]) -> None:
    """GRPO on a copy of `start`, leaving run/checkpoint-N."""
    policy = deepcopy(start)
    for step in grpo.train(policy, stack, seed):
        if step in SAVED_STEPS:
            save(policy, evaluate(policy, seed, step), run / f"checkpoint-{step}")
        if step:
            on_step()


def evaluate(policy: Policy, seed: int, step: int) -> grpo.Rollouts:
    """Every checkpoint of every run gets the same clips, and its own random draws."""
    random = Random("evaluation")
    clips = [draw_clip(random) for _ in range(EVALUATION_PROMPTS)]
    generator = torch.Generator().manual_seed(Random(f"evaluation {seed} {step}").getrandbits(32))
    return grpo.roll_out(policy, clips, generator)


def save(policy: Policy, rollouts: grpo.Rollouts, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    places = [divmod(row, grpo.GROUP) for row in range(len(rollouts.completions_BT))]
    rows = [
        {
            "sample_id": f"clip-{clip}",
            "prompt": rollouts.clips[clip].prompt,
            "output_text": text,
            "gt": rollouts.clips[clip].truth,
            "parse_failed": not text.endswith(END_ANSWER),
        }
        for (clip, _), text in zip(places, rollouts.texts, strict=True)
    ]
    for rank in range(RANKS):
        own = (row for row, (clip, _) in zip(rows, places, strict=True) if clip % RANKS == rank)
        write_jsonl(folder / f"rank_{rank}.jsonl", own)

    # An endpoint counts each token of a completion, so a covariance says which tokens the reward pushes toward.
    counts_BV = F.one_hot(rollouts.completions_BT, len(VOCABULARY)).sum(1).float()
    counts_BV[:, PAD] = 0
    with h5py.File(folder / "endpoints_0.h5", "w") as file:
        file["endpoints"] = counts_BV.numpy()
        file["sample_id"] = [row["sample_id"] for row in rows]
        file["rollout"] = [rollout for _, rollout in places]

    onnx.save(to_onnx(policy), folder / "model.onnx")
    TOKENIZER.save(str(folder / "tokenizer.json"))
