"""The summary: every number, finding and check, as plain JSON. What can't be known is null."""

from typing import Any

from posteval.core.config import Config
from posteval.core.report.checks import judge
from posteval.core.report.findings import find, unfinished_work
from posteval.core.report.parts import REPORTING
from posteval.core.report.recommend import recommend
from posteval.core.results.changes import changes
from posteval.core.results.run import Results, Run
from posteval.core.store.artifacts import FORMAT_VERSION


def summarise(run: Run[Config]) -> dict[str, Any]:
    checks, check_findings, check_errors = judge(run, run.selected, settled=_all_settled(run))
    findings = [*check_findings, *unfinished_work(run), *find(run)]
    severities = [run.catalogue.finding(finding.code).severity for finding in findings]
    entries = _entries(run)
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
        "declarations": {name: run.metric(name).summary() for name in _metrics_in(entries)},
        **{field: make(run) for part in REPORTING for field, make in part.summary.items()},
        "artifacts": run.urls,
    }


def _all_settled(run: Run) -> bool:
    asked_for = (results for results in run.checkpoints if results.name in run.selected)
    return bool(run.checkpoints) and all(results.status == "complete" for results in asked_for)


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
            | {"delta": against(metric, run.baseline), "previous": against(metric, previous)}
            for metric, estimate in results.estimates.items()
        },
        "artifacts": results.urls,
    }


def _metrics_in(entries: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for entry in entries for name in entry["metrics"]))


def _notes(run: Run) -> list[dict[str, Any]]:
    """Each remark once, with the checkpoints that it is true of (none, for the run's own)."""
    important = [note for part in REPORTING for note in part.notes(run)]
    own = [*important, *(note for artifact in run.artifacts.values() for note in artifact.manifest.notes)]
    notes: dict[str, list[str]] = {note: [] for note in own}
    for results in run.checkpoints:
        for note in {note: None for artifact in results.artifacts.values() for note in artifact.manifest.notes}:
            notes.setdefault(note, []).append(results.name)
    return [{"message": note, "checkpoints": names, "important": note in important} for note, names in notes.items()]
