"""GRPO: sample a group of completions for each prompt, and push toward those that beat their group.

The rewards and advantages are posteval's own. Updates are on-policy, one to a batch, so the clipped ratio is
always 1 and the loss is the advantage-weighted log-probability, averaged over the batch's tokens. There is no KL term.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random

import numpy as np
import pyarrow as pa
import torch

from posteval.core.arrays import Floats, Groups
from posteval.core.rewards.advantages import advantages
from posteval.core.rewards.stack import Stack
from posteval.core.rewards.temporal import temporal_rewards
from posteval.demo.policy import Policy
from posteval.demo.supervised import descend
from posteval.demo.task import Clip, draw_clip
from posteval.demo.tokens import PAD, decode, encode

STEPS = 128
PROMPTS, GROUP = 16, 8
LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class Rollouts:
    """A group of consecutive completions for each clip."""

    clips: Sequence[Clip]
    prompts_BT: torch.Tensor
    completions_BT: torch.Tensor

    @property
    def texts(self) -> list[str]:
        return decode(self.completions_BT)

    @property
    def groups(self) -> Groups:
        return Groups.of(pa.array(np.arange(len(self.clips)).repeat(GROUP)))

    def raw_scores(self) -> dict[str, Floats]:
        return temporal_rewards(self.texts, [clip.truth for clip in self.clips for _ in range(GROUP)])


def roll_out(policy: Policy, clips: Sequence[Clip], generator: torch.Generator) -> Rollouts:
    prompts_BT = encode([clip.prompt for clip in clips])
    return Rollouts(clips, prompts_BT.repeat_interleave(GROUP, 0), policy.sample(prompts_BT, GROUP, generator))


def train(policy: Policy, stack: Stack, seed: int, steps: int = STEPS) -> Iterator[int]:
    """Train `policy` in place on fresh clips. Yields the number of updates so far, starting with 0."""
    random, generator = Random(f"grpo {seed}"), torch.Generator().manual_seed(seed)
    optimizer = torch.optim.Adam(policy.parameters(), LEARNING_RATE, fused=True)
    yield 0
    for step in range(1, steps + 1):
        batch = roll_out(policy, [draw_clip(random) for _ in range(PROMPTS)], generator)
        advantages_B = torch.tensor(advantages(stack, batch.raw_scores(), batch.groups), dtype=torch.float32)
        log_probabilities_BT = policy.log_probabilities(torch.cat([batch.prompts_BT, batch.completions_BT], 1))
        completed_B = log_probabilities_BT[:, batch.prompts_BT.shape[1] - 1 :].sum(1)
        descend(optimizer, -(advantages_B @ completed_B) / (batch.completions_BT != PAD).sum())
        yield step
