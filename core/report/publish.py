"""The files at the store's root: summary.json, metrics.parquet, summary.md and report.html."""

import json
from typing import Any

from posteval import __version__
from posteval.core.plan import Plan
from posteval.core.plan.progress import standing
from posteval.core.store import fingerprint

SUMMARY, METRICS, MARKDOWN, REPORT = "summary.json", "metrics.parquet", "summary.md", "report.html"


def publish(plan: Plan, *, force: bool = False) -> dict[str, Any]:
    """Write them, unless they already show the store as it is, and return the summary."""
    state = _state(plan)
    if not force and (current := _current(plan, state)):
        return current
    # These import SciPy and Arrow, which a run with nothing to do shouldn't wait for.
    from posteval.core.report.history import History
    from posteval.core.report.markdown import markdown
    from posteval.core.report.page import page
    from posteval.core.report.summary import metrics_parquet, summarise

    history = History.of(plan)
    summary = summarise(plan, history) | {"report": f"{plan.store.url}/{REPORT}", "state": state}
    plan.store.create()
    plan.store.write(METRICS, metrics_parquet(summary))
    plan.store.write(MARKDOWN, markdown(summary).encode())
    plan.store.write(REPORT, page(summary, history).encode())
    plan.store.write(SUMMARY, json.dumps(summary, allow_nan=False).encode())  # last, as it vouches for the rest
    return summary


def _state(plan: Plan) -> str:
    """A hash of all that the files depend on."""
    work = [({s: job.id for s, job in slots.jobs.items()}, standing(plan, slots)) for slots in plan.all_slots()]
    judged = sorted(plan.selected) if plan.config.checks else None
    is_deleted = {name: bool(checkpoint.gone) for name, checkpoint in plan.checkpoints.items()}
    return fingerprint([__version__, plan.config, plan.store.url, plan.found, is_deleted, judged, work])


def _current(plan: Plan, state: str) -> dict[str, Any] | None:
    if not {SUMMARY, METRICS, MARKDOWN, REPORT} <= set(plan.store.names("")):
        return None
    summary = plan.store.read_json(SUMMARY)
    return summary if summary and summary.get("state") == state else None
