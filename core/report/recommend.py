"""Which checkpoint to keep, which others can't be told apart from it, and what is wrong with it."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from posteval.core.config import Config
from posteval.core.errors import suggest
from posteval.core.listing import listed
from posteval.core.report.faults import Faults, is_untrained
from posteval.core.results.changes import FEW_PROMPTS
from posteval.core.results.declarations import TOTAL
from posteval.core.results.detected import Detected
from posteval.core.results.finished import Results
from posteval.core.results.run import Run
from posteval.core.results.statistics import ALPHA, ROUND_OFF
from posteval.core.results.unscored import worst_difference, worst_level
from posteval.core.results.words import interval
from posteval.core.store import Finding

MOST_NAMED = 3
MOST_RUNNERS_UP = 10
"""This many of the best are searched for faults, and as many again from all over the run."""


def recommend(run: Run[Config], found: Sequence[Finding]) -> dict[str, Any] | None:
    """None with under two checkpoints to choose from. Where the data can't choose, `name` is None."""
    if sum(bool(results.estimates) for results in run.checkpoints) < 2:
        return None
    findings = list(map(Detected.of, found))
    metric, why = _metric(run, findings)
    if metric is None:
        return None
    candidates = _having(run, metric)
    if not candidates:
        known = {name: None for results in run.checkpoints for name in results.estimates}
        return _undecided(metric, f"no checkpoint has {metric}, which report.keep_by names. {suggest(metric, known)}")
    if metric == TOTAL and (gamed := _gaming(run, findings)):
        since = f" from {gamed.checkpoint} on" if gamed.checkpoint else ""
        advice = "Set report.keep_by to a metric that says how good the answers are."
        return _undecided(metric, f"the total reward is being gamed{since}, so a higher one proves nothing. {advice}")
    if len(candidates) < 2:
        return None
    if _too_few(candidates, metric):
        return _undecided(metric, _why_too_few(candidates, metric, run.metric(metric).counts))
    return _choice(run, Faults(run, findings), metric, why, candidates)


def _metric(run: Run[Config], findings: list[Detected]) -> tuple[str | None, str]:
    """What to go by, and why that in place of the total."""
    config = run.config
    true = [metric for metric in config.true_metrics if metric != TOTAL and _having(run, metric)]
    if asked := config.report.keep_by:
        metric = f"reward/{asked}" if asked in (*config.stack.weights, "total") else asked
    else:
        named = true if config.audit and config.audit.true_metrics else []
        metric = next((m for m in (*named, *run.catalogue.keep_by) if _having(run, m)), "")
    if metric == TOTAL and true:
        # The user's own choice of the total gives way only to gaming that has happened.
        doubts = (f for f in findings if not (asked or f.until) and run.catalogue.finding(f.code).against_total)
        if doubt := _gaming(run, findings) or next(doubts, None):
            return true[0], f" ({run.catalogue.finding(doubt.code).against_total})"
    return metric or None, ""


def _gaming(run: Run[Config], findings: list[Detected]) -> Detected | None:
    return next((f for f in findings if run.catalogue.finding(f.code).is_gaming and not f.is_minor), None)


def _having(run: Run[Config], metric: str) -> list[Results]:
    having = (results for results in run.checkpoints if results.value(metric) is not None)
    return [results for results in having if metric not in results.under_other_settings]


def _too_few(candidates: list[Results], metric: str) -> bool:
    """With a handful of prompts that differ between checkpoints, the best is the one that drew the easiest."""
    samples = [results.samples[metric] for results in candidates if metric in results.samples]
    if not samples or (usual := median(map(len, samples))) >= FEW_PROMPTS:
        return False
    return usual < 2 or len({frozenset(sample.units.to_pylist()) for sample in samples}) > 1


def _why_too_few(candidates: list[Results], metric: str, units: str) -> str:
    usual = int(median(results.estimates[metric].n or 0 for results in candidates))
    each = f"one {units[:-1]}" if usual == 1 else f"{usual} {units} of its own"
    return (
        f"each checkpoint has only {each}, so the highest {metric} would be luck. "
        f"Evaluate a few checkpoints on the same {FEW_PROMPTS} or more {units}."
    )


def _undecided(metric: str, reason: str) -> dict[str, Any]:
    message = f"No checkpoint can be recommended: {reason}".strip()
    choice = {"name": None, "metric": metric, "estimate": None, "best": None, "is_base": False, "without_faults": None}
    return choice | {"ties": [], "faults": [], "reason": message, "message": message}


def _choice(run: Run[Config], faults: Faults, metric: str, why: str, candidates: list[Results]) -> dict[str, Any]:
    """Of the best and those that tie with it, the one with the fewest faults."""
    sign = run.metric(metric).sign or 1
    levels = _levels(run, metric, candidates)
    candidates = [results for results in candidates if results.name in levels]
    # Of equals, the earliest: it has had the least time to go wrong in ways that nothing here measures.
    best, *rest = sorted(candidates, key=lambda results: -round(sign * levels[results.name] / ROUND_OFF))

    # These have a better mean than the best only because more of their rollouts went unscored.
    ahead = (results for results in rest if sign * (results.value(metric) or 0) > sign * (best.value(metric) or 0))
    flattered = [results for results in ahead if worst_level(run, metric, results, sign)]
    rest = [results for results in rest if results not in flattered]

    def ties_of(chosen: Results) -> list[Results]:
        others = [results for results in candidates if results is not chosen]
        pairs = ((other, chosen) if other in flattered else (chosen, other) for other in others)
        return [o for o, pair in zip(others, pairs, strict=True) if not _differs(run, metric, *pair, len(others))]

    ties, keep, top = ties_of(best), best, "the highest" if sign > 0 else "the lowest"
    if faults.of(best):
        keep = min([best, *_shortlist(ties, rest)], key=lambda results: len(faults.of(results)))
    is_base, estimate, own = is_untrained(run, keep), interval(keep.estimates[metric]), faults.of(keep)
    reason = "the base model is the best choice, since " if is_base else ""
    if keep is best:
        reason += "if unscored rollouts are given the worst score, " if flattered else ""
        has_rivals = bool(candidates[1:] and best.estimates[metric].n)
        reason += f"it has {top} {metric}{why}, {estimate}{_margin(run, ties, has_rivals)}"
    else:
        ties = ties_of(keep)
        reason += (
            f"its {metric}{why}, {estimate}, can't be told apart from {top}. {best.name} has {top}, but "
            f"{listed(faults.of(best))}."
        )
    reason += "".join(_caveats(run, metric, keep, flattered))
    message, clean = f"Keep {keep.name}: {reason}", None
    if own:
        message += f" But {listed(own)}." if keep is best else f" {keep.name} has fewer faults: {listed(own)}."
        if clean := next((results for results in _shortlist(candidates, rest) if not faults.of(results)), None):
            which = f"the base model ({clean.name})" if is_untrained(run, clean) else clean.name
            message += f" The best checkpoint with no fault is {which}, at {interval(clean.estimates[metric])}."
    return {
        "name": keep.name,
        "metric": metric,
        "estimate": keep.estimates[metric].model_dump(),
        "best": best.name,
        "is_base": is_base,
        "without_faults": clean and clean.name,
        "ties": [results.name for results in ties],
        "faults": own,
        "reason": reason,
        "message": message,
    }


def _caveats(run: Run[Config], metric: str, keep: Results, flattered: list[Results]) -> Iterator[str]:
    declared, level = run.metric(metric), keep.value(metric) or 0
    if names := [results.name for results in flattered]:
        yield f" The mean looks better at {listed(names, MOST_NAMED)}, but it leaves out the unscored rollouts."
    worst = worst_level(run, metric, keep, declared.sign or 1)
    if worst and declared.matters((worst.estimate.value or 0) - level, level):
        yield f" {worst.why}"
    if failed := [results.name for results in run.checkpoints if results.errors and results.value(metric) is None]:
        yield f" That leaves out {listed(failed, MOST_NAMED)}, which could not be evaluated."
    if not declared.sign:
        yield f" Neither way is known to be better for {metric}, so the highest was chosen."


def _shortlist(among: list[Results], ranked: list[Results]) -> list[Results]:
    """Best first. A fault often holds of all the best, since they come late, so some are taken from the whole run."""
    allowed, spread = set(among), set(among[:: max(1, len(among) // MOST_RUNNERS_UP)])
    in_order = [results for results in ranked if results in allowed]
    return [results for place, results in enumerate(in_order) if place < MOST_RUNNERS_UP or results in spread]


def _margin(run: Run[Config], ties: list[Results], has_rivals: bool) -> str:
    """The end of the sentence on the best."""
    if not ties:
        return ", and is ahead of every other beyond noise." if has_rivals else "."
    tied = f", though it can't be told apart from {listed([each.name for each in ties], MOST_NAMED, 'or')}."
    if is_untrained(run, ties[0]):
        return f"{tied} {ties[0].name} is the base model, so training has not been shown to help."
    return tied


def _levels(run: Run[Config], metric: str, candidates: list[Results]) -> dict[str, float]:
    """Each checkpoint's difference from the one with the most prompts, on the prompts that they share. So none gains
    by lacking the hard prompts. One that has the metric on another scale is left out."""
    fullest = max(candidates, key=lambda results: results.estimates[metric].n or 0)
    changes = {results.name: run.difference(metric, results, fullest) for results in candidates}
    levels = {name: change.value for name, change in changes.items() if change and change.value is not None}
    for results in candidates:  # nor does one gain by leaving bad rollouts unscored
        if results.name in levels and (worst := worst_level(run, metric, results, run.metric(metric).sign or 1)):
            levels[results.name] += (worst.estimate.value or 0) - (results.value(metric) or 0)
    return levels


def _differs(run: Run[Config], metric: str, one: Results, other: Results, comparisons: int) -> bool:
    """With the worst score for the rollouts that went unscored at `one` and not at `other`.

    At this significance level, the truly best checkpoint is the chosen one or among its ties at least 19 times in 20.
    """
    worst = worst_difference(run, metric, one, other, run.metric(metric).sign or 1)
    change = worst.estimate if worst else run.difference(metric, one, other)
    if change and change.n is None:  # one exact number, with no noise to allow for
        return abs(change.value or 0) > ROUND_OFF
    return bool(change and change.p is not None and change.p < ALPHA / comparisons)
