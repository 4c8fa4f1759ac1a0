"""Running a sweep from the command line: in a flow only if there is work, with progress bars, and then an exit code."""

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
from typing import Any, NoReturn

import typer

from posteval.cli.terminal import err, print_json, say, show_errors, show_summary
from posteval.core.config import Config
from posteval.core.engine.requests import Request
from posteval.core.engine.sweep import Sweep, plan_sweep
from posteval.core.engine.work import on_settled
from posteval.core.progress import in_tenths, on_progress
from posteval.core.results.run import Run
from posteval.core.steps import TASK_TITLES
from posteval.core.store import Job
from posteval.flows import server

INTERRUPTED = "Interrupted. The finished work is saved. Run the same command to continue."
SLOW_IMPORTS = {
    "load": ("posteval.core.rollouts.load",),
    "score": ("posteval.core.rewards.text_features", "posteval.core.rewards.scores"),
    "inference": ("onnxruntime", "onnx", "h5py"),
    "covariance": ("torch",),
}


def evaluate_and_show(config: Path) -> dict[str, Any]:
    run = carry_out(config, Request())
    show_summary(run)
    return run.summary


def carry_out(config: Path, request: Request, *, in_process: bool = False, writes_report: bool = True) -> Run[Config]:
    sweep = None
    try:
        sweep = plan_sweep(config, request)
        if sweep.backlog.jobs and not in_process:
            server.start_early()  # it starts up while the checkpoints are noted in the store
        sweep.publisher.remember()
        sweep.publisher.writes = writes_report
        for current in sweep.rounds():
            if current.backlog.jobs:
                return _work(current, request, in_process)  # with any further rounds
            current.finish()
        return sweep.track(sweep.publisher.latest)
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        show_errors([(None, INTERRUPTED)])
        server.stop_embedded()
        if sweep:
            sweep.backlog.plan.store.discard_drafts()
        sys.stdout.flush()
        os._exit(2)  # Python would wait for the jobs' threads


def show_and_exit(run: Run, as_json: bool = False) -> NoReturn:
    if as_json:
        print_json(run.summary)
    else:
        show_summary(run)
    raise typer.Exit(exit_code(run))


def exit_code(run: Run) -> int:
    """Print what the trackers got, and the errors of the work that was asked for. 2 if there are errors, else 1 if a
    check failed."""
    for delivery in run.deliveries:
        say(delivery.message, "" if delivery.ok else "yellow", err)
    errors = run.failures()
    show_errors(errors)
    return 2 if errors else int(run.summary["verdict"] == "fail")


def _work(sweep: Sweep, request: Request, in_process: bool) -> Run[Config]:
    if in_process:
        from posteval.core.engine.in_process import run_in_process

        with _progress(sweep.backlog.jobs):
            return run_in_process(sweep)
    _run_flow(sweep, request)
    return sweep.publisher.latest


def _run_flow(sweep: Sweep, request: Request) -> None:
    _import_ahead(sweep)
    from posteval import flows
    from posteval.flows.base import begun

    _quieten_prefect()
    token = begun.set(sweep)
    try:
        with _progress(sweep.backlog.jobs), suppress(flows.UnfinishedError):  # the summary has the errors
            if steps := request.backfill:
                flows.backfill(sweep.source, steps.first, steps.last, steps.every)
            else:
                flow = flows.audit if request.audit_only else flows.evaluate
                flow(sweep.source, list(request.checkpoints) or None)
    finally:
        begun.reset(token)


def _import_ahead(sweep: Sweep) -> None:
    """While the embedded server starts, load what the flow would otherwise wait for."""
    modules = ["posteval.flows.pipeline", "posteval.core.report.summary", "posteval.core.report.page"]
    if not sweep.planner.config.execution.dask:
        modules += {module for job in sweep.backlog.jobs for module in SLOW_IMPORTS.get(job.step, ())}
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
        if logging.lastResort:  # posteval's own warnings still show, as they do without a flow
            logging.getLogger("posteval").addHandler(logging.lastResort)


@contextmanager
def _progress(jobs: list[Job]) -> Iterator[None]:
    """A bar for each step; or, into a pipe or a log, a line as each step ends and at each tenth of a long one."""
    from rich.markup import escape
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

    totals, done = Counter(job.step for job in jobs), Counter[str]()
    titles = TASK_TITLES | {step: step for step in totals if step not in TASK_TITLES}
    left, lock = {job.id for job in jobs}, Lock()
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bars = Progress(*columns, console=err, redirect_stdout=False, disable=not err.is_interactive)
    rows = {step: bars.add_task(title, total=totals[step]) for step, title in titles.items() if totals[step]}

    def advance(job: Job) -> None:
        with lock:
            if job.id in left:
                left.remove(job.id)
                done[job.step] += 1
                bars.advance(rows[job.step])
                count, total = done[job.step], totals[job.step]
                if bars.disable and (count == total or (total >= 100 and count % -(-total // 10) == 0)):
                    say(f"{titles[job.step]}: {count:,} of {total:,}", console=err)

    within: dict[str, TaskID] = {}

    def show(what: str, count: int, total: int) -> None:
        """A bar of its own for a long job, while it lasts."""
        with lock:
            if what not in within:
                within[what] = bars.add_task(f"  {escape(what)}")
            bars.update(within[what], completed=count, total=total, visible=count < total)

    token = on_settled.set(advance)
    listener = on_progress.set(show if err.is_interactive else in_tenths(lambda line: say(line, console=err)))
    try:
        with bars if err.is_interactive else nullcontext():
            yield
    finally:
        on_settled.reset(token)
        on_progress.reset(listener)
