"""The summary: every number, finding and check, as plain JSON. What can't be known is null."""

from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from posteval.core.audit.summary import audit_summary
from posteval.core.checkpoints import Checkpoint
from posteval.core.plan import Plan
from posteval.core.plan.model import Slots
from posteval.core.plan.progress import Standing, standing
from posteval.core.report.changes import changes
from posteval.core.report.checks import judge
from posteval.core.report.findings import find, gathered
from posteval.core.report.history import History, Results
from posteval.core.report.recommend import recommend
from posteval.core.store import Artifact, Finding
from posteval.core.store.artifacts import FORMAT_VERSION

_NUMBERS = [("value", pa.float64()), ("low", pa.float64()), ("high", pa.float64()), ("n", pa.int64())]
METRICS_SCHEMA = pa.schema(
    [
        ("checkpoint", pa.string()),
        ("step", pa.int64()),
        ("metric", pa.string()),
        *_NUMBERS,
        *((f"delta_{name}".removesuffix("_value"), kind) for name, kind in _NUMBERS),
        ("paired", pa.bool_()),
    ]
)


def summarise(plan: Plan, history: History) -> dict[str, Any]:
    standings = {name: standing(plan, planned) for name, planned in plan.checkpoints.items()}
    errors = standing(plan, plan).errors
    checks, check_findings, check_errors = judge(history, plan.selected, settled=_all_settled(plan, standings))
    findings = [*check_findings, *_unfinished_work(standings, errors), *find(history)]
    measured = {results.name: results for results in history.checkpoints}
    entries, previous = [], None
    for checkpoint in plan.found:
        entry = _entry(checkpoint, standings.get(checkpoint.name, Standing("pending", [], [])))
        if (results := measured.get(checkpoint.name)) and results.artifacts:
            entry |= _measured(history, results, previous, plan.checkpoints[checkpoint.name])
            previous = results
        entries.append(entry)
    return {
        "format_version": FORMAT_VERSION,
        "name": plan.config.name,
        "verdict": "fail" if any(c["result"] == "fail" for c in checks) else "warn" if findings else "pass",
        "baseline": history.baseline and history.baseline.name,
        "recommended": recommend(history, findings),
        "findings": [finding.model_dump() for finding in findings],
        "checks": checks,
        "changes": [change.summary() for change in changes(history)],
        "errors": errors + check_errors,
        "notes": _notes(history),
        "checkpoints": entries,
        "audit": audit_summary(history),
        "artifacts": _shown(plan, history.artifacts),
    }


def metrics_parquet(summary: dict[str, Any]) -> bytes:
    """A row per checkpoint and metric."""
    rows = [
        {"checkpoint": entry["name"], "step": entry["step"], "metric": metric, **numbers}
        | {f"delta_{name}".removesuffix("_value"): value for name, value in (numbers["delta"] or {}).items()}
        | {"delta": (numbers["delta"] or {}).get("value"), "paired": (numbers["delta"] or {}).get("paired")}
        for entry in summary["checkpoints"]
        for metric, numbers in entry["metrics"].items()
    ]
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows, METRICS_SCHEMA), sink)
    return sink.getvalue().to_pybytes()


def _all_settled(plan: Plan, standings: dict[str, Standing]) -> bool:
    return bool(standings) and all(s.status == "complete" for n, s in standings.items() if n in plan.selected)


def _entry(checkpoint: Checkpoint, stands: Standing) -> dict[str, Any]:
    known = {"name": checkpoint.name, "step": checkpoint.step, "status": stands.status, "errors": stands.errors}
    return known | {"rows": None, "prompts": None, "metrics": {}, "artifacts": {}}


def _measured(history: History, results: Results, previous: Results | None, slots: Slots) -> dict[str, Any]:
    def against(metric: str, other: Results | None) -> dict[str, Any] | None:
        difference = None if other is results else history.difference(metric, results, other)
        return difference.model_dump() if difference else None

    facts = results.artifacts["rollouts"].facts if "rollouts" in results.artifacts else {}
    metrics = {
        metric: estimate.model_dump()
        | {"delta": against(metric, history.baseline), "previous": against(metric, previous)}
        for metric, estimate in results.estimates.items()
    }
    artifacts = _shown(slots, results.artifacts)
    return {"rows": facts.get("rows"), "prompts": facts.get("prompts"), "metrics": metrics, "artifacts": artifacts}


def _shown(slots: Slots, finished: dict[str, Artifact]) -> dict[str, str]:
    return {
        name: artifact.url(file)
        for slot, artifact in finished.items()
        for name, file in slots.jobs[slot].shows.items()
        if file in artifact.manifest.files
    }


def _unfinished_work(standings: dict[str, Standing], run_errors: list[str]) -> list[Finding]:
    own = [Finding(code="step_failed", message=error) for error in run_errors]
    return own + gathered(
        Finding(code=f"checkpoint_{stands.status}", checkpoint=name, message=error)
        for name, stands in standings.items()
        for error in stands.errors
    )


def _notes(history: History) -> list[dict[str, Any]]:
    """Each remark once, with the checkpoints that it is true of (none, for the run's own)."""
    notes: dict[str, list[str]] = {n: [] for artifact in history.artifacts.values() for n in artifact.manifest.notes}
    for results in history.checkpoints:
        for note in {note: None for artifact in results.artifacts.values() for note in artifact.manifest.notes}:
            notes.setdefault(note, []).append(results.name)
    return [{"message": note, "checkpoints": names} for note, names in notes.items()]
