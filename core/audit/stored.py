"""From stored rollouts and raw scores to the audit's arrays, and from its results back to the store."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from posteval.core.arrays import Floats, Groups, floats
from posteval.core.audit.duel import Duel
from posteval.core.audit.evidence import Evidence
from posteval.core.audit.jobs import AuditJob, Scored
from posteval.core.audit.made_up import Hole, Synthetic
from posteval.core.audit.margins import Thresholds
from posteval.core.audit.model import AUDIT, AUDITS, StackAudit
from posteval.core.audit.settings import Sides
from posteval.core.errors import InputError, suggest
from posteval.core.rewards.stack import Stack
from posteval.core.rollouts.table import ROLLOUTS
from posteval.core.store import Draft, Store


def run_audit(job: AuditJob, store: Store, out: Draft, holes: Sequence[Hole] = ()) -> None:
    stacks = dict(job.stacks)
    rewards = list(stacks["current"].weights)
    duel = read_duel(store, job.sides, job.real, rewards) if job.real else None
    evidence = Evidence(
        duel=duel,
        sides=describe(job.sides),
        archetypes=read_made_up(store, job.archetypes, rewards) if job.archetypes else None,
        shortcuts=read_made_up(store, job.shortcuts, rewards) if job.shortcuts else None,
        logged=job.logged,
        columns=job.columns,
        correct=job.correct,
        thresholds=Thresholds(*job.thresholds),
        limits=job.limits,
        seed=job.seed,
        holes=holes,
    )
    audits = evidence.audit(stacks)
    out.path(AUDIT).write_bytes(AUDITS.dump_json(audits, indent=1))
    if duel is not None and job.sides.split and not holes:
        write_margins(out, duel, stacks, audits["current"])


def read_scores(store: Store, scored: Scored, rewards: Iterable[str]) -> tuple[dict[str, Floats], Groups]:
    """Raw scores, which are all missing for a reward that couldn't score these rows."""
    groups = Groups.of(store.open(scored.rollouts).table(ROLLOUTS, ["sample_id"])["sample_id"])
    stored = {name: floats(store.open(job).table("reward.parquet")["score"]) for name, job in scored.rewards.items()}
    return {name: stored.get(name, np.full(len(groups.index), np.nan)) for name in rewards}, groups


def read_made_up(store: Store, scored: Scored, rewards: Iterable[str]) -> Synthetic:
    artifact = store.open(scored.rollouts)
    table = artifact.table(ROLLOUTS, ["shard", "position"])
    kinds = Groups.of(table["shard"])
    rows = {kind: np.flatnonzero(kinds.index == number) for number, kind in enumerate(kinds.names.to_pylist())}
    skipped = artifact.facts.get("skipped", 0)
    return Synthetic(*read_scores(store, scored, rewards), rows, table["position"].to_numpy(), skipped)


def read_duel(store: Store, sides: Sides, real: tuple[Scored, ...], rewards: Iterable[str]) -> Duel:
    scores = [read_scores(store, scored, rewards) for scored in real]
    if sides.split:
        raw, groups = scores[0]
        intended = _is_intended(sides, _feature(store, real[0], raw, sides.split))
        return Duel.within(raw, groups, intended == 1, intended == 0)
    try:
        return Duel.between(*scores[0], *scores[1])
    except InputError as error:
        raise InputError(
            f"audit.head_to_head can't compare {sides.intended!r} with {sides.shortcut!r}, since {error}"
        ) from None


def describe(sides: Sides) -> tuple[str, str]:
    """The intended side and the shortcut, in words."""
    if not sides.split:
        return str(sides.intended), str(sides.shortcut)
    if sides.split == "has_reasoning" and sides.model_fields_set == {"split"}:
        return "rollouts with reasoning", "rollouts without reasoning"
    if sides.equals is not None:
        yes, no, value = "=", "≠", sides.equals
    elif sides.below is not None:
        yes, no, value = "<", "≥", f"{sides.below:g}"
    else:
        yes, no, value = ">", "≤", f"{sides.above or 0:g}"
    return f"rollouts with {sides.split} {yes} {value}", f"rollouts with {sides.split} {no} {value}"


def write_margins(out: Draft, duel: Duel, stacks: Mapping[str, Stack], current: StackAudit) -> None:
    """A checkpoint's margins by prompt, as metrics."""
    margins = {}
    for name, stack in stacks.items():
        ours, theirs = (side.groups.mean(stack.total(side.raw)) for side in (duel.intended, duel.shortcut))
        margins["audit/margin" if name == "current" else f"audit/margin[stack={name}]"] = ours - theirs
    out.write_measures("audit", duel.prompts, margins)
    out.metrics["audit/win_rate"] = current.head_to_head.win_rate if current.head_to_head else None


def _feature(store: Store, scored: Scored, raw: Mapping[str, Floats], name: str) -> pa.Array | pa.ChunkedArray:
    """A feature of the text, a reward's raw score, or a column of the rollouts, in that order."""
    features = store.open(scored.features).table("features.parquet") if scored.features else pa.table({})
    rollouts = store.open(scored.rollouts)
    if name in features.column_names:
        return features[name]
    if name in raw:
        return pa.array(raw[name], from_pandas=True)
    if name in (columns := pq.read_schema(rollouts.path(ROLLOUTS)).names):
        return rollouts.table(ROLLOUTS, [name])[name]
    known = [*features.column_names, *raw, *columns]
    raise InputError(
        f"audit.head_to_head.split: no feature, reward or column is named {name!r}. {suggest(name, known)}"
    )


def _is_intended(sides: Sides, feature: pa.Array | pa.ChunkedArray) -> Floats:
    """1 or 0 per row, and NaN where the feature is missing: such a row is on neither side."""
    if sides.equals is not None:
        return floats(pc.equal(feature.cast(pa.large_string()), sides.equals))
    if pa.types.is_large_string(feature.type):
        raise InputError(
            f"audit.head_to_head.split: {sides.split!r} is text. Say which value is the intended style, with `equals`."
        )
    values = floats(feature)
    return np.where(
        np.isnan(values), np.nan, values > (sides.above or 0) if sides.below is None else values < sides.below
    )
