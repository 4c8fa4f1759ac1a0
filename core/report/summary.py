"""The summary: every number, finding and check, as plain JSON. What can't be known is null."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from posteval.core.base_config import Check
from posteval.core.config import Config
from posteval.core.report.checks import judge
from posteval.core.report.findings import find, unfinished_work
from posteval.core.report.parts import REPORTING
from posteval.core.report.recommend import recommend
from posteval.core.results.changes import changes
from posteval.core.results.declarations import TOTAL
from posteval.core.results.run import Results, Run
from posteval.core.store import Finding
from posteval.core.store.artifacts import FORMAT_VERSION


def summarise(run: Run[Config]) -> dict[str, Any]:
    checks, check_findings, check_errors = _judged(run)
    findings = [*check_findings, *unfinished_work(run), *find(run)]
    severities = [run.catalogue.finding(finding.code).severity for finding in findings]
    entries, training = _entries(run), _training(run)
    windows = training["windows"] if training else []
    return {
        "format_version": FORMAT_VERSION,
        "name": run.config.name,
        "verdict": "fail" if "fail" in severities else "warn" if set(severities) - {"note"} else "pass",
        "baseline": run.baseline and run.baseline.name,
        "recommended": recommend(run, findings),
        "findings": [f.model_dump() | {"severity": severity} for f, severity in zip(findings, severities, strict=True)],
        "checks": checks,
        "changes": [change.summary(run) for change in changes(run)],
        "errors": run.errors + check_errors,
        "notes": _notes(run),
        "checkpoints": entries,
        "training": training,
        "declarations": {name: run.metric(name).summary() for name in _metrics_in(entries + windows)},
        **{field: make(run) for part in REPORTING for field, make in part.summary.items()},
        "artifacts": run.urls,
    }


def _judged(run: Run[Config]) -> tuple[list[dict[str, Any]], list[Finding], list[str]]:
    """A check is on the evaluation. Only where no checkpoint can have its metric is it on the training log."""
    on_log = tuple(check for check in run.config.checks if _is_only_in_training(run, check.metric))
    on_checkpoints = tuple(check for check in run.config.checks if check not in on_log)
    checks, findings, errors = judge(_checking(run, on_checkpoints), run.selected, settled=_all_settled(run))
    if on_log and run.training:
        more, found, _ = judge(_checking(run.training, on_log), run.training.selected, settled=True)
        checks += (outcome | {"split": "train"} for outcome in more)
        findings += (finding.model_copy(update={"split": "train"}) for finding in found)
    return [{"split": "eval"} | outcome for outcome in checks], findings, errors


def _checking(run: Run[Config], checks: tuple[Check, ...]) -> Run[Config]:
    return replace(run, config=run.config.model_copy(update={"checks": checks}))


def _is_only_in_training(run: Run, metric: str) -> bool:
    is_evaluated = any(metric in results.estimates or results.status != "complete" for results in run.checkpoints)
    return not is_evaluated and bool(run.training and run.training.having(metric))


def _training(run: Run) -> dict[str, Any] | None:
    if not (training := run.training):
        return None

    def curves(split: str) -> dict[str, Any]:
        by_metric = run.pooled.curves.filter(split=split).partition_by("metric", as_dict=True)
        return {
            name: {"steps": rows["step"].to_list(), "values": rows["value"].to_list()}
            for (name,), rows in by_metric.items()
        }

    def window(results: Results, entry: dict[str, Any]) -> dict[str, Any]:
        prompts = max(
            (len(s) for name, s in results.samples.items() if run.metric(name).counts == "prompts"), default=None
        )
        return {
            "name": results.name,
            "first_step": results.first_step,
            "step": entry["step"],
            "prompts": prompts,
            "metrics": entry["metrics"],
        }

    return {
        "windows": list(map(window, training.checkpoints, _entries(training))),
        "changes": [change.summary(training) for change in changes(training)],
        "curves": curves("train"),
        "evaluation_curves": curves("eval"),
        "files": [
            {"name": part.name, "status": part.status, "errors": part.errors, "artifacts": part.urls}
            for part in run.log
        ],
    }


def _all_settled(run: Run) -> bool:
    asked_for = (results for results in run.checkpoints if results.name in run.selected)
    return bool(run.checkpoints or run.log) and all(results.status == "complete" for results in (*asked_for, *run.log))


def _entries(run: Run) -> list[dict[str, Any]]:
    entries, previous = [], None
    for results in run.checkpoints:
        entries.append(_entry(run, results, previous))
        previous = results if results.artifacts else previous
    return entries


def _entry(run: Run, results: Results, previous: Results | None) -> dict[str, Any]:
    def against(metric: str, other: Results | None) -> dict[str, Any] | None:
        difference = None if other is results else run.difference(metric, results, other)
        return difference.model_dump() if difference else None

    facts = results.artifacts["rollouts"].facts if "rollouts" in results.artifacts else {}
    return {
        "name": results.name,
        "step": results.checkpoint.step,
        "status": results.status,
        "errors": results.errors,
        "rows": facts.get("rows"),
        "prompts": facts.get("prompts"),
        "metrics": {
            metric: estimate.model_dump()
            | {"delta": against(metric, run.baseline_for(metric)), "previous": against(metric, previous)}
            for metric, estimate in results.estimates.items()
        },
        "artifacts": results.urls,
    }


def _metrics_in(entries: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for entry in entries for name in entry["metrics"]))


def _notes(run: Run) -> list[dict[str, Any]]:
    """Each remark once, with the checkpoints that it is true of (none, for the run's own)."""
    important = [*_about_the_baseline(run), *(note for part in REPORTING for note in part.notes(run))]
    own = [*important, *(note for artifact in run.artifacts.values() for note in artifact.manifest.notes)]
    notes: dict[str, list[str]] = {note: [] for note in own}
    for results in (*run.checkpoints, *run.log):
        for note in {note: None for artifact in results.artifacts.values() for note in artifact.manifest.notes}:
            notes.setdefault(note, []).append(results.name)
    return [{"message": note, "checkpoints": names, "important": note in important} for note, names in notes.items()]


def _about_the_baseline(run: Run) -> Iterator[str]:
    if not run.baseline or not run.checkpoints[1:] or (run.config.checkpoints and run.config.checkpoints.baseline):
        return
    first = run.baseline.checkpoint
    if first.step and not first.is_base:
        fix = "Add rollouts of the model before training as step 0, or name its weights in checkpoints.base."
        yield f"The baseline, {first.name}, is already trained, so what changed before it is not seen. {fix}"
    elif (scored := run.baseline_for(TOTAL)) and scored is not run.baseline and scored.value(TOTAL) is not None:
        yield (
            f"The base model has no evaluation rollouts, so the rewards are measured against {scored.name}, which is "
            "already trained."
        )
