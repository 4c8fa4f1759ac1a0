"""What a task is handed: some jobs of one step, and the store. References only, never data."""

from prefect import get_run_logger

from posteval.core.errors import PostevalError
from posteval.core.plan.ledger import record_failure
from posteval.core.store import Job, Store


class Work:
    def __init__(self, store: Store, jobs: list[Job], label: str) -> None:
        self.store, self.jobs, self.label = store, jobs, label

    def do(self) -> list[str]:
        """Make each job whose needs are finished, and return the artifacts' ids.

        A job that fails is recorded and stops no other. The task then fails too, so that Prefect shows it.
        """
        made, failures = [], []
        for job in self.jobs:
            if all(map(self.store.find, job.needs)):
                try:
                    self.store.make(job)
                    made.append(job.id)
                except Exception as error:
                    if not isinstance(error, PostevalError):
                        get_run_logger().exception("%s failed", job.id)
                    failures.append(record_failure(self.store, job, error).message)
        if failures:
            raise PostevalError("\n".join(failures))
        return made
