"""The flow: what the configuration calls for, less what the store has, step by step, and then the report."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from prefect import allow_failure, flow
from prefect.artifacts import create_markdown_artifact
from prefect.futures import PrefectFuture, as_completed
from prefect.task_runners import ThreadPoolTaskRunner

from posteval.core.config import load_config
from posteval.core.plan import Plan, by_name, make_plan, require_checkpoints
from posteval.core.plan.ledger import remember
from posteval.core.plan.progress import asked_for, unfinished
from posteval.core.report.markdown import markdown
from posteval.core.report.publish import publish
from posteval.core.store import Job
from posteval.tasks.steps import TASKS
from posteval.tasks.work import Work

on_progress: ContextVar[Callable[[list[Job]], None]] = ContextVar("on_progress", default=lambda jobs: None)
"""Told of each task's jobs when it ends."""


@flow(name="posteval-evaluate", task_runner=ThreadPoolTaskRunner(max_workers=2), persist_result=False)
def evaluate(config: str, checkpoints: list[str] | None = None, audit_only: bool = False) -> dict[str, Any]:
    """Evaluate what is new, and return the summary."""
    plan = make_plan(load_config(config), by_name(checkpoints))
    require_checkpoints(plan)
    remember(plan)
    _do(plan, audit_only)
    remember(plan)
    summary = publish(plan)
    create_markdown_artifact(markdown(summary), description=f"{summary['name']}: {summary['verdict']}")
    return summary


def _do(plan: Plan, audit_only: bool) -> None:
    labels = {job.id: getattr(s, "name", "run") for s in plan.all_slots() for job in s.jobs.values()}
    wanted = (j for s in asked_for(plan) for j in s.jobs.values() if j.step == "audit" or not audit_only)
    futures: dict[str, PrefectFuture[list[str]]] = {}
    submitted = {}
    for job in unfinished(plan, wanted):
        needs = [allow_failure(futures[need.id]) for need in job.needs if need.id in futures]
        futures[job.id] = TASKS[job.step].submit(Work(plan.store, [job], labels.get(job.id, job.kind)), wait_for=needs)
        submitted[futures[job.id].task_run_id] = [job]
    for future in as_completed(list(futures.values())):
        on_progress.get()(submitted[future.task_run_id])
