"""Findings about the rewards and the shards, across checkpoints."""

from collections.abc import Iterator

import numpy as np

from posteval.core.arrays import Groups, floats
from posteval.core.report.changes import Change, changes
from posteval.core.report.history import History, Results
from posteval.core.report.words import interval, number, units_of
from posteval.core.rewards.scores import SCORES, WELL_FORMED
from posteval.core.statistics import ALPHA, Difference, Sample, difference
from posteval.core.store import Finding

FORMAT_REWARDS = ("temporal.format", "text.format")
ENOUGH_ROWS = 8


def regressions(history: History) -> Iterator[Finding]:
    for change in changes(history):
        if change.better:
            continue
        d, last = change.difference, history.having(change.metric)[-1]
        verb, amount = "fell" if (d.value or 0) < 0 else "rose", interval(d, signed=True)
        over = f"{d.n:,} {'paired' if d.paired else 'unpaired'} {units_of(change.metric)}"
        message = f"{change.metric} {verb} from {change.began.name} on: {amount} "
        message += (
            "against all before it."
            if change.pooled
            else f"at {change.at.name} against {change.since.name}, on {over}."
        )
        if change.at is not last:
            now = history.difference(change.metric, last, change.since)
            if now and now.value is not None and now.value * (d.value or 0) <= 0:
                message += f" By {last.name} it has recovered: {interval(now, signed=True)}."
            else:
                message += f" By {last.name} the difference is no longer beyond noise."
        yield Finding(code="regression", checkpoint=change.began.name, message=message, metric=change.metric)


def constant_rewards(history: History) -> Iterator[Finding]:
    """One value on every row of the run is most often a parser that never matches."""
    scored = [results.artifacts["scores"] for results in history.checkpoints if "scores" in results.artifacts]
    rows = sum(scores.manifest.rows["scores.parquet"] for scores in scored)
    for reward in history.config.rewards if rows >= ENOUGH_ROWS else ():
        seen = {bound for scores in scored for bound in scores.facts["ranges"].get(reward.name, ())}
        if len(seen) < 2:
            is_what = f"is {number(seen.pop())} on" if seen else "has no score on"
            message = f"{reward.name} {is_what} all {rows:,} rollouts, so it teaches nothing. Check that it reads them."
            yield Finding(code="constant_reward", message=message, metric=f"reward/{reward.name}")


def missing_last_ranks(history: History) -> Iterator[Finding]:
    """A gap among the ranks shows within a checkpoint. A missing last one shows only beside the others."""
    loaded = {r.name: r.artifacts["rollouts"] for r in history.checkpoints if "rollouts" in r.artifacts}
    fullest = max(loaded, key=lambda name: len(loaded[name].facts["shards"]), default="")
    for name, rollouts in loaded.items():
        have, most = rollouts.facts, loaded[fullest].facts
        is_known = any(finding.code == "missing_rank" for finding in rollouts.manifest.findings)
        if have["shards"].keys() < most["shards"].keys() and have["prompts"] < most["prompts"] and not is_known:
            absent = ", ".join([shard for shard in most["shards"] if shard not in have["shards"]][:8])
            message = (
                f"{name} lacks {absent}: it has {have['prompts']:,} prompts, where {fullest} has {most['prompts']:,}."
            )
            yield Finding(code="missing_rank", checkpoint=name, message=message)


def gains_from_format(history: History) -> Iterator[Finding]:
    uses = {f"reward/{reward.name}": reward.use for reward in history.config.rewards}
    for gain in changes(history):
        if not gain.better or gain.pooled or uses.get(gain.metric) in FORMAT_REWARDS:
            continue
        for without_format, view in _views_without_format(history, gain):
            whole = gain.difference.value or 0
            if view.value is not None and view.high is not None and view.value < whole / 4 and view.high < whole:
                message = (
                    f"The gain in {gain.metric} at {gain.at.name}, {interval(gain.difference, signed=True)}, comes "
                    f"from format alone: {without_format} it is {interval(view, signed=True)}."
                )
                yield Finding(code="format_gain", checkpoint=gain.began.name, message=message, metric=gain.metric)
                break


def _views_without_format(history: History, gain: Change) -> Iterator[tuple[str, Difference]]:
    """The same comparison in each way that a better format can't move."""
    at, since, name = gain.at, gain.since, gain.metric.removeprefix("reward/")
    if lenient := history.difference(f"lenient/{name}", at, since):
        yield "with the right number accepted wherever it stands in the last three,", lenient
    if name == "total" and (rest := _total_but_format(history, at, since)):
        yield "without the format rewards", rest
    formed = history.difference("text/well_formed_fraction", at, since)
    if formed and formed.p is not None and formed.p < ALPHA and (formed.value or 0) > 0:
        samples = [_well_formed(results, gain.metric) for results in (at, since)]
        if samples[0] and samples[1]:
            yield "among well-formed rollouts", difference(samples[0], samples[1])


def _well_formed(results: Results, metric: str) -> Sample | None:
    if results.estimates["text/well_formed_fraction"].value == 1:
        return results.samples[metric]
    return results.samples.get(metric + WELL_FORMED)


def _total_but_format(history: History, at: Results, since: Results) -> Difference | None:
    formats = {reward.name: 0.0 for reward in history.config.rewards if reward.use in FORMAT_REWARDS and reward.weight}
    if not formats:
        return None
    stack = history.config.stack.changed(formats)

    def sample(results: Results) -> Sample:
        scores = results.artifacts["scores"].table(SCORES)
        groups = Groups.of(scores["sample_id"])
        total = stack.total({name: floats(scores[name]) for name in stack.weights})
        return Sample(groups.names, groups.mean(np.nan_to_num(total)))

    return difference(sample(at), sample(since))
