"""Running the flow from the command line: only if there is work, with progress bars, and then an exit code."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from posteval.cli.terminal import err, show_errors, show_summary
from posteval.core.config import load_config
from posteval.core.plan import Plan, by_name, make_plan, require_checkpoints
from posteval.core.plan.ledger import remember
from posteval.core.plan.progress import asked_for, unfinished
from posteval.core.report.publish import publish
from posteval.core.store import Job


def evaluate_and_show(config: Path) -> dict[str, Any]:
    _, summary = evaluate(config)
    show_summary(summary)
    return summary


def evaluate(
    config: Path, checkpoints: list[str] | None = None, audit_only: bool = False
) -> tuple[Plan, dict[str, Any]]:
    plan = make_plan(load_config(config), by_name(checkpoints))
    require_checkpoints(plan)
    remember(plan)
    jobs = unfinished(
        plan, (j for s in asked_for(plan) for j in s.jobs.values() if not audit_only or j.step == "audit")
    )
    if not jobs:
        return plan, publish(plan)
    os.environ.setdefault("PREFECT_LOGGING_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    from posteval.flows.evaluate import evaluate as flow
    from posteval.flows.server import prefect_api

    with prefect_api(), _progress_bars(jobs):
        named = flow.with_options(flow_run_name=plan.config.name.replace("{", "{{").replace("}", "}}"))
        return plan, named(str(config.absolute()), checkpoints, audit_only)


def exit_code(plan: Plan, summary: dict[str, Any]) -> int:
    """Print the errors of the work that was asked for. 2 if there are any, else 1 if a check failed."""
    asked = {getattr(slots, "name", None) for slots in asked_for(plan)}
    errors = [(e["name"], message) for e in summary["checkpoints"] if e["name"] in asked for message in e["errors"]]
    errors += ((None, message) for message in summary["errors"])
    show_errors(errors)
    return 2 if errors else int(summary["verdict"] == "fail")


@contextmanager
def _progress_bars(jobs: list[Job]) -> Iterator[None]:
    from posteval.flows.evaluate import on_progress

    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=err, redirect_stdout=False) as progress:
        bars = {step: progress.add_task(step, total=n) for step, n in Counter(job.step for job in jobs).items()}

        def advance(done: list[Job]) -> None:
            for job in done:
                if job.step in bars:
                    progress.advance(bars[job.step])

        token = on_progress.set(advance)
        try:
            yield
        finally:
            on_progress.reset(token)
