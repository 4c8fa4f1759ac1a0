"""[[checks]]: a check passes or fails only where the whole interval is on one side of its limit."""

from collections.abc import Collection, Iterator
from typing import Any

from posteval.core.base_config import Check
from posteval.core.errors import suggest
from posteval.core.results.finished import Results
from posteval.core.results.gather import gathered
from posteval.core.results.run import Run
from posteval.core.results.statistics import ROUND_OFF, Estimate, units_to_settle
from posteval.core.results.unscored import WorstCase, worst_difference, worst_level
from posteval.core.results.words import interval
from posteval.core.store import Finding

FEWEST_ALIKE = 6
"""Fewer units than this agree by chance too often for an interval of no width to be believed."""


def judge(
    run: Run, selected: Collection[str], *, settled: bool
) -> tuple[list[dict[str, Any]], list[Finding], list[str]]:
    """Each check's outcomes, the findings among them, and errors.

    A metric that nothing has is an error once the work is `settled`: a typo must not pass a gate.
    """
    outcomes: list[dict[str, Any]] = []
    errors = []
    all_series = [*run.splits, *filter(None, [run.trainer_evaluations])]
    for check in run.config.checks:
        known = {metric for series in all_series for results in series.checkpoints for metric in results.estimates}
        if check.metric not in known and settled:
            errors.append(f"checks: no metric is named {check.metric!r}. {suggest(check.metric, sorted(known))}")
        else:
            series = _series_for(run, all_series[1:], check.metric)
            outcomes += _judged(series, check, selected if series is run else series.selected)
    codes = {"fail": "check_failed", "unsettled": "check_unsettled"}
    findings = [
        Finding(
            code=codes[o["result"]],
            checkpoint=o["checkpoint"],
            message=o["message"],
            metric=o["metric"],
            split=o["split"],
        )
        for result in codes
        for o in outcomes
        if o["result"] == result
    ]
    return outcomes, gathered(findings) + [Finding(code="check_invalid", message=error) for error in errors], errors


def _series_for(run: Run, of_the_log: list[Run], metric: str) -> Run:
    """The checkpoints. Only a metric that they can't have is judged on the training log."""
    if any(metric in results.estimates for results in run.checkpoints):
        return run
    if run.facts.get("has_evaluation_rollouts") and not run.metric(metric).is_logged:
        return run  # they are not loaded yet, or have failed
    return next((series for series in of_the_log if any(metric in r.estimates for r in series.checkpoints)), run)


def _judged(run: Run, check: Check, selected: Collection[str]) -> Iterator[dict[str, Any]]:
    begun = [r for r in run.checkpoints if r.name in selected and (r.artifacts or r.estimates)]
    judged = [results for results in begun if run.may_have(check.metric, results)] or begun
    for results in judged[-1:] if check.at == "latest" else judged:
        is_baseline = check.at == "every" and results is run.baseline_for(check.metric)
        yield from (o for o in _outcomes(run, check, results) if not is_baseline or o["rule"] in ("min", "max"))


def _outcomes(run: Run, check: Check, results: Results) -> Iterator[dict[str, Any]]:
    level = results.estimates.get(check.metric)
    baseline = run.baseline_for(check.metric)
    delta = None if results is baseline else run.difference(check.metric, results, baseline)
    for rule, limit in (
        ("max_drop", check.max_drop),
        ("max_rise", check.max_rise),
        ("min", check.min),
        ("max", check.max),
    ):
        if limit is None:
            continue
        is_change = rule.startswith("max_")
        estimate, bound = delta if is_change else level, -limit if rule == "max_drop" else limit
        is_floor = rule in ("max_drop", "min")
        result = _result(estimate, bound, is_floor=is_floor)
        needed = units_to_settle(estimate, bound) if estimate and result == "unsettled" else None
        seen = f"{check.metric} has no {'change from the baseline' if is_change else 'value'} yet"
        if estimate and estimate.value is not None:
            seen = f"{check.metric} {'changed by' if is_change else 'is'} {interval(estimate, signed=is_change)}"
        units, why = run.metric(check.metric).counts, ""
        worst = _worst_case(run, check.metric, results, is_change, is_floor) if result == "pass" else None
        if worst and _result(worst.estimate, bound, is_floor=is_floor) != "pass":
            result, why = "unsettled", f" {worst.why}"
        elif needed and estimate:
            why = f" About {needed:,} {units} would, where there are {estimate.n:,}."
        elif result == "unsettled" and estimate and estimate.n == 1:
            why = f" It takes more than one of the {units} to tell."
        verb = {"pass": "passes", "fail": "fails", "unsettled": "can't settle"}[result]
        is_settled = result != "unsettled"
        if not is_settled and check.unsettled == "fail" and results.status != "pending":
            result, why = "fail", f'{why} The check has unsettled = "fail".'
        yield {
            "metric": check.metric,
            "split": run.split,
            "rule": rule,
            "limit": limit,
            "checkpoint": results.name,
            "result": result,
            "settled": is_settled,
            "estimate": estimate and estimate.model_dump(),
            "prompts_needed": needed,
            "message": f"At {results.name}, {seen}, which {verb} {rule} = {limit:g}.{why}",
        }


def _worst_case(run: Run, metric: str, results: Results, is_change: bool, is_floor: bool) -> WorstCase[Estimate] | None:
    sign = 1 if is_floor else -1
    if is_change and (baseline := run.baseline_for(metric)):
        return worst_difference(run, metric, results, baseline, sign)
    return worst_level(run, metric, results, sign)


def _result(estimate: Estimate | None, bound: float, *, is_floor: bool) -> str:
    if estimate is None or estimate.value is None:
        return "unsettled"
    # A metric that is one exact number, such as a drift, has no n and needs no interval.
    low, high = (estimate.value, estimate.value) if estimate.n is None else (estimate.low, estimate.high)
    if low is None or high is None:
        return "unsettled"
    if estimate.n is not None and estimate.n < FEWEST_ALIKE and high - low <= ROUND_OFF:
        return "unsettled"
    worst, best = (low - bound, high - bound) if is_floor else (bound - high, bound - low)
    return "pass" if worst >= -ROUND_OFF else "fail" if best < -ROUND_OFF else "unsettled"
