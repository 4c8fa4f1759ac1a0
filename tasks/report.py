"""The last step: the report in the store, and what Prefect shows and announces of it."""

import re

from prefect import get_run_logger, task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.events import emit_event

from posteval.core.operations.announcements import news
from posteval.core.operations.sweep import Sweep
from posteval.core.report.markdown import markdown

MOST_NAMES = 100


def slug(name: str) -> str:
    """A run's name as Prefect takes it in keys and names."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-") or "run"


@task(name="write report", task_run_name="write report", cache_policy=NO_CACHE, persist_result=False)
def write_report(sweep: Sweep, *, is_final: bool) -> str:
    """Returns the report's path."""
    summary = sweep.report(replan=is_final and bool(sweep.turns))
    if is_final and (sweep.turns or not sweep.request.scheduled):
        name = summary["name"]
        create_markdown_artifact(markdown(summary), f"posteval-{slug(name)}", f"{name}: {summary['verdict']}")
    return summary["report"]


def announce(sweep: Sweep) -> None:
    """An event for each failed check, finding and failure that no sweep has announced."""
    summary = sweep.summary
    for item in news(sweep.plan.store, summary, sweep.awaited):
        get_run_logger().warning("%s", item.message)
        emit_event(
            item.event,
            resource={
                "prefect.resource.id": f"posteval.run.{slug(summary['name'])}",
                "prefect.resource.name": summary["name"],
                "posteval.code": item.code,
            },
            payload={
                "code": item.code,
                "metric": item.metric,
                "checkpoints": item.checkpoints[-MOST_NAMES:],
                "message": item.message,
                "verdict": summary["verdict"],
                "report": summary["report"],
            },
        )
