"""Submitting a wave's tasks, each once those that it needs have ended.

Left to `wait_for`, a waiting task would hold a thread, and one bad checkpoint would stop every batch after its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from queue import Empty, SimpleQueue
from threading import Event
from typing import Any

from prefect.client.schemas.objects import State

from posteval.core.errors import PostevalError
from posteval.core.operations.batches import MOST_BYTES, batches
from posteval.core.operations.sweep import Sweep
from posteval.core.plan.ledger import read_failure, record_failure
from posteval.core.store import Job
from posteval.flows.runners import Future, Threads, runner_for
from posteval.tasks.gpu import on_gpu_pool
from posteval.tasks.steps import StepTask
from posteval.tasks.work import Work, on_settled, stopping

WATCH_SECONDS = 1


@dataclass(eq=False)
class Batch:
    task: StepTask
    work: Work
    gpu: bool
    after: list["Batch"]

    ended: bool = False
    completed: State[Any] | None = None


class Tasks:
    def __init__(self, sweep: Sweep, runner: Threads, gpu_deployment: str | None) -> None:
        self.sweep, self.runner, self.gpu_deployment = sweep, runner, gpu_deployment
        self.batch_of: dict[str, Batch] = {}
        self.queued: list[Batch] = []
        self.running: dict[Batch, Future] = {}
        self.ended: SimpleQueue[Batch] = SimpleQueue()

    def add(self, task: StepTask, jobs: list[Job]) -> None:
        if not jobs:
            return
        sweep, delays = self.sweep, self.sweep.config.execution.retry_delays
        task = task.with_options(retries=len(delays), retry_delay_seconds=delays or 0, retry_jitter_factor=0.5)
        # A flow run takes a quarter of a minute to start, so the GPU pool gets as few as keep its workers busy.
        most_gpu_bytes = inf if self.gpu_deployment else MOST_BYTES
        for some in batches(jobs, self.runner.width, self.runner.gpu_width, most_gpu_bytes=most_gpu_bytes):
            names = sweep.checkpoints_of(some)
            after = {self.batch_of[need.id]: None for job in some for need in job.needs if need.id in self.batch_of}
            work = Work(sweep.plan.store, some, _label(some, names), names, sweep.settings)
            self.queued.append(batch := Batch(task, work, some[0].gpu, list(after)))
            self.batch_of.update((job.id, batch) for job in some)

    def finish(self) -> None:
        """Run what was added. Each job then has its artifact, or a failure of its own or of a need."""
        while self.queued or self.running:
            for batch in [batch for batch in self.queued if all(before.ended for before in batch.after)]:
                if self.runner.has_room(batch.gpu, len(self.running), sum(other.gpu for other in self.running)):
                    self._submit(batch)
            try:
                self._collect(self.ended.get(timeout=WATCH_SECONDS))
            except Empty:
                self._give_up_on_missing_workers()
        self.batch_of.clear()

    def _submit(self, batch: Batch) -> None:
        self.queued.remove(batch)
        after = [before.completed for before in batch.after if before.completed]  # for the graph that Prefect draws
        if batch.gpu and self.gpu_deployment:
            wait = self.sweep.config.execution.worker_wait_seconds
            parameters = {"deployment": self.gpu_deployment, "config": self.sweep.path, "wait_seconds": wait}
            future = self.runner.submit(on_gpu_pool, {"work": batch.work, **parameters}, after, gpu=False)
        else:
            future = self.runner.submit(batch.task, {"work": batch.work}, after, batch.gpu)
        self.running[batch] = future
        future.add_done_callback(lambda _: self.ended.put(batch))

    def _collect(self, batch: Batch) -> None:
        if batch not in self.running:
            return
        try:
            state = self.running.pop(batch).wrapped_future.result()
            state.result()
        except Exception as error:
            self._end(batch, error)
        else:
            batch.completed = state
            self._end(batch, PostevalError("Its task ended, and the store has no result of it. Run again."))

    def _give_up_on_missing_workers(self) -> None:
        for gpu in {batch.gpu for batch in self.running}:
            if lack := self.runner.lacks(gpu):
                for batch in [batch for batch in self.running if batch.gpu == gpu]:
                    self.running.pop(batch).wrapped_future.cancel()
                    self._end(batch, PostevalError(lack))

    def _end(self, batch: Batch, cause: Exception) -> None:
        """Blame the cause for each job that could have run, and left neither a result nor a failure."""
        batch.ended, store = True, batch.work.store
        for job in batch.work.jobs:
            if not store.find(job) and all(map(store.find, job.needs)):
                failure = read_failure(store, job)
                if not failure or failure.at < self.sweep.started:
                    record_failure(store, job, cause, self.sweep.settings)
            on_settled.get()(job)


@contextmanager
def tasks_of(sweep: Sweep, gpu_deployment: str | None = None, *, here: bool = False) -> Iterator[Tasks]:
    """GPU work goes to the Dask cluster where there is one, or else to the deployment, or else runs here."""
    settings = sweep.config.execution
    if here or not sweep.turns:
        settings = settings.model_copy(update={"dask": None})
    token = stopping.set(stop := Event())
    try:
        with sweep.leased(), runner_for(settings) as runner:
            yield Tasks(sweep, runner, None if settings.dask else gpu_deployment)
    finally:
        stop.set()
        stopping.reset(token)


def _label(jobs: list[Job], checkpoints: list[str]) -> str:
    """As in "step-100 and 2 more (reward, text)"."""
    where = f"{checkpoints[0]} and {len(checkpoints) - 1} more" if len(checkpoints) > 1 else "".join(checkpoints)
    return f"{where or 'the run'} ({', '.join(dict.fromkeys(job.kind for job in jobs))})"
