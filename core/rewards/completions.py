"""A completion's parts, found for a whole column at once.

The answer is the last `<answer>…</answer>` block. The reasoning is what stands before a `</think>` that comes
before that block, from `<think>` on, or from the start where the chat template supplied that tag.
"""

from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa

from posteval.core.rewards.spans import Spans, Texts

FEATURES = pa.schema(
    [
        ("length", pa.int64()),  # in characters, as is the next
        ("reasoning_length", pa.int64()),
        ("has_reasoning", pa.bool_()),
        ("answers", pa.int64()),  # answer blocks, or else \boxed{} answers
    ]
)


class Completions:
    def __init__(self, texts: Texts) -> None:
        self.whole = Spans.of(texts)
        closed = self.whole.before_last("</answer>")
        inside = closed.after_last("<answer>")
        self.answer_spans = inside.before_first("</answer>").otherwise(inside)
        thought = closed.before_last("<answer>").otherwise(self.whole).before_last("</think>")
        self.reasoning_spans = thought.after_last("<think>").otherwise(thought)

    @cached_property
    def text(self) -> pl.Series:
        return self.whole.texts()

    @cached_property
    def answer(self) -> pl.Series:
        """Null where there is no block."""
        return self.answer_spans.texts()

    @cached_property
    def reasoning(self) -> pl.Series:
        """Without the space around it; null where there is none, or it is blank."""
        stripped = self.reasoning_spans.texts().str.strip_chars()
        return stripped.set(stripped == "", None)

    def features(self) -> pa.Table:
        """Plain features, which need no ground truth."""
        answers = self.whole.count("</answer>")
        if not answers.all():
            answers = np.where(answers, answers, self.text.str.count_matches("\\boxed", literal=True).to_numpy())
        columns = (self.text.str.len_chars(), self.reasoning.str.len_chars().fill_null(0), self.reasoning.is_not_null())
        return pa.table([*(column.to_arrow() for column in columns), answers], FEATURES.names).cast(FEATURES)


def split_completions(texts: Texts) -> pl.DataFrame:
    """Columns `text`, `reasoning` and `answer`."""
    parts = Completions(texts)
    return pl.DataFrame({"text": parts.text, "reasoning": parts.reasoning, "answer": parts.answer})
