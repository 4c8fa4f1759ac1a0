"""Seeded temporal-grounding shards, of about 1 KB a row, and the plain script that scores them."""

import json
import random
import re
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

WORDS = [
    "the",
    "lips",
    "move",
    "out",
    "of",
    "step",
    "with",
    "a",
    "voice",
    "while",
    "light",
    "on",
    "her",
    "face",
    "jumps",
    "and",
    "its",
    "edge",
    "blurs",
    "between",
    "frames",
]
ANCHORS = ("Observed:", "If authentic:", "Ruled out:")
REWARDS = ("iou", "format", "cot_align", "cot_consis", "k_prec", "k_recall")


def write_shards(folder: Path, rows: int, ranks: int = 8, group: int = 8) -> None:
    rng = random.Random(0)
    phrases = [" ".join(rng.choices(WORDS, k=rng.randint(15, 32))) for _ in range(20_000)]

    def near(truth: list[list[float]]) -> list[str]:
        starts = [max(0, start + rng.gauss(0, 1)) for start, _ in rng.choices(truth, k=rng.randint(1, 3))]
        return [f"{start:.2f} to {start + rng.uniform(1, 6):.2f}" for start in starts]

    folder.mkdir(parents=True)
    for rank in range(ranks):
        with (folder / f"rank_{rank}.jsonl").open("w") as shard:
            for prompt in range(rank, rows // group, ranks):
                starts = sorted(rng.sample(range(0, 120, 8), rng.randint(1, 3)))
                truth = [[start + 0.5, round(start + rng.uniform(2, 7), 2)] for start in starts]
                for _ in range(group):
                    notes = (" ".join(f"{a} {rng.choice(phrases)}." for a in ANCHORS) for _ in range(3))
                    steps = " ".join(f"<timestep>{t}</timestep> {n}" for t, n in zip(near(truth), notes, strict=False))
                    text = f"<think>{rng.choice(phrases)}. {steps}</think>\n<answer>{'; '.join(near(truth))}</answer>"
                    row = {"sample_id": f"v{prompt}", "output_text": text, "gt": truth, "parse_failed": False}
                    shard.write(json.dumps(row) + "\n")


def plain_script(folder: Path) -> dict[str, float]:
    """json.loads, then each reward parsing each row, as reward functions are written for a trainer."""
    rows = [json.loads(line) for shard in sorted(folder.glob("rank_*.jsonl")) for line in shard.open()]
    return {name: float(np.mean([PLAIN[name](r["output_text"], r["gt"]) for r in rows])) for name in REWARDS}


_SPAN = re.compile(r"(\d+(?:\.\d+)?)\s*(?:to|-)\s*(\d+(?:\.\d+)?)")
_ANSWER = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_THINK = re.compile(r"<think>(.*?)</think>", re.DOTALL)
_TIMESTEP = re.compile(r"<timestep>(.*?)</timestep>", re.DOTALL)


def _spans(text):
    return [(float(a), float(b)) for a, b in _SPAN.findall(text) if float(b) > float(a)]


def _answer(text):
    blocks = _ANSWER.findall(text)
    return _spans(blocks[-1]) if blocks else []


def _timesteps(text):
    think = _THINK.search(text)
    return [span for tag in _TIMESTEP.findall(think[1]) for span in _spans(tag)] if think else []


def _covered(spans):
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _iou(text, truth):
    said, truth = _answer(text), [tuple(span) for span in truth]
    union = _covered(said + truth)
    return (_covered(said) + _covered(truth) - union) / union if union else 1.0


def _format(text, truth):
    if not _ANSWER.search(text):
        return 0.0
    think = _THINK.search(text)
    steps = think[1].split("<timestep>")[1:] if think else []
    anchored = bool(steps) and all(anchor in step for step in steps for anchor in ANCHORS)
    return 0.4 + 0.2 * (bool(think) + bool(steps) + anchored)


def _matched(a, b):
    if not a or not b:
        return 0.0
    iou = np.array([[max(0, min(e, f) - max(s, t)) / (max(e, f) - min(s, t)) for t, f in b] for s, e in a])
    return iou[linear_sum_assignment(iou, maximize=True)].sum() / max(len(a), len(b))


def _share(said, truth, of):
    return min(len(said), len(truth)) / len(of) if said and truth else float(not said and not truth)


PLAIN = {
    "iou": _iou,
    "format": _format,
    "cot_align": lambda text, truth: _matched(_timesteps(text), truth),
    "cot_consis": lambda text, truth: _matched(_timesteps(text), _answer(text)),
    "k_prec": lambda text, truth: _share(said := _answer(text), truth, said),
    "k_recall": lambda text, truth: _share(_answer(text), truth, truth),
}
