"""One reward's raw scores for a rollouts table: reward.parquet, with a `score` per row and null for a missing one."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from posteval.core.arrays import Floats, nullable
from posteval.core.config.base import Section
from posteval.core.errors import BadRowError, InputError
from posteval.core.rewards import temporal
from posteval.core.rewards.built_in import NEED_TRUTH, SCORERS
from posteval.core.rewards.calling import Call, Outcome, Rows, part
from posteval.core.rewards.completions import Completions
from posteval.core.rewards.workers import worker_for
from posteval.core.rollouts.columns import field_numbers, input_columns
from posteval.core.rollouts.table import ROLLOUTS, batches, values, where
from posteval.core.store import Artifact, Draft
from posteval.core.threads import in_threads
from posteval.core.user_code import UserFunction

REWARD, FEATURES, GROUNDING = "reward.parquet", "features.parquet", "grounding.parquet"
PLACE = ["sample_id", "shard", "line"]
RECALL_AT = (0.3, 0.5, 0.7)
ROWS_PER_CALL = 64
GIVE_UP_AFTER = 8


def read_text(rollouts: Artifact, anchors: Sequence[str] | None, threads: int, out: Draft) -> None:
    """Split each completion once, for its features and, given anchors, for all six temporal rewards."""

    def read(rows: pa.Table) -> tuple[pa.Table, pa.Table | None]:
        parts = Completions(rows["completion"])
        if anchors is None:
            return parts.features(), None
        try:
            truth = temporal.read_truths(rows["ground_truth"].cast(pa.large_string()))
        except BadRowError as error:
            raise InputError(f"{where(rows, error.row)}: {error.problem}") from None
        said = temporal.read_grounding(parts, anchors)
        scores = {name: nullable(scores) for name, scores in temporal.score(said, truth).items()}
        dropped = {"dropped": said.answer.dropped + said.timesteps.dropped, "dropped_truths": truth.dropped}
        return parts.features(), pa.table(scores | dropped)

    if anchors is not None:
        require_truth(rollouts, "temporal.iou")
    read_parts = list(in_threads(read, batches(rollouts, [*PLACE, "completion", "ground_truth"]), threads))
    out.write_table(FEATURES, pa.concat_tables(features for features, _ in read_parts))
    if anchors is not None:
        grounding = pa.concat_tables(scores for _, scores in read_parts)
        out.write_table(GROUNDING, grounding)
        backwards = "intervals end no later than they start, and are left out"
        if dropped := int(np.sum(grounding["dropped"])):
            out.notes.append(f"In the completions, {dropped} {backwards}.")
        if len(rows := np.flatnonzero(grounding["dropped_truths"])):
            out.find(
                "bad_ground_truth", f"In {len(rows)} rows' ground truth, {backwards}: {_place(rollouts, rows[0])}."
            )


def pick_temporal(rollouts: Artifact, text: Artifact, name: str, out: Draft) -> None:
    scores = text.table(GROUNDING, [name])[name].to_numpy()
    columns = {"score": scores}
    if name == "iou":
        # An IoU of exactly 0.5 can come out of floats a hair short.
        columns |= {f"recall@{at}": np.where(np.isnan(scores), np.nan, scores >= at - 1e-9) for at in RECALL_AT}
    _write(out, rollouts, _table(columns), f"it has more than {temporal.MAX_INTERVALS:,} intervals")


def score_built_in(rollouts: Artifact, use: str, options: Section, out: Draft) -> None:
    require_truth(rollouts, use)
    scored = (_table(SCORERS[use](rows, options)) for rows in batches(rollouts, ["completion", "ground_truth"]))
    reason = "its ground truth is no plain number" if use == "math.numeric" else "it has no ground truth"
    _write(out, rollouts, pa.concat_tables(scored), reason, name=use)


def read_logged(rollouts: Artifact, column: str, out: Draft) -> None:
    _write(out, rollouts, _table({"score": field_numbers(rollouts, column)}), None)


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
        tables.append(_table({"score": [outcome.score for outcome in outcomes]} | components))
    table = pa.concat_tables(tables, promote_options="default")
    if first_error:
        out.facts.update(errors=errors, first_at=_place(rollouts, first_error[0]), first_error=first_error[1])
    _write(out, rollouts, table, None, name=str(function))


def require_truth(rollouts: Artifact, use: str) -> None:
    if use.startswith(NEED_TRUTH) and not _has_truth(rollouts):
        raise InputError(
            f"{use} needs a ground truth, and {next(iter(rollouts.facts['shards']))} has none that posteval knows. "
            f"Name it in `shards.fields.ground_truth`, or `join` it. "
            f"The fields are {', '.join(input_columns(rollouts))}."
        )


def _has_truth(rollouts: Artifact) -> bool:
    return "ground_truth" in rollouts.facts.get("fields", ["ground_truth"])


def _calls(rollouts: Artifact) -> Iterator[Rows]:
    """Rows for one call each: whole runs of a prompt's rollouts, since some rewards compare within a batch."""
    # A completion read from a field named `solution` or `answer` must not be taken for the ground truth.
    named = {name: column for name, column in input_columns(rollouts).items() if column != "completion"}
    short = {name.rpartition("[].")[2]: column for name, column in named.items()}
    known = ["sample_id", "prompt", "completion"] + ["ground_truth"] * _has_truth(rollouts)
    columns = short | named | {name: name for name in known}
    for table in batches(rollouts):
        decoded = {column: values(table, column) for column in set(columns.values())}
        rows, ids, start = {name: decoded[column] for name, column in columns.items()}, decoded["sample_id"], 0
        for end in range(1, len(ids) + 1):
            if end == len(ids) or (end - start >= ROWS_PER_CALL and ids[end] != ids[end - 1]):
                yield part(rows, range(start, end))
                start = end


def _table(columns: dict[str, Any]) -> pa.Table:
    arrays = {name: c if isinstance(c, pa.Array) else pa.array(c, from_pandas=True) for name, c in columns.items()}
    return pa.table({name: a if name == "rule" else a.cast(pa.float64()) for name, a in arrays.items()})


def _write(out: Draft, rollouts: Artifact, table: pa.Table, why_missing: str | None, name: str | None = None) -> None:
    """With `why_missing`, a missing score is an error of that row. With `name`, having no score at all fails."""
    scores: Floats = table["score"].to_numpy()
    missing = np.flatnonzero(np.isnan(scores))
    out.facts["missing"] = len(missing)
    if why_missing and len(missing):
        out.facts.update(errors=len(missing), first_at=_place(rollouts, missing[0]), first_error=why_missing)
    if name and len(missing) == len(scores):
        cause = "It returned None every time."
        if "first_error" in out.facts:
            cause = f"At {out.facts['first_at']}: {out.facts['first_error']}"
        raise InputError(f"{name} scored none of the {len(scores)} rows. {cause}".strip())
    out.write_table(REWARD, table)


def _place(rollouts: Artifact, row: int | np.integer[Any]) -> str:
    return where(rollouts.table(ROLLOUTS, PLACE), int(row))
