from random import Random

import torch

from posteval.demo import grpo, task
from posteval.demo.policy import Policy
from posteval.demo.stacks import V7A
from posteval.demo.tokens import encode


def test_an_update_moves_toward_the_style_that_is_paid(monkeypatch):
    """The same two completions in every group: the stack alone decides which becomes likelier."""
    clip = task.draw_clip(Random(0))
    texts = [task.reasoned(clip, ((0, 1), (1, 2), (2, 3))), task.answer(clip.forged)]
    batch = grpo.Rollouts([clip], encode([clip.prompt] * grpo.GROUP), encode(texts * (grpo.GROUP // 2)))
    monkeypatch.setattr(grpo, "roll_out", lambda *_: batch)

    def gain_of_reasoning(reward):
        torch.manual_seed(0)
        policy, stack = Policy(), V7A.changed(dict.fromkeys(V7A.weights, 0) | {reward: 1})
        both = encode([clip.prompt + text for text in texts])
        before, after = (policy.log_probabilities(both).detach().sum(1) for _ in grpo.train(policy, stack, 0, steps=1))
        return (after[0] - after[1]) - (before[0] - before[1])

    assert gain_of_reasoning("format") > 0 > gain_of_reasoning("iou")
