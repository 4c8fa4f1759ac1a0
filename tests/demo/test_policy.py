from random import Random

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from posteval.demo import task
from posteval.demo.export import PROBES, to_onnx
from posteval.demo.policy import POSITIONS, Policy
from posteval.demo.tokens import PAD, STOP, VOCABULARY, encode


@pytest.fixture
def policy():
    torch.manual_seed(0)
    return Policy().requires_grad_(False)


def test_the_cache_changes_no_logit(policy):
    ids = torch.randint(2, len(VOCABULARY), (3, 20))
    cache = {}
    stepwise = [policy(ids[:, :12], cache), *(policy(ids[:, [t]], cache) for t in range(12, 20))]
    torch.testing.assert_close(torch.cat(stepwise, 1), policy(ids), atol=1e-5, rtol=0)


def test_each_completion_continues_its_own_prompt_and_stops(policy):
    # So sharp a policy is greedy, and a plain loop without a cache says what it must write.
    policy.head.bias[STOP] += 0.8
    policy.head.weight *= 1e6
    policy.head.bias *= 1e6
    random = Random(0)
    prompts = encode([task.draw_clip(random).prompt for _ in range(8)])
    expected = []
    for row in prompts.tolist():
        while len(row) < POSITIONS and row[-1] not in (STOP, PAD):
            row.append(int(policy(torch.tensor([row]))[0, -1].argmax()))
        expected += [[token for token in row[prompts.shape[1] :] if token != PAD]] * 2
    sampled = policy.sample(prompts, 2, torch.Generator().manual_seed(0))
    assert len(set(map(len, expected))) > 1
    assert [row[row != PAD].tolist() for row in sampled] == expected


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_onnx_model_gives_torchs_logits(policy, side):
    model = to_onnx(policy)
    onnx.checker.check_model(model, full_check=True)
    assert set(PROBES) <= {name for node in model.graph.node for name in node.output}
    ids = torch.randint(2, len(VOCABULARY), (2, POSITIONS))
    mask = np.ones(ids.shape, np.int64)
    mask[1, slice(None, 9) if side == "left" else slice(9, None)] = 0
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    (logits,) = session.run(["logits"], {"input_ids": ids.numpy(), "attention_mask": mask})
    for row, real in enumerate(mask.astype(bool)):
        np.testing.assert_allclose(logits[row, real], policy(ids[row, real][None])[0], atol=1e-5)
