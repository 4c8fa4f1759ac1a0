"""A completion's parts, found for a whole column at once.

The answer is the last `<answer>…</answer>` block. The reasoning is what stands before a `</think>` that comes
before that block, from `<think>` on, or from the start where the chat template supplied that tag.
Polars' patterns never backtrack, so no completion, however degenerate, takes more than linear time.
"""

from collections.abc import Sequence

import polars as pl
import pyarrow as pa

from posteval.core.arrays import Column

Texts = Sequence[str | None] | Column | pl.Series

FEATURES = pa.schema(
    [
        ("length", pa.int64()),  # in characters, as is the next
        ("reasoning_length", pa.int64()),
        ("has_reasoning", pa.bool_()),
        ("answers", pa.int64()),  # answer blocks, or else \boxed{} answers
    ]
)


def as_series(texts: Texts) -> pl.Series:
    return pl.Series("text", texts).cast(pl.String)


def split_completions(completions: Texts) -> pl.DataFrame:
    """Columns `text`, `reasoning` and `answer`. A part that is absent is null, and so is blank reasoning."""
    text = as_series(completions).fill_null("")
    closed = _before_last(text, "</answer>")
    before = _before_last(closed, "<answer>")
    inside = closed.str.split("<answer>").list.last().str.split("</answer>").list.first()
    thought = _before_last(before.fill_null(text), "</think>")
    return pl.DataFrame({"text": text, "before": before, "inside": inside, "thought": thought}).select(
        "text",
        reasoning=_unless_blank(pl.col("thought").str.split("<think>").list.last().str.strip_chars()),
        answer=pl.when(pl.col("before").is_not_null()).then("inside"),
    )


def text_features(parts: pl.DataFrame) -> pa.Table:
    """Plain features of each split completion, which need no ground truth."""
    text = pl.col("text")
    blocks, boxes = (text.str.count_matches(tag, literal=True) for tag in ("</answer>", "\\boxed"))
    features = parts.select(
        length=text.str.len_chars(),
        reasoning_length=pl.col("reasoning").str.len_chars().fill_null(0),
        has_reasoning=pl.col("reasoning").is_not_null(),
        answers=pl.when(blocks > 0).then(blocks).otherwise(boxes),
    )
    return features.to_arrow().cast(FEATURES)


def _before_last(text: pl.Series, tag: str) -> pl.Series:
    """What comes before the tag's last occurrence; null where it has none."""
    pieces = text.str.split(tag)
    count = pieces.list.len()
    before = pieces.list.first().zip_with(count > 1, pl.Series([None], dtype=pl.String))
    if (repeated := (count > 2).arg_true()).len():
        several = pieces.gather(repeated)
        before = before.scatter(repeated, several.list.head(several.list.len() - 1).list.join(tag))
    return before


def _unless_blank(text: pl.Expr) -> pl.Expr:
    return pl.when(text != "").then(text)
