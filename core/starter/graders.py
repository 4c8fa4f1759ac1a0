"""The built-in grader that suits a run's ground truths."""

import re
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from posteval.core.errors import BadRowError
from posteval.core.rewards.numeric import true_number
from posteval.core.rewards.temporal import read_truths

_LATEX = re.compile(r"\\(?:boxed|[dt]?frac|sqrt|pi|left|infty|circ|text|begin)(?![a-z])|[0-9a-z]\^[0-9{]")
_LETTER = re.compile(r"\(?[A-J]\)?")


def grader_for(truths: Sequence[Any]) -> str | None:
    present = [truth for truth in truths if truth is not None and truth != ""]
    if not present:
        return None
    if all(isinstance(truth, list) or str(truth).startswith("[") for truth in present):
        try:
            read_truths(present)
            return "temporal.iou"
        except BadRowError:
            pass
    texts = [str(truth).strip() for truth in present]
    if all(map(_LETTER.fullmatch, texts)):
        return "text.choice"
    numbers = sum(map(_is_a_numeric_answer, texts))
    if numbers == len(texts):
        return "math.numeric"
    return "math.symbolic" if 2 * numbers > len(texts) or any(map(_LATEX.search, texts)) else "text.exact_match"


def missing_package(grader: str) -> str | None:
    return "math-verify" if grader == "math.symbolic" and find_spec("math_verify") is None else None


def _is_a_numeric_answer(truth: str) -> bool:
    """A number alone, or a worked solution that ends in one. "Apollo 11" is neither."""
    last_line = truth.rpartition("\n")[2]
    is_bare = not any(character.isalpha() for character in last_line)
    return true_number(last_line) is not None and (is_bare or "\n" in truth or "\\boxed" in truth)
