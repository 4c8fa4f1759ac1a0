"""What a task is handed: some jobs of one step, and the store. References only, never data."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from threading import Event

from prefect import get_run_logger

from posteval.core.errors import PostevalError, StoreError
from posteval.core.operations.retries import is_passing
from posteval.core.plan.ledger import record_failure
from posteval.core.store import MARKER, Job, Store

# Tasks in threads inherit these. On another machine they keep their defaults.
on_settled: ContextVar[Callable[[Job], None]] = ContextVar("on_settled", default=lambda job: None)
"""Told of each job that is finished or given up, maybe twice."""
stopping: ContextVar[Event | None] = ContextVar("stopping", default=None)


class PassingError(Exception):
    """Some jobs met an I/O error, which a retry may not."""


class Work:
    """No dataclass, or Prefect would search every job for futures."""

    def __init__(
        self, store: Store, jobs: Sequence[Job], label: str, checkpoints: Sequence[str], settings: str
    ) -> None:
        self.store, self.jobs, self.label, self.checkpoints, self.settings = store, jobs, label, checkpoints, settings
        self.failures: dict[str, str] = {}
        """By job, those that no retry would mend."""

    def do(self, *, is_last_attempt: bool) -> list[str]:
        """Make each job whose needs are finished, and return the artifacts' ids.

        A job that fails is recorded and stops no other. The task then fails too, so that Prefect shows it.
        """
        if self.store.read_json(MARKER) is None:
            raise StoreError(
                f"A worker finds no store at {self.store.url}. Every machine needs the store and the inputs at the "
                "same paths, or on an object store."
            )
        made, passing, stop = [], [], stopping.get()
        for job in self.jobs:
            if stop and stop.is_set():
                raise PostevalError("The run was stopped.")
            try:
                if job.id not in self.failures and all(map(self.store.find, job.needs)):
                    self.store.make(job)
                    made.append(job.id)
            except Exception as error:
                if is_passing(error) and not is_last_attempt:
                    passing.append(f"{type(error).__name__}: {error}")
                    continue
                if not isinstance(error, PostevalError):
                    get_run_logger().exception("%s failed", job.id)
                self.failures[job.id] = record_failure(self.store, job, error, self.settings).message
            on_settled.get()(job)
        if passing:
            raise PassingError(passing[0])
        if self.failures:
            raise PostevalError("\n".join(list(dict.fromkeys(self.failures.values()))[:10]))
        return made
