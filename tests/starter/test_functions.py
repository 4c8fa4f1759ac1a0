"""Reward functions are found in a file without running it, and go with the columns that their trainer logged."""

import pytest

from posteval.core.errors import InputError
from posteval.core.starter.functions import functions_in, match

SOURCE = """
from functools import partial
from trl.rewards import accuracy_reward as accuracy
import re

raise SystemExit("this file must not be run")
PATTERN = re.compile("x")

def extract(text): ...
def _private(completions): ...
async def judge(prompts, completions, rubric, strict=True, **kwargs): ...
def length(completions, limit, **kwargs): ...
short = partial(length, limit=100)

def get_cosine(scale=1.0):
    def cosine_scaled_reward(completions, solution, **kwargs): ...
    return cosine_scaled_reward

class MathFormat:
    def __call__(self, completions, **kwargs): ...

def compute_score(data_source, solution_str, ground_truth, extra_info=None): ...
"""


@pytest.fixture
def functions(tmp_path):
    (tmp_path / "rewards.py").write_text(SOURCE)
    return functions_in(tmp_path / "rewards.py")


def test_rewards_are_told_from_helpers_with_the_columns_that_they_need(functions):
    assert {function.name: function.needs for function in functions if function.is_certain} == {
        "judge": ("rubric",),
        "short": (),
        "get_cosine": ("solution",),
        "MathFormat": (),
        "compute_score": ("ground_truth",),
    }


def test_columns_find_their_functions(functions):
    columns = ["accuracy_reward", "length", "cosine_scaled_reward", "math_format_reward", "rewards.judge", "other"]
    found = {column: function.name for column, function in match(functions, columns).items()}
    assert found == dict(zip(columns, ["accuracy", "short", "get_cosine", "MathFormat", "judge"], strict=False))


@pytest.mark.parametrize(("content", "reason"), [(None, "No such file"), ("def f(:", "is not Python")])
def test_a_file_that_cant_be_read_says_why(tmp_path, content, reason):
    if content:
        (tmp_path / "rewards.py").write_text(content)
    with pytest.raises(InputError, match=reason):
        functions_in(tmp_path / "rewards.py")
