"""The built-in rewards for maths and text. Each takes some rows of the rollouts table and its options, and gives
columns: `score`, and whatever else explains it. A new one is a function, and a line here and in options.py."""

import ast
import json
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import polars as pl
import pyarrow as pa

from posteval.core.errors import InputError
from posteval.core.rewards.answers import Answer, Rule
from posteval.core.rewards.choice import chosen_letter, true_letter
from posteval.core.rewards.completions import Completions
from posteval.core.rewards.notation import without_text_commands
from posteval.core.rewards.numbers import same_number
from posteval.core.rewards.numeric import last_numbers, number_given, true_number
from posteval.core.rewards.options import Choice, ExactMatch, Length, NoOptions, Pattern, Tolerance
from posteval.core.rollouts.table import values

Columns = dict[str, Any]


def numeric(rows: pa.Table, options: Tolerance) -> Columns:
    """`lenient` also accepts the right number among the last three: skill, as far as it shows without the format."""
    read_truth, said = lru_cache(maxsize=64)(true_number), read(rows)
    scores: list[bool | None] = []
    lenient: list[bool | None] = []
    rules = []
    for answer, turn, written in zip(said.marked_answers, said.last_turns, values(rows, "ground_truth"), strict=True):
        truth, (number, rule) = read_truth(str(written)), number_given(answer, turn)
        rules.append(rule)
        scores.append(None if truth is None else same_number(number, truth, options.tolerance))
        others = last_numbers(turn, 3) if scores[-1] is False and rule == "last_number" else ()
        lenient.append(scores[-1] or (None if truth is None else any(same_number(n, truth) for n in others)))
    return {"score": scores, "rule": pa.array(rules), "lenient": lenient}


def exact_match(rows: pa.Table, options: ExactMatch) -> Columns:
    """The marked answer, else the whole reply; against the truth, or any of a list."""

    def normal(text: object) -> str:
        spaced = " ".join(unicodedata.normalize("NFC", str(text)).split())
        return spaced.casefold() if options.ignore_case else spaced

    def readings(answer: Answer | None, turn: str, unfinished: bool) -> list[str]:
        """The reply as a whole always counts, since the truth itself may look like a marked answer."""
        if answer is None:
            return [] if unfinished else [turn]
        # A marker's answer loses the full stop that ends its sentence, which "Washington, D.C." needs.
        full_stop = [f"{answer.text}."] if answer.rule == "marker" else []
        return [turn, answer.text, without_text_commands(answer.text), *full_stop]

    said = read(rows)
    given = ({*map(normal, texts)} for texts in map(readings, said.marked_answers, said.last_turns, said.unfinished))
    scores = [
        not texts.isdisjoint(map(normal, accepted)) if accepted else None
        for texts, accepted in zip(given, map(_accepted, values(rows, "ground_truth")), strict=True)
    ]
    return {"score": scores, "rule": answer_rules(said, "whole_reply")}


def choice(rows: pa.Table, options: Choice) -> Columns:
    """The one letter that the marked answer picks, else the whole reply; against the truth, or any of a list."""
    said = read(rows)
    scores: list[bool | None] = []
    for answer, turn, truth in zip(said.marked_answers, said.last_turns, values(rows, "ground_truth"), strict=True):
        right = {true_letter(letter, options.letters) for letter in _accepted(truth)} - {None}
        scores.append(chosen_letter(answer.text if answer else turn, options.letters) in right if right else None)
    return {"score": scores, "rule": answer_rules(said, "whole_reply")}


def regex(rows: pa.Table, options: Pattern) -> Columns:
    try:
        found = getattr(read(rows), options.part).str.contains(options.pattern)
    except pl.exceptions.ComputeError as error:
        reason = next((line for line in str(error).splitlines() if line.startswith("error:")), "it is too large")
        raise InputError(
            f"The pattern {options.pattern!r} can't be used ({reason.removeprefix('error: ')}). Patterns here run in "
            "linear time, without look-around or back-references; for those, write a function."
        ) from None
    return {"score": found.fill_null(False).to_arrow()}


def think_answer_format(rows: pa.Table, options: NoOptions) -> Columns:
    """Tagged reasoning, then an answer block with something in it."""
    said = read(rows)
    answered = said.block_spans.texts().fill_null("").str.strip_chars() != ""
    return {"score": (said.reasoning.is_not_null() & answered).to_numpy() & said.reasons_first}


def length(rows: pa.Table, options: Length) -> Columns:
    """The length; or with `max`, the share of it that is used, up to 1."""
    text = pl.Series(rows["completion"])
    size = text.str.len_chars() if options.unit == "characters" else text.str.count_matches(r"\S+")
    return {"score": (size if options.max is None else (size / options.max).clip(upper_bound=1)).to_arrow()}


def read(rows: pa.Table) -> Completions:
    return Completions(rows["completion"], rows["prompt"] if "prompt" in rows.column_names else None)


def _accepted(truth: Any) -> list[Any]:
    """The right answers that a ground truth names. Search-R1 has them as {"target": […]}."""
    if isinstance(truth, dict):
        return _accepted(*truth.values()) if len(truth) == 1 else []
    if isinstance(truth, str) and truth.startswith(('["', '"', "['", '{"target"', "{'target'")):
        for parsed in (json.loads, ast.literal_eval):  # verl may log its JSON in a string, and pandas a list's repr
            with suppress(ValueError, SyntaxError, TypeError):
                return [truth, *_accepted(parsed(truth))]
    return [item for item in (truth if isinstance(truth, list) else [truth]) if item is not None]


def answer_rules(said: Completions, unmarked: Rule) -> pa.Array:
    """The rule that finds each answer. `unmarked` is the grader's rule for a reply that marks none."""
    pairs = zip(said.marked_answers, said.last_turns, strict=True)
    return pa.array([answer.rule if answer else unmarked if turn.strip() else "none" for answer, turn in pairs])


SCORERS: dict[str, Callable[[pa.Table, Any], Columns]] = {
    "math.numeric": numeric,
    "text.exact_match": exact_match,
    "text.choice": choice,
    "text.regex": regex,
    "text.format": think_answer_format,
    "text.length": length,
}
NEED_TRUTH = ("math.", "temporal.", "text.exact_match", "text.choice")
