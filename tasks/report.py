"""The last step: the report in the store, and what Prefect shows and announces of it."""

import re
from collections.abc import Container, Sequence
from typing import Any

from prefect import get_run_logger, task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.events import emit_event

from posteval.core.engine.announcements import news
from posteval.core.engine.publishing import Publisher
from posteval.core.engine.work import Outputs
from posteval.core.report.markdown import markdown
from posteval.core.store import Store

MOST_NAMES = 100


def slug(name: str) -> str:
    """A run's name as Prefect takes it in keys and names."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-") or "run"


@task(name="write report", task_run_name="write report", cache_policy=NO_CACHE, persist_result=False)
def write_report(publisher: Publisher, results: Sequence[Outputs], *, replan: bool, show: bool) -> str:
    """The report of the `results` and of all else in the store. With `show`, Prefect gets its Markdown too.
    Returns the page's path."""
    for outputs in results:
        publisher.plan.store.learn(outputs.artifacts)
    run = publisher.publish(replan=replan)
    if show:
        name, verdict = run.summary["name"], run.summary["verdict"]
        create_markdown_artifact(markdown(run), f"posteval-{slug(name)}", f"{name}: {verdict}")
    return run.summary["report"]


def announce(store: Store, summary: dict[str, Any], awaited: Container[str]) -> None:
    """An event for each failed check, finding and failure that no sweep has announced."""
    for item in news(store, summary, awaited):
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
