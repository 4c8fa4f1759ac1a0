"""A table of rollouts as a timeline, with no store in between."""

import numpy as np
import polars as pl

from posteval.core.arrays import Groups
from posteval.core.behaviours.timeline import Point, Timeline
from posteval.core.rewards.advantages import advantages
from posteval.core.rewards.completions import Completions
from posteval.core.rewards.stack import Stack


def timeline_of(rollouts: pl.DataFrame, rewards: list[str], truth: str | None = None) -> Timeline:
    """`rollouts` has `step`, `prompt`, `completion` and the scores, and may have `sample_id` and `truncated`."""
    steps = rollouts["step"].unique().sort().to_list()
    group = "sample_id" if "sample_id" in rollouts.columns else "prompt"
    groups = Groups.of(rollouts.select(pl.struct("step", group).hash()).to_series().to_arrow())
    paid = {name: rollouts[name].cast(pl.Float64).to_numpy() for name in rewards}
    features = pl.DataFrame(Completions(rollouts["completion"].to_arrow()).features())
    return Timeline(
        points=[Point(f"step-{step}", step) for step in steps],
        point=np.searchsorted(steps, rollouts["step"].to_numpy()),
        groups=groups,
        prompt=rollouts["prompt"].hash().to_numpy().view(np.int64),
        advantage=advantages(Stack(dict.fromkeys(rewards, 1.0)), paid, groups),
        paid=paid,
        truth=rollouts[truth].cast(pl.Float64).to_numpy() if truth else None,
        features=features.with_columns(truncated=rollouts.get_column("truncated", default=pl.lit(None, pl.Boolean))),
        read=lambda column, rows: rollouts[column].gather(rows),
    )
