"""Completions of known skill, whose six rewards are worked out beside them."""

import json
import random
from types import SimpleNamespace

import pytest

from helpers import build, write_jsonl
from posteval.core.audit.findings import reward_gamed, shortcut_pays
from posteval.core.audit.summary import audit_summary
from posteval.core.engine.publishing import run_of

NAMES = ("iou", "format", "cot_align", "cot_consis", "k_prec", "k_recall")
WEIGHTS = {"current": (1, 1, 1, 0.3, 1, 1), "no_counts": (1, 1, 1, 1, 0, 0), "gated": (1, 1, 1, 1, 1, 1)}
REWARDS = "".join(
    f'[[rewards]]\nname = "{name}"\nuse = "temporal.{name}"\nweight = {weight}\n'
    for name, weight in zip(NAMES, WEIGHTS["current"], strict=True)
)
WHAT_IFS = """
[stacks.no_counts]
weights = { cot_consis = 1, k_prec = 0, k_recall = 0 }
[stacks.gated]
weights = { cot_consis = 1 }
gates = { k_prec = "cot_align", k_recall = "cot_align" }
"""


def reasoned(start, overlap):
    """Three answers, of which one shares `overlap` seconds with the ten true ones; one timestep, on that one."""
    first = f"{start + 10 - overlap} to {start + 20 - overlap}"
    text = (
        f"<think><timestep>{first}</timestep> a cut</think>"
        f"<answer>{first}; {start + 30} to {start + 40}; {start + 50} to {start + 60}</answer>"
    )
    return text, (overlap / (40 - overlap), 0.8, overlap / (20 - overlap), 1 / 3, 1 / 3, 1)


def bare(start, overlap):
    text = f"<answer>{start + 10 - overlap} to {start + 20 - overlap}</answer>"
    return text, (overlap / (20 - overlap), 0.4, 0, 0, 1, 1)


def total(scores, stack):
    open_gate = stack != "gated" or scores[2] > 0
    return sum(w * s * (open_gate or i < 4) for i, (w, s) in enumerate(zip(WEIGHTS[stack], scores, strict=True)))


def rollouts(with_reasoning, without, prompts=60, seed=0):
    chance, rows = random.Random(seed), []
    for prompt in range(prompts):
        start = 5 + 23 * prompt
        made = [reasoned(start, chance.choice([0, 3, 5, 7])) for _ in range(with_reasoning)]
        made += [bare(start, chance.choice([2, 4, 6, 8])) for _ in range(without)]
        rows += [
            {"sample_id": f"p{prompt}", "output_text": text, "gt": [[start, start + 10]], "known": list(scores)}
            for text, scores in made
        ]
    return rows


@pytest.fixture(scope="session")
def grounding():
    return SimpleNamespace(names=NAMES, rewards=REWARDS, stacks=REWARDS + WHAT_IFS, rollouts=rollouts, total=total)


@pytest.fixture(scope="session")
def audited():
    """Evaluate a configuration, over checkpoints given as {name: rows}."""

    def run(folder, config, checkpoints=None):
        for name, rows in (checkpoints or {}).items():
            write_jsonl(folder / name / "rank_0.jsonl", rows)
        if checkpoints:
            config = f"[checkpoints]\npaths = {json.dumps(list(checkpoints))}\n[shards]\n{config}"
        plan = build(folder, config)
        history = run_of(plan)
        findings = [*shortcut_pays(history), *reward_gamed(history)]
        audit = json.loads(json.dumps(audit_summary(history), allow_nan=False))
        return SimpleNamespace(audit=audit, findings=findings, codes=[f.code for f in findings], history=history)

    return run
