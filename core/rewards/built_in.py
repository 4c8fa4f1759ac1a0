"""The built-in rewards for maths and text. Each takes some rows of the rollouts table and its options, and gives
columns: `score`, and whatever else explains it. A new one is a function, and a line here and in config/built_in.py."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import polars as pl
import pyarrow as pa

from posteval.core.errors import InputError
from posteval.core.rewards.completions import Completions
from posteval.core.rewards.numeric import final_number, last_box, last_numbers, same_number, true_number
from posteval.core.rewards.options import ExactMatch, Length, NoOptions, Pattern, Tolerance
from posteval.core.rollouts.table import values

Columns = dict[str, Any]


def numeric(rows: pa.Table, options: Tolerance) -> Columns:
    """`lenient` also accepts the right number among the last three: skill, as far as it shows without the format."""
    read_truth = lru_cache(maxsize=64)(true_number)
    scores: list[bool | None] = []
    lenient: list[bool | None] = []
    rules = []
    for text, written in zip(rows["completion"].to_pylist(), values(rows, "ground_truth"), strict=True):
        truth, said = read_truth(str(written)), final_number(text)
        rules.append(said.rule)
        scores.append(None if truth is None else same_number(said.number, truth, options.tolerance))
        others = last_numbers(text, 3) if scores[-1] is False and said.rule == "last_number" else ()
        lenient.append(scores[-1] or (None if truth is None else any(same_number(n, truth) for n in others)))
    return {"score": scores, "rule": pa.array(rules), "lenient": lenient}


def exact_match(rows: pa.Table, options: ExactMatch) -> Columns:
    """The answer block, else the last \\boxed{}, else all after the reasoning; against the truth, or any of a list."""

    def normal(text: object) -> str:
        spaced = " ".join(str(text).split())
        return spaced.casefold() if options.ignore_case else spaced

    def said(text: str, block: str | None) -> str:
        return next(a for a in (block, last_box(text), text.rpartition("</think>")[2]) if a is not None)

    def accepted(truth: Any) -> list[Any]:
        if isinstance(truth, str) and truth.startswith(('["', '"')):  # verl may log its JSON in a string
            with suppress(ValueError):
                return [truth, *accepted(json.loads(truth))]
        return truth if isinstance(truth, list) else [truth]

    parts = Completions(rows["completion"])
    answers = map(normal, map(said, parts.text, parts.answer))
    return {
        "score": [
            None if truth is None else answer in map(normal, accepted(truth))
            for answer, truth in zip(answers, values(rows, "ground_truth"), strict=True)
        ]
    }


def regex(rows: pa.Table, options: Pattern) -> Columns:
    try:
        found = getattr(Completions(rows["completion"]), options.part).str.contains(options.pattern)
    except pl.exceptions.ComputeError as error:
        reason = next((line for line in str(error).splitlines() if line.startswith("error:")), "it is too large")
        raise InputError(
            f"The pattern {options.pattern!r} can't be used ({reason.removeprefix('error: ')}). Patterns here run in "
            "linear time, without look-around or back-references; for those, write a function."
        ) from None
    return {"score": found.fill_null(False).to_arrow()}


def think_answer_format(rows: pa.Table, options: NoOptions) -> Columns:
    """Reasoning, then an answer block with something in it."""
    parts = Completions(rows["completion"])
    answered = parts.answer.fill_null("").str.strip_chars() != ""
    return {"score": (parts.reasoning.is_not_null() & answered).to_arrow()}


def length(rows: pa.Table, options: Length) -> Columns:
    """The length; or with `max`, the share of it that is used, up to 1."""
    text = pl.Series(rows["completion"])
    size = text.str.len_chars() if options.unit == "characters" else text.str.count_matches(r"\S+")
    return {"score": (size if options.max is None else (size / options.max).clip(upper_bound=1)).to_arrow()}


SCORERS: dict[str, Callable[[pa.Table, Any], Columns]] = {
    "math.numeric": numeric,
    "text.exact_match": exact_match,
    "text.regex": regex,
    "text.format": think_answer_format,
    "text.length": length,
}
NEED_TRUTH = ("math.", "temporal.", "text.exact_match")
