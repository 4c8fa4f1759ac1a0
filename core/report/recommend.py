"""Which checkpoint to keep, which others can't be told apart from it, and what is wrong with it."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from posteval.core.errors import suggest
from posteval.core.plan.audit import true_metrics
from posteval.core.report.changes import FEW_PROMPTS
from posteval.core.report.checks import judge
from posteval.core.report.glossary import DIP, TOTAL, direction
from posteval.core.report.history import History, Results
from posteval.core.report.words import interval, number, units_of
from posteval.core.statistics import ALPHA, ROUND_OFF
from posteval.core.store import Finding
from posteval.core.store.files import filesystem

OTHER_METRICS = ("preference/accuracy", "validation/loss", "retention/loss")
GAMED = ("reward_gamed", "reasoning_collapse")
GAMEABLE = ("shortcut_pays", "wrong_answer_pays")
LASTING_FAULTS = {
    "reasoning_collapse": "it reasons less",
    "forgetting": "it has begun to forget",
    "reward_gamed": "it games the reward",
    DIP: "it lies in a dip",
    "regression": "it scores worse",
    "chosen_logprob_fell": "it finds the chosen answers less likely",
}
OWN_FAULTS = {
    "checkpoint_failed": "part of its evaluation failed",
    "checkpoint_incomplete": "its evaluation is incomplete",
    "missing_rank": "a shard of its rollouts is missing",
}
MOST_NAMED = 3
MOST_RUNNERS_UP = 10


def recommend(history: History, findings: list[Finding]) -> dict[str, Any] | None:
    """None with under two checkpoints to choose from. Where the data can't choose, `name` is None."""
    if sum(bool(results.estimates) for results in history.checkpoints) < 2:
        return None
    metric, why = _metric(history, findings)
    if metric is None:
        return None
    candidates = _having(history, metric)
    if not candidates:
        known = {name: None for results in history.checkpoints for name in results.estimates}
        return _undecided(metric, f"no checkpoint has {metric}, which report.keep_by names. {suggest(metric, known)}")
    if metric == TOTAL and (gamed := _gaming(findings)):
        since = f" from {gamed.checkpoint} on" if gamed.checkpoint else ""
        advice = "Set report.keep_by to a metric that says how good the answers are."
        return _undecided(metric, f"the total reward is being gamed{since}, so a higher one proves nothing. {advice}")
    if len(candidates) < 2:
        return None
    if _too_few(candidates, metric):
        return _undecided(metric, _why_too_few(candidates, metric))
    return _choice(history, findings, metric, why, candidates)


def _metric(history: History, findings: list[Finding]) -> tuple[str | None, str]:
    """What to go by, and why that in place of the total."""
    config = history.config
    true = [metric for metric in true_metrics(config) if metric != TOTAL and _having(history, metric)]
    if asked := config.report.keep_by:
        metric = f"reward/{asked}" if asked in (*config.stack.weights, "total") else asked
    else:
        named = true if config.audit and config.audit.true_metrics else []
        metric = next((m for m in (*named, TOTAL, *OTHER_METRICS) if _having(history, m)), "")
    if metric == TOTAL and true:
        if _gaming(findings):
            return true[0], " (the total is being gamed)"
        if not asked and any(finding.code in GAMEABLE for finding in findings):
            return true[0], " (the total pays a shortcut)"
    return metric or None, ""


def _gaming(findings: list[Finding]) -> Finding | None:
    return next((f for f in findings if f.code in GAMED or (f.code == "format_gain" and f.metric == TOTAL)), None)


def _having(history: History, metric: str) -> list[Results]:
    return [r for r in history.checkpoints if metric in r.estimates and r.estimates[metric].value is not None]


def _too_few(candidates: list[Results], metric: str) -> bool:
    """With a handful of prompts that differ between checkpoints, the best is the one that drew the easiest."""
    samples = [results.samples[metric] for results in candidates if metric in results.samples]
    if not samples or (usual := median(map(len, samples))) >= FEW_PROMPTS:
        return False
    return usual < 2 or len({frozenset(sample.units.to_pylist()) for sample in samples}) > 1


def _why_too_few(candidates: list[Results], metric: str) -> str:
    usual, units = int(median(results.estimates[metric].n or 0 for results in candidates)), units_of(metric)
    each = f"one {units[:-1]}" if usual == 1 else f"{usual} {units} of its own"
    return (
        f"each has {each}, so the highest {metric} would be luck. "
        f"Evaluate a few checkpoints on the same {FEW_PROMPTS} or more {units}."
    )


def _undecided(metric: str, reason: str) -> dict[str, Any]:
    message = f"No checkpoint can be recommended: {reason}".strip()
    choice = {"name": None, "metric": metric, "estimate": None, "best": None}
    return choice | {"ties": [], "faults": [], "message": message}


def _choice(
    history: History, findings: list[Finding], metric: str, why: str, candidates: list[Results]
) -> dict[str, Any]:
    """The best; or, where that has a fault, the best of its ties that has none."""
    sign = direction(metric, history.config) or 1
    levels = _levels(history, metric, candidates)
    candidates = [results for results in candidates if results.name in levels]
    # Of equals, the earliest: it has had the least time to go wrong in ways that nothing here measures.
    best, *rest = sorted(candidates, key=lambda results: -round(sign * levels[results.name] / ROUND_OFF))

    def ties_of(chosen: Results) -> list[str]:
        others = [results for results in candidates if results is not chosen]
        return [results.name for results in others if not _differs(history, metric, chosen, results, len(others))]

    ties, faults = ties_of(best), list(dict.fromkeys(_faults(history, findings, best)))
    runners_up = [results for results in rest if results.name in ties][:MOST_RUNNERS_UP] if faults else []
    top, wrong = "the highest" if sign > 0 else "the lowest", faults and _listed(faults, "and", len(faults))
    if keep := next((results for results in runners_up if not any(_faults(history, findings, results))), None):
        message = (
            f"Keep {keep.name}: its {metric}{why}, {interval(keep.estimates[metric])}, can't be told apart from "
            f"{top}. That is {best.name}'s, but {wrong}."
        )
        ties, faults = ties_of(keep), []
    else:
        keep = best
        message = f"Keep {best.name}: it has {top} {metric}{why}, {interval(best.estimates[metric])}"
        if ties:
            message += f", though it can't be told apart from {_listed(ties, 'or')}"
        elif rest and best.estimates[metric].n:
            message += ", and is ahead of every other beyond noise"
        message += f". But {wrong}." if faults else "."
    choice = {"name": keep.name, "metric": metric, "estimate": keep.estimates[metric].model_dump(), "best": best.name}
    return choice | {"ties": ties, "faults": faults, "message": message}


def _levels(history: History, metric: str, candidates: list[Results]) -> dict[str, float]:
    """Each against the fullest checkpoint, on the units that they share, so that lacking the hard prompts wins
    nothing. One that has the metric on another scale is left out."""
    fullest = max(reversed(candidates), key=lambda results: results.estimates[metric].n or 0)
    levels = {}
    for results in candidates:
        own, change = results.estimates[metric], history.difference(metric, results, fullest)
        if change and change.value is not None:
            mostly_shared = 2 * (change.n or 0) >= (own.n or 0)
            unpaired = (own.value or 0) - (fullest.estimates[metric].value or 0)
            levels[results.name] = change.value if mostly_shared else unpaired
    return levels


def _differs(history: History, metric: str, best: Results, other: Results, comparisons: int) -> bool:
    """At this level, the truly best checkpoint is the chosen one or among its ties at least 19 times in 20."""
    change = history.difference(metric, best, other)
    if change and change.n is None:  # one exact number, with no noise to allow for
        return abs(change.value or 0) > ROUND_OFF
    return bool(change and change.p is not None and change.p < ALPHA / comparisons)


def _faults(history: History, findings: list[Finding], best: Results) -> Iterator[str]:
    for outcome in judge(history, [best.name], settled=False)[0]:
        if outcome["result"] == "fail":
            yield f"it fails the check {outcome['rule']} = {outcome['limit']:g} on {outcome['metric']}"
    if not filesystem(best.checkpoint.url).exists(best.checkpoint.url):
        yield "its files have been deleted"
    for code, fault in LASTING_FAULTS.items():
        alike = (finding for finding in findings if finding.code == code)
        if evidence := next(filter(None, (_still_worse(history, finding, best) for finding in alike)), None):
            yield f"{fault} ({evidence})"
    for finding in findings:
        if finding.code in OWN_FAULTS and finding.checkpoint == best.name:
            yield OWN_FAULTS[finding.code]


def _still_worse(history: History, finding: Finding, best: Results) -> str | None:
    """The numbers, if what the finding saw had begun by this checkpoint and had not yet passed."""
    if not (metric := finding.metric):
        return None
    series, sign = _having(history, metric), direction(metric, history.config) or 1
    names = [results.name for results in series]
    if best.name not in names or finding.checkpoint not in names[1 : names.index(best.name) + 1]:
        return None
    before = max(series[: names.index(str(finding.checkpoint))], key=lambda r: sign * (r.estimates[metric].value or 0))
    change = history.difference(metric, best, before)
    if not change or change.p is None or change.p >= ALPHA / (len(series) - 1) or sign * (change.value or 0) >= 0:
        return None
    now, then = (number(results.estimates[metric].value) for results in (best, before))
    return f"{metric} {now}, from {then}"


def _listed(items: Sequence[str], joint: str, most: int = MOST_NAMED) -> str:
    named = [*items[:most], f"{len(items) - most:,} more"] if len(items) > most else list(items)
    return f"{', '.join(named[:-1])} {joint} {named[-1]}" if named[1:] else named[0]
