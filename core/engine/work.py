"""Doing some jobs of one step. What goes in and comes out are references to artifacts, never data."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar

from posteval.core.engine.backlog import Backlog
from posteval.core.engine.ledger import record_failure
from posteval.core.engine.retries import TransientError, is_transient
from posteval.core.errors import PostevalError, StoreError
from posteval.core.listing import listed
from posteval.core.progress import raise_if_stopped
from posteval.core.store import MARKER, Artifact, DamagedError, Job
from posteval.core.store.files import forget_connections

_LOG = logging.getLogger("posteval")

# Work in threads inherits this. On another machine it keeps its default.
on_settled: ContextVar[Callable[[Job], None]] = ContextVar("on_settled", default=lambda job: None)
"""Told of each job that is finished or given up, maybe twice."""


class JobsFailedError(PostevalError):
    """Some jobs failed, and the store has their causes."""


# Neither of the next two is a dataclass, or Prefect would search all that they hold for futures.
class Outputs:
    """The artifacts that some work made, by id."""

    def __init__(self, artifacts: Mapping[str, Artifact]) -> None:
        self.artifacts = artifacts

    def of_kind(self, kind: str) -> list[Artifact]:
        return [artifact for artifact in self.artifacts.values() if artifact.manifest.kind == kind]


class Work:
    def __init__(self, backlog: Backlog, jobs: Sequence[Job]) -> None:
        self.store, self.jobs, self.settings = backlog.plan.store, jobs, backlog.settings
        self.checkpoints = backlog.checkpoints_of(list(jobs))
        self.failures: dict[str, str] = {}
        """By job, those that no retry would mend."""

    @property
    def label(self) -> str:
        """As in "step-100 and 2 more (reward, text)"."""
        where = listed(self.checkpoints or ["the run"], 1)
        return f"{where} ({', '.join(dict.fromkeys(job.kind for job in self.jobs))})"

    def do(
        self,
        inputs: Iterable[Outputs] = (),
        *,
        is_last_attempt: bool,
        log_bug: Callable[[str], None] = _LOG.exception,
    ) -> Outputs:
        """Make each job whose needs are among the `inputs`, or already in the store.

        A job that fails is recorded and stops no other. An error is raised at the end, so that a task shows it.
        """
        if self.store.read_json(MARKER) is None:
            raise StoreError(
                f"A worker can't find the store at {self.store.url}. Every machine needs the store and the inputs "
                "at the same paths, or on an object store."
            )
        for earlier in inputs:
            self.store.learn(earlier.artifacts)
        made, transient = {}, []
        for job in self.jobs:
            raise_if_stopped()
            try:
                if job.id not in self.failures and all(map(self.store.find, job.needs)):
                    made[job.id] = self.store.make(job)
            except DamagedError as error:
                self.store.note_damage(error)
                # Recorded without the settings, so that a schedule tries again at once, in the sweep's next round.
                self.failures[job.id] = record_failure(self.store, job, StoreError(error.problem)).message
            except Exception as error:
                raise_if_stopped()  # then it is no failure of the job's
                if is_transient(error) and not is_last_attempt:
                    forget_connections()
                    transient.append(f"{type(error).__name__}: {error}")
                    continue
                if not isinstance(error, PostevalError):
                    log_bug(f"{job.id} failed")
                self.failures[job.id] = record_failure(self.store, job, error, self.settings).message
            on_settled.get()(job)
        if transient:
            raise TransientError(transient[0])
        if self.failures:
            raise JobsFailedError("\n".join(list(dict.fromkeys(self.failures.values()))[:10]))
        return Outputs(made)
