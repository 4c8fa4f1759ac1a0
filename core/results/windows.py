"""The training log as a series: its steps, pooled into windows that have enough prompts for an interval."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from posteval.core.arrays import flat
from posteval.core.checkpoints import Checkpoint
from posteval.core.results.changes import FEW_PROMPTS
from posteval.core.results.declarations import Catalogue
from posteval.core.results.finished import Results
from posteval.core.results.statistics import Estimate, Sample
from posteval.core.store import Artifact

_TEXT = pa.large_string()
GROUPS = pa.schema([("sample_id", _TEXT), ("step", pa.int64()), ("prompt", _TEXT)])
"""A row per group of a part of the log. `prompt` is equal where two steps drew the same prompt."""
CURVES = pa.schema([("split", _TEXT), ("metric", _TEXT), ("step", pa.int64()), ("value", pa.float64())])
"""The scalars that the trainer logged."""

Span = tuple[int, int]
"""A first and a last step."""

FEWEST_STEPS = 3
AMPLE_PROMPTS = 40
"""From about here the intervals hold their 95%, so a long run gets more windows rather than larger ones."""
ENOUGH_WINDOWS, MOST_WINDOWS = 12, 50


@dataclass(frozen=True)
class Pooled:
    windows: list[Results]
    """In order of their last steps. The log and the trainer's curves each have their own, as one may run ahead of the
    other or be sparser; where their spans are equal, they share one."""
    evaluations: list[Results]
    """The trainer's own, each with a plain number for every metric."""
    curves: pl.DataFrame
    """Each reward's mean at each step of the log, and the trainer's scalars, with the columns of CURVES."""
    evaluation_steps: list[int]
    """Steps that were left out, because they hold evaluation rollouts."""


def pool(parts: Sequence[Results], catalogue: Catalogue) -> Pooled:
    logs = [part for part in parts if "groups" in part.tables]
    loaded = [part.artifacts["rollouts"] for part in logs]
    groups = groups_of(loaded)
    repeated = repeated_evaluations(groups, loaded)
    groups = groups.join(repeated, on=("part", "step"), how="anti")
    measures = _measures(logs).join(groups, on=("part", "sample_id"), maintain_order="left")
    logged = (part.table("curves") for part in parts if "curves" in part.tables)
    scalars = pl.DataFrame(pa.concat_tables([CURVES.empty_table(), *logged]))
    trained = scalars.filter(split="train").with_columns(prompt=pl.col("step").cast(pl.String), weight=None)

    windows: dict[Span, Results] = {}
    steps = dict.fromkeys(trained["step"], 1)
    # A step's scalar is already a mean over its batch, so a short history can be cut in two smaller windows.
    fewest_steps = min(FEW_PROMPTS, max(FEWEST_STEPS, len(steps) // 2))
    for rows, spans in (
        (measures, window_spans(dict(groups.group_by("step").len().iter_rows()))),
        (trained, window_spans(steps, fewest_steps)),
    ):
        _fill([windows.setdefault(span, _window(span, catalogue)) for span in spans], rows)

    rewards = [f"reward/{name}" for name in (*catalogue.rewards, "total")]
    means = measures.filter(pl.col("metric").is_in(rewards)).group_by("metric", "step", maintain_order=True)
    by_step = means.agg(pl.col("value").mean()).select(pl.lit("train").alias("split"), "metric", "step", "value")
    return Pooled(
        windows=[windows[span] for span in sorted(windows, key=lambda span: span[::-1])],
        evaluations=list(_evaluations(scalars.filter(split="eval"), catalogue)),
        curves=pl.concat([by_step.sort("step", maintain_order=True), scalars]),
        evaluation_steps=sorted(set(repeated["step"])),
    )


def window_spans(sizes: Mapping[int, int], fewest: int = FEW_PROMPTS) -> list[Span]:
    """The windows for steps with these numbers of prompts.

    They are filled from the start, so a growing run keeps its earlier ones until their size doubles. What is left
    over at the end joins the last window, unless it is enough for an interval.
    """
    size = fewest
    while True:
        spans, start, held = [], None, 0
        for step in sorted(sizes):
            start, held = step if start is None else start, held + sizes[step]
            if held >= size:
                spans.append((start, step))
                start, held = None, 0
        if start is not None:
            spans.append((spans.pop()[0] if spans and held < fewest else start, max(sizes)))
        if len(spans) <= (ENOUGH_WINDOWS if size < AMPLE_PROMPTS else MOST_WINDOWS):
            return spans
        size *= 2


def _window(span: Span, catalogue: Catalogue) -> Results:
    first, last = span
    name = f"step {first}" if first == last else f"steps {first}–{last}"
    window = Results(Checkpoint(name, last, "", is_file=False), catalogue, first_step=first)
    window.samples = {}
    return window


def _evaluations(scalars: pl.DataFrame, catalogue: Catalogue) -> Iterator[Results]:
    for (step,), rows in scalars.sort("step", maintain_order=True).partition_by("step", as_dict=True).items():
        evaluation = _window((step, step), catalogue)
        evaluation.estimates = {metric: Estimate(value=value) for metric, value in rows["metric", "value"].iter_rows()}
        yield evaluation


def groups_of(logs: Sequence[Artifact]) -> pl.DataFrame:
    tables = [GROUPS.empty_table(), *(part.table("groups.parquet") for part in logs)]
    numbers = np.repeat(np.arange(-1, len(logs)), [len(table) for table in tables])
    return pl.DataFrame(pa.concat_tables(tables)).with_columns(part=pl.Series(numbers))


def _measures(logs: Sequence[Results]) -> pl.DataFrame:
    """A row per part, metric and group."""
    found = [(n, name, sample) for n, part in enumerate(logs) for name, sample in part.samples.items()]
    counts = [len(sample) for *_, sample in found]
    weights = (np.full(len(s), np.nan) if s.weights is None else s.weights for *_, s in found)
    return pl.DataFrame(
        {
            "part": np.repeat(np.array([n for n, *_ in found], np.int64), counts),
            "metric": pl.Series([name for _, name, _ in found], dtype=pl.String).gather(
                np.repeat(np.arange(len(found)), counts)
            ),
            "sample_id": pa.chunked_array([sample.units for *_, sample in found], _TEXT).combine_chunks(),
            "value": np.concatenate([[], *(sample.values for *_, sample in found)]),
            "weight": pl.Series(np.concatenate([[], *weights]), nan_to_null=True),
        }
    )


def _fill(windows: list[Results], measures: pl.DataFrame) -> None:
    """The prompt stays the unit: one that a window holds several times is averaged first."""
    ends = pl.Series([window.checkpoint.step for window in windows], dtype=pl.Int64)
    weight = pl.col("weight").fill_null(1.0)
    by_prompt = (
        measures.with_columns(window=ends.search_sorted(measures["step"]))
        .group_by("window", "metric", "prompt", maintain_order=True)
        .agg((pl.col("value") * weight).sum() / weight.sum(), pl.col("weight").mean())
    )
    for (window, metric), rows in by_prompt.partition_by("window", "metric", as_dict=True).items():
        weights = None if rows["weight"].has_nulls() else rows["weight"].to_numpy()
        units = flat(rows["prompt"].to_arrow()).cast(_TEXT)
        windows[window].samples[metric] = Sample(units, rows["value"].to_numpy(), weights)


def repeated_evaluations(groups: pl.DataFrame, logs: Sequence[Artifact]) -> pl.DataFrame:
    """The `part` and `step` of rows that TRL logged after an evaluation, as far as the rows alone can show it.

    Those are the same prompts each time, at regular steps, in a log whose other steps draw new prompts. A few prompts
    may come again by chance, or in the next epoch; then the steps between them come again too.
    """
    trls = [n for n, part in enumerate(logs) if part.facts["format"] == "trl"]
    drawn = groups.filter(pl.col("part").is_in(trls)).group_by("part", "step").agg(pl.col("prompt").sort().str.join())
    times = Counter(drawn["prompt"])
    again = [prompts for prompts, count in times.items() if count > 1]
    same = drawn.filter(pl.col("prompt").is_in(again)).sort("step")
    steps = same["step"].to_numpy()
    # The last evaluation may come early, at the end of the training.
    gaps = np.diff(steps)
    is_regular = len(again) == 1 and gaps[0] > 1 and steps[0] % gaps[0] == 0 and (gaps[:-1] == gaps[0]).all()
    return (
        same.select("part", "step")
        if is_regular and 2 * len(same) <= len(drawn)
        else same.select("part", "step").clear()
    )
