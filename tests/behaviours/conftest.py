import random

import polars as pl
import pytest

WORDS = [
    first + second
    for first in ["ba", "de", "fi", "go", "ku", "la", "me", "ni"]
    for second in ["r", "s", "t", "lo", "ma", "nu"]
]


def prose(chance, words=20):
    return " ".join(chance.choices(WORDS, [1 / rank for rank in range(1, len(WORDS) + 1)], k=words)) + "."


@pytest.fixture
def simulate():
    """A table of rollouts. `write(chance, step, text, right)` gives a row's completion and scores."""

    def simulated(write, steps=1, prompts=100, size=6, same_prompts=True):
        chance, rows = random.Random(0), []
        for step in range(steps):
            for prompt in range(prompts):
                for _ in range(size):
                    right = float(chance.random() < 0.5)
                    row = {"step": step, "prompt": f"Question {prompt + step * prompts * (not same_prompts)}"}
                    rows.append(row | {"right": right} | write(chance, step, prose(chance), right))
        return pl.DataFrame(rows)

    simulated.prose = prose
    return simulated
