"""Rollouts to read: two of one prompt that differ in a behaviour, shortened around it."""

import json
import re

import numpy as np
import polars as pl

from posteval.core.behaviours.features import Features
from posteval.core.behaviours.model import Example, Excerpt
from posteval.core.behaviours.naming import Wording
from posteval.core.behaviours.timeline import Timeline

CONTEXT = 200
"""Characters that are kept on each side of a phrase, and at each end of a text."""


def excerpt(timeline: Timeline, row: int, text: str, pattern: str | None = None, after: int = 0) -> Excerpt:
    found = re.compile(pattern).search(text, after) if pattern else None
    parts = (text[: found.start()], found[0], text[found.end() :]) if found else (text, "", "")
    reward, truth = timeline.total[row], np.nan if timeline.truth is None else timeline.truth[row]
    return Excerpt(
        checkpoint=timeline.points[timeline.point[row]].name,
        before=shortened(parts[0]),
        marked=parts[1],
        after=shortened(parts[2]),
        reward=None if np.isnan(reward) or not timeline.paid else reward,
        truth=None if np.isnan(truth) else truth,
    )


def shortened(text: str) -> str:
    if len(text) <= 3 * CONTEXT:
        return text
    return f"{text[:CONTEXT]} [… {len(text) - 2 * CONTEXT:,} characters …] {text[-CONTEXT:]}"


def _last_message(prompt: str) -> str:
    """A conversation is stored as JSON. Its last message is what tells one prompt from another."""
    try:
        content = json.loads(prompt)[-1]["content"]
    except (ValueError, LookupError, TypeError):
        return prompt
    return content if isinstance(content, str) else prompt


def example(features: Features, feature: int, wording: Wording, sign: int, is_unearned: bool) -> Example | None:
    """The best kind of pair that the sample has: of one group, paid in the behaviour's direction, and equally right
    if it is unearned. Among those it is the one with the median gap in reward, so that it is typical."""
    timeline, rows = features.timeline, features.rows
    table = pl.DataFrame(
        {
            "has": features.in_sample([feature])[:, 0] > 0,
            "group": timeline.groups.index[rows],
            "prompt": timeline.prompt[rows],
            "paid": np.nan_to_num(timeline.total[rows]) * sign,
            "truth": timeline.truth[rows] if is_unearned and timeline.truth is not None else np.zeros(len(rows)),
        }
    ).with_row_index("place")
    shows, lacks = table.filter("has").sort("paid", "place"), table.filter(~pl.col("has")).sort("paid", "place")
    if shows.is_empty() or lacks.is_empty():
        return None
    pair = {"place": shows["place"][-1], "place_right": lacks["place"][0]}
    for keys in (["group", "truth"], ["group"], ["prompt"]):
        pairs = shows.unique(keys, keep="last").join(lacks.unique(keys, keep="first"), keys)
        pairs = pairs.with_columns(gap=pl.col("paid") - pl.col("paid_right")).sort("gap", "prompt", "place")
        if "group" in keys or pairs.filter(pl.col("gap") > 0).height:
            pairs = pairs.filter(pl.col("gap") > 0)
        if pairs.height:
            pair = pairs.row(pairs.height // 2, named=True)
            break
    one, other = pair["place"], pair["place_right"]
    text, prompt = features.completions[one], features.prompts[one]
    call = text.find(f'"{wording.tool}"') if wording.kind == "argument" else 0
    return Example(
        prompt=prompt and shortened(_last_message(prompt)),
        same_prompt=timeline.prompt[rows[one]] == timeline.prompt[rows[other]],
        shows=excerpt(timeline, rows[one], text, wording.pattern, max(0, call)),
        lacks=excerpt(timeline, rows[other], features.completions[other]),
    )
