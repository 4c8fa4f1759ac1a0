from textwrap import dedent

import pytest

import posteval
from helpers import write_config, write_jsonl


@pytest.fixture
def evaluate(tmp_path):
    """Evaluate checkpoints, given as lists of rows, as a user would. With no arguments it runs again."""

    def evaluate(settings=None, source=None, checkpoints=()):
        if source is not None:
            (tmp_path / "rewards.py").write_text(dedent(source))
        for step, rows in enumerate(checkpoints, 1):
            write_jsonl(tmp_path / "run" / f"step-{step}.jsonl", rows)
        if settings is not None:
            write_config(tmp_path, f'[checkpoints]\nglob = "run/*.jsonl"\n{dedent(settings)}')
        return posteval.evaluate(tmp_path)

    return evaluate
