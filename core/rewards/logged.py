"""A reward whose scores the trainer logged: as the log has them, and beside the function that made them."""

import hashlib

import numpy as np
import pyarrow as pa

from posteval.core.arrays import Flags, Floats, Groups, floats, nullable
from posteval.core.errors import InputError
from posteval.core.rewards.raw import (
    PLACE,
    REWARD,
    failed_rollouts,
    place_of,
    read_unscored,
    score_table,
    write_raw_scores,
)
from posteval.core.rollouts.columns import field_numbers, field_values
from posteval.core.rollouts.table import ROLLOUTS
from posteval.core.store import Artifact, Draft

DISAGREEMENTS = "disagreements.parquet"
TOLERANCE = 1e-4
"""Absolute and relative. Trainers keep their scores in float32, and a spreadsheet may have rounded them."""


def write_logged(rollouts: Artifact, column: str, out: Draft, *, required: bool) -> None:
    scores = field_numbers(rollouts, column) if required else _logged_scores(rollouts, column, out)
    write_raw_scores(out, rollouts, score_table({"score": scores}), None)


def write_logged_first(rollouts: Artifact, column: str, computed: Artifact | InputError, out: Draft) -> None:
    """The log's scores, and the computed ones where it has none. `computed` may be why there are none of those."""
    logged = _logged_scores(rollouts, column, out)
    lacking = np.isnan(logged)
    if isinstance(computed, InputError):
        if lacking.all():
            raise computed
        table, unmatched = score_table({"score": np.full(len(logged), np.nan)}), np.zeros_like(lacking)
        errors = dict.fromkeys(range(len(logged)), str(computed))
    else:
        table, (errors, unmatched) = computed.table(REWARD), read_unscored(computed)
        out.facts.update({k: v for k, v in computed.facts.items() if k in ("completion_ids", "to_retry", "apart")})
    scores = floats(table["score"])
    _compare(rollouts, logged, scores, out)
    if not_compared := [error for row, error in errors.items() if not lacking[row]]:
        out.facts["logged"] |= {"not_compared": len(not_compared), "why_not": not_compared[0]}

    if (np.isnan(scores) & ~lacking).any():  # its other numbers would be those of a sample
        table = table.select(["score"])
    table = table.set_column(table.column_names.index("score"), "score", nullable(np.where(lacking, scores, logged)))
    errors = {row: error for row, error in errors.items() if lacking[row]}
    write_raw_scores(out, rollouts, table, None, errors=errors, unmatched=unmatched & lacking)


def rows_for_function(rollouts: Artifact, column: str, compare_rows: int) -> tuple[Flags, bool]:
    """The groups in which the log lacks a score, and a sample of the rest; and whether the log has any score."""
    groups = Groups.of(rollouts.table(ROLLOUTS, ["sample_id"])["sample_id"])
    if column in rollouts.facts.get("from_data", ()) or why_absent(rollouts, column):
        return np.ones(len(groups.index), bool), False
    lacking = np.isnan(field_numbers(rollouts, column))
    wanted = groups.sum(lacking & ~failed_rollouts(rollouts)) > 0
    lots = [hashlib.sha256(name.encode()).digest() for name in groups.names.to_pylist()]
    order = np.array(sorted(np.flatnonzero(~wanted).tolist(), key=lots.__getitem__), np.int64)
    wanted[order[np.cumsum(groups.sizes[order]) - groups.sizes[order] < compare_rows]] = True
    return wanted[groups.index], not lacking.all()


def why_absent(rollouts: Artifact, column: str) -> str | None:
    try:
        field_values(rollouts, column)
    except InputError as error:
        return str(error)
    return None


def _logged_scores(rollouts: Artifact, column: str, out: Draft) -> Floats:
    if reason := why_absent(rollouts, column):
        out.facts["absent"] = reason
        return np.full(rollouts.manifest.rows[ROLLOUTS], np.nan)
    return field_numbers(rollouts, column)


def _compare(rollouts: Artifact, logged: Floats, computed: Floats, out: Draft) -> None:
    both = ~np.isnan(logged) & ~np.isnan(computed)
    differ = np.flatnonzero(both & ~np.isclose(logged, computed, rtol=TOLERANCE, atol=TOLERANCE))
    out.facts["logged"] = {
        "computed": int((np.isnan(logged) & ~np.isnan(computed)).sum()),
        "compared": int(both.sum()),
        "differ": len(differ),
    }
    if len(differ):
        worst = differ[np.abs(logged - computed)[differ].argmax()]
        out.facts["logged"]["largest"] = [place_of(rollouts, worst), logged[worst].item(), computed[worst].item()]
        places = rollouts.table(ROLLOUTS, [*PLACE, "rollout"]).take(differ)
        scores = {"logged": logged[differ], "computed": computed[differ]}
        out.write_table(DISAGREEMENTS, pa.table({name: places[name] for name in places.column_names} | scores))
