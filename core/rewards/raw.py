"""One reward's raw scores for a rollouts table: reward.parquet, with a `score` per row and null for a missing one."""

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from posteval.core.arrays import Floats
from posteval.core.errors import InputError
from posteval.core.rewards.calling import Call, Outcome, Rows, part
from posteval.core.rewards.workers import worker_for
from posteval.core.rollouts.columns import field_numbers, input_columns
from posteval.core.rollouts.table import ROLLOUTS, batches, values, where
from posteval.core.store import Artifact, Draft
from posteval.core.threads import in_threads
from posteval.core.user_code import UserFunction

REWARD = "reward.parquet"
PLACE = ["sample_id", "shard", "line"]
ROWS_PER_CALL = 64
GIVE_UP_AFTER = 8


def read_logged(rollouts: Artifact, column: str, out: Draft) -> None:
    write_raw_scores(out, rollouts, score_table({"score": field_numbers(rollouts, column)}), None)


def score_function(
    rollouts: Artifact, function: UserFunction, call: Call, timeout: float, workers: int, out: Draft
) -> None:
    answered, stops = threading.Event(), list[str]()

    def score(rows: Rows) -> list[Outcome]:
        outcomes = []
        with worker_for(function, call) as worker:
            for outcome in worker.score(rows, timeout):
                outcomes.append(outcome)
                stops.append(str(outcome.error)) if outcome.stopped else answered.set()
                if len(stops) >= GIVE_UP_AFTER and not answered.is_set():  # rather than wait out every row
                    raise InputError(f"{function} gave no answer on any of the first {len(stops)} rows. {stops[0]}")
            # The batch was split to find the rows to blame. A reward may compare within it, so the rest go together.
            sound = [index for index, outcome in enumerate(outcomes) if not outcome.error]
            if 1 < len(sound) < len(outcomes) and not worker.takes_one_row:
                for index, outcome in zip(sound, worker.score(part(rows, sound), timeout), strict=True):
                    outcomes[index] = outcome
        return outcomes

    tables: list[pa.Table] = []
    errors, first_error = 0, None
    for outcomes in in_threads(score, _calls(rollouts), workers):
        failed = [index for index, outcome in enumerate(outcomes) if outcome.error]
        if failed and first_error is None:
            first_error = sum(map(len, tables)) + failed[0], outcomes[failed[0]].error
        errors += len(failed)
        names = dict.fromkeys(name for outcome in outcomes for name in outcome.components)
        components = {f"component.{name}": [o.components.get(name) for o in outcomes] for name in names}
        tables.append(score_table({"score": [outcome.score for outcome in outcomes]} | components))
    table = pa.concat_tables(tables, promote_options="default")
    if first_error:
        out.facts.update(errors=errors, first_at=place_of(rollouts, first_error[0]), first_error=first_error[1])
    write_raw_scores(out, rollouts, table, None, name=str(function))


def has_truth(rollouts: Artifact) -> bool:
    return "ground_truth" in rollouts.facts.get("fields", ["ground_truth"])


def _calls(rollouts: Artifact) -> Iterator[Rows]:
    """Rows for one call each: whole runs of a prompt's rollouts, since some rewards compare within a batch."""
    # A completion read from a field named `solution` or `answer` must not be taken for the ground truth.
    named = {name: column for name, column in input_columns(rollouts).items() if column != "completion"}
    short = {name.rpartition("[].")[2]: column for name, column in named.items()}
    known = ["sample_id", "prompt", "completion"] + ["ground_truth"] * has_truth(rollouts)
    columns = short | named | {name: name for name in known}
    for table in batches(rollouts):
        decoded = {column: values(table, column) for column in set(columns.values())}
        rows, ids, start = {name: decoded[column] for name, column in columns.items()}, decoded["sample_id"], 0
        for end in range(1, len(ids) + 1):
            if end == len(ids) or (end - start >= ROWS_PER_CALL and ids[end] != ids[end - 1]):
                yield part(rows, range(start, end))
                start = end


def score_table(columns: dict[str, Any]) -> pa.Table:
    arrays = {name: c if isinstance(c, pa.Array) else pa.array(c, from_pandas=True) for name, c in columns.items()}
    return pa.table({name: a if name == "rule" else a.cast(pa.float64()) for name, a in arrays.items()})


def write_raw_scores(
    out: Draft, rollouts: Artifact, table: pa.Table, why_missing: str | None, name: str | None = None
) -> None:
    """With `why_missing`, a missing score is an error of that row. With `name`, having no score at all fails."""
    scores: Floats = table["score"].to_numpy()
    missing = np.flatnonzero(np.isnan(scores))
    out.facts["missing"] = len(missing)
    if why_missing and len(missing):
        out.facts.update(errors=len(missing), first_at=place_of(rollouts, missing[0]), first_error=why_missing)
    if name and len(missing) == len(scores):
        cause = "It returned None every time."
        if "first_error" in out.facts:
            cause = f"At {out.facts['first_at']}: {out.facts['first_error']}"
        raise InputError(f"{name} scored none of the {len(scores)} rows. {cause}".strip())
    out.write_table(REWARD, table)


def place_of(rollouts: Artifact, row: int | np.integer[Any]) -> str:
    return where(rollouts.table(ROLLOUTS, PLACE), int(row))
