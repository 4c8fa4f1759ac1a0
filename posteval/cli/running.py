"""Running a flow from the command line: only if there is work, with progress bars, and then an exit code."""

import gc
import logging
import os
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from pathlib import Path
from threading import Lock
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from posteval.cli.terminal import err, say, show_errors, show_summary
from posteval.core.operations.sweep import Request, Sweep, config_file
from posteval.core.plan import Plan
from posteval.core.plan.progress import errors_of
from posteval.core.store import Job
from posteval.flows import server

INTERRUPTED = "Interrupted. What was finished is in the store, and the same command goes on from there."
SLOW_IMPORTS = {"load": ("polars",), "inference": ("onnxruntime", "onnx", "h5py"), "covariance": ("torch",)}


def evaluate_and_show(config: Path) -> dict[str, Any]:
    _, summary = evaluate(config)
    show_summary(summary)
    return summary


def evaluate(
    config: Path, checkpoints: list[str] | None = None, audit_only: bool = False
) -> tuple[Plan, dict[str, Any]]:
    return carry_out(Request(config_file(config), tuple(checkpoints or ()), audit_only=audit_only))


def carry_out(request: Request) -> tuple[Plan, dict[str, Any]]:
    sweep = None
    try:
        sweep = Sweep(request)
        sweep.begin()
        if sweep.turns:
            _run_flow(sweep)
        else:
            sweep.report(replan=False)
        return sweep.plan, sweep.summary
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        show_errors([(None, INTERRUPTED)])
        server.stop_embedded()
        if sweep:
            sweep.plan.store.discard_drafts()
        sys.stdout.flush()
        os._exit(2)  # Python would wait for the jobs' threads


def exit_code(plan: Plan, summary: dict[str, Any]) -> int:
    """Print the errors of the work that was asked for. 2 if there are any, else 1 if a check failed."""
    errors = errors_of(plan, summary)
    show_errors(errors)
    return 2 if errors else int(summary["verdict"] == "fail")


def _run_flow(sweep: Sweep) -> None:
    server.start_early()
    _import_ahead(sweep)
    from posteval import flows
    from posteval.flows.base import planned

    request = sweep.request
    _quieten_prefect()
    token = planned.set(sweep)
    try:
        with _progress(sweep.jobs), suppress(flows.UnfinishedError):  # the summary has the errors
            if steps := request.backfill:
                flows.backfill(request.config, steps.first, steps.last, steps.every)
            else:
                flow = flows.audit if request.audit_only else flows.evaluate
                flow(request.config, list(request.checkpoints) or None)
    finally:
        planned.reset(token)


def _import_ahead(sweep: Sweep) -> None:
    """While the embedded server starts, load what the flow would otherwise wait for."""
    modules = ["posteval.flows.pipeline", "posteval.core.report.summary", "posteval.core.report.page"]
    if not sweep.config.execution.dask:
        modules += {module for job in sweep.jobs for module in SLOW_IMPORTS.get(job.step, ())}
    gc.disable()  # imports make millions of objects, and no garbage
    try:
        for module in modules:
            import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def _quieten_prefect() -> None:
    """Its logs still reach its API. PREFECT_LOGGING_LEVEL brings them back to the terminal."""
    from prefect.logging.handlers import PrefectConsoleHandler

    if "PREFECT_LOGGING_LEVEL" not in os.environ:
        for handler in logging.getLogger().handlers:
            if isinstance(handler, PrefectConsoleHandler):
                handler.setLevel(logging.CRITICAL + 1)


@contextmanager
def _progress(jobs: list[Job]) -> Iterator[None]:
    """A bar for each step; or, into a pipe or a log, a line as each step ends and at each tenth of a long one."""
    from posteval.tasks.steps import BY_STEP
    from posteval.tasks.work import on_settled

    totals, done = Counter(job.step for job in jobs), Counter[str]()
    left, lock = {job.id for job in jobs}, Lock()
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bars = Progress(*columns, console=err, redirect_stdout=False, disable=not err.is_interactive)
    rows = {step: bars.add_task(task.name, total=totals[step]) for step, task in BY_STEP.items() if totals[step]}

    def advance(job: Job) -> None:
        with lock:
            if job.id in left:
                left.remove(job.id)
                done[job.step] += 1
                bars.advance(rows[job.step])
                count, total = done[job.step], totals[job.step]
                if bars.disable and (count == total or (total >= 100 and count % -(-total // 10) == 0)):
                    say(f"{BY_STEP[job.step].name}: {count:,} of {total:,}", console=err)

    token = on_settled.set(advance)
    try:
        with bars if err.is_interactive else nullcontext():
            yield
    finally:
        on_settled.reset(token)
