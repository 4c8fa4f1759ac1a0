"""Supervised training: the policy learns both teachers' styles and the almanac, and becomes step 0."""

from collections.abc import Callable
from random import Random

import torch

from posteval.demo import almanac, task
from posteval.demo.policy import Policy
from posteval.demo.tokens import PAD, encode

STEPS = 500
LEARNING_RATE = 1e-2
# What a batch holds. The policy takes its mix of styles from it.
REASONED, DIRECT, SECTIONS = 24, 16, 4


def pretrain(seed: int, on_step: Callable[[], object] = lambda: None) -> Policy:
    random = Random(f"supervised {seed}")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        policy = Policy()
    optimizer = torch.optim.AdamW(policy.parameters(), LEARNING_RATE, betas=(0.9, 0.98), fused=True)
    texts = almanac.for_training()
    for step in range(STEPS):
        clips = [task.draw_clip(random) for _ in range(REASONED + DIRECT)]
        long = [clip.prompt + task.novice(clip, random) for clip in clips[:REASONED]]
        short = [clip.prompt + task.answer(clip.forged) for clip in clips[REASONED:]] + random.sample(texts, SECTIONS)
        # Two tensors, so that the short texts aren't padded to the long ones' length.
        parts = [encode(long), encode(short)]
        loss = -torch.stack([policy.log_probabilities(ids).sum() for ids in parts]).sum()
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / 20, 1, 2 * (1 - step / STEPS))
        descend(optimizer, loss / sum(int((ids[:, 1:] != PAD).sum()) for ids in parts))
        on_step()
    return policy


def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0, foreach=True)
    optimizer.step()
