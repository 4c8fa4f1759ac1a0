"""A run's results as flat tables."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

_NUMBERS = [("value", pa.float64()), ("low", pa.float64()), ("high", pa.float64()), ("n", pa.int64())]
METRICS = pa.schema(
    [
        ("checkpoint", pa.string()),
        ("step", pa.int64()),
        ("metric", pa.string()),
        *_NUMBERS,
        *((f"delta_{name}".removesuffix("_value"), kind) for name, kind in _NUMBERS),
        ("paired", pa.bool_()),
        ("split", pa.string()),
    ]
)
FINDINGS = pa.schema(
    (name, pa.string()) for name in ("code", "severity", "title", "split", "checkpoint", "metric", "message")
)


def metrics_table(summary: dict[str, Any]) -> pa.Table:
    """A row per metric and checkpoint, or window of the training log. The trainer's own curves have one per step."""
    rows = list(_metric_rows(summary["checkpoints"], "eval"))
    if training := summary.get("training"):
        logged = training["trainer_curves"]
        rows += (row for row in _metric_rows(training["windows"], "train") if row["metric"] not in logged)
        rows += (
            {"checkpoint": f"step {step}", "step": step, "metric": metric, "value": value, "split": split}
            for split, curves in (("train", logged), ("eval", training["evaluation_curves"]))
            for metric, curve in curves.items()
            for step, value in zip(curve["steps"], curve["values"], strict=True)
        )
    return pa.Table.from_pylist(rows, METRICS)


def _metric_rows(entries: list[dict[str, Any]], split: str) -> Iterator[dict[str, Any]]:
    for entry in entries:
        for metric, numbers in entry["metrics"].items():
            delta = numbers["delta"] or {}
            yield (
                {"checkpoint": entry["name"], "step": entry["step"], "metric": metric, "split": split, **numbers}
                | {f"delta_{name}": value for name, value in delta.items()}
                | {"delta": delta.get("value"), "paired": delta.get("paired")}
            )


def with_scores(rollouts: pa.Table, scores: pa.Table) -> pa.Table:
    """The two tables side by side. An input's field whose name a score has taken becomes `input.NAME`."""
    scores = scores.drop_columns(["sample_id", "rollout"])
    names = [f"input.{name}" if name in scores.column_names else name for name in rollouts.column_names]
    return pa.table([*rollouts.columns, *scores.columns], names=[*names, *scores.column_names])
