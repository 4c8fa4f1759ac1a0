"""One sweep: the checkpoints found, minus the work finished. A run, a backfill and a schedule's tick are each one."""

import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from posteval.core.checkpoints import Checkpoint
from posteval.core.config import load_config
from posteval.core.config.base import locate
from posteval.core.errors import IncompleteError, PostevalError
from posteval.core.operations.backfill import Steps, coarse_to_fine
from posteval.core.operations.claims import claim, lease, live_leases, planned_ids
from posteval.core.operations.readiness import Readiness, readiness
from posteval.core.operations.retries import retried
from posteval.core.plan import CheckpointPlan, Plan, by_name, make_plan, require_checkpoints
from posteval.core.plan.ledger import RECORDS, read_failure, read_records, remember
from posteval.core.plan.progress import asked_for, errors_of, unfinished
from posteval.core.report.publish import publish
from posteval.core.store import Job, Store, Stored, fingerprint
from posteval.core.store.jobs import Step

WAVE_SECONDS = 60
FIRST_WAVE = 9


@dataclass(frozen=True)
class Request:
    config: str
    """The configuration's path."""
    checkpoints: tuple[str, ...] = ()
    """With none, all."""
    backfill: Steps | None = None
    audit_only: bool = False
    scheduled: bool = False
    """Wait for checkpoints that aren't completely written, and leave alone what has just failed."""


@dataclass(frozen=True)
class Wave:
    """The work of a few checkpoints, each job after its needs."""

    jobs: list[Job]
    is_last: bool

    def __getitem__(self, step: Step) -> list[Job]:
        return [job for job in self.jobs if job.step == step]


def config_file(given: str | Path) -> str:
    """The absolute path of a configuration, which may be given by its folder."""
    path = Path(locate(str(given), None))
    return str(path / "posteval.toml" if path.is_dir() else path)


class Sweep:
    """Making one only reads."""

    def __init__(self, request: Request) -> None:
        self.request, self.started = request, time.time()
        self.config = load_config(request.config)
        self.path = config_file(request.config)
        self.settings = fingerprint(self.config)
        self.readiness: dict[str, Readiness] = {}
        """Of every checkpoint, in a scheduled sweep."""
        self.turns: dict[str | None, list[Job]] = {}
        """What is left to do, by checkpoint in the order of the work, and under None the whole run's."""
        self.owners: dict[str, str | None] = {}
        """The checkpoint of each of those jobs."""
        self.summary: dict[str, Any] = {}
        """As it was last published."""
        self.report_seconds = 0.0
        retried(self._find, self.config.execution.retry_delays)

    @property
    def jobs(self) -> list[Job]:
        return [job for jobs in self.turns.values() for job in jobs]

    @property
    def waiting(self) -> dict[str, str]:
        return {name: ready.waits_for for name, ready in self.readiness.items() if ready.waits_for}

    @property
    def awaited(self) -> set[str]:
        """The checkpoints whose files may yet be completed."""
        return {name for name, ready in self.readiness.items() if not ready.is_stuck}

    def checkpoints_of(self, jobs: list[Job]) -> list[str]:
        return list(dict.fromkeys(name for job in jobs if (name := self.owners[job.id])))

    def require(self, ids: list[str]) -> None:
        """Raise the cause if any of these artifacts, which another machine planned, is not in the store."""
        for job in map(Stored, ids):
            if not self.plan.store.find(job):
                failure = read_failure(self.plan.store, job) if job.id in self.owners else None
                problems = [str(problem) for slots in self.plan.all_slots() for problem in slots.problems]
                differs = f"Here {self.path} does not call for {job.id}: its files, or posteval's version, differ."
                raise PostevalError(failure.message if failure else " ".join([differs, *problems[:1]]))

    def errors(self) -> list[tuple[str | None, str]]:
        """Why its work could not finish. To a schedule, an incomplete checkpoint is only late."""
        summary = self.summary
        late = {e["name"] for e in summary["checkpoints"] if e["status"] == "incomplete"} & self.awaited
        return [(name, error) for name, error in errors_of(self.plan, summary) if name not in late]

    def begin(self) -> None:
        """Note the checkpoints, so that they are known though the trainer delete them from now on."""
        retried(lambda: self._remember(self.plan), self.config.execution.retry_delays)

    def leased(self) -> AbstractContextManager[None]:
        return lease(self.plan.store, planned_ids(self.plan))

    def waves(self, width: int) -> Iterator[Wave]:
        """A few checkpoints at first, then as many as take a minute, or ten times as long as the report between."""
        turns = list(self.turns.values())
        size = max(width, FIRST_WAVE)
        if any(job.gpu for job in self.jobs) and self.request.backfill:
            size = max(width, 3)
        while turns:
            size += len(turns) == size + 1
            wave, turns, started = turns[:size], turns[size:], time.monotonic()
            yield Wave([job for jobs in wave for job in jobs], is_last=not turns)
            worked = time.monotonic() - started - self.report_seconds
            size = max(width, int(size * min(64, max(WAVE_SECONDS, 10 * self.report_seconds) / max(worked, 1e-3))))

    def report(self, *, replan: bool = True) -> dict[str, Any]:
        """Publish the store as it is now, with whatever other sweeps have added to it."""
        started = time.monotonic()
        self.summary = retried(lambda: self._report(replan), self.config.execution.retry_delays)
        self.report_seconds = time.monotonic() - started
        return self.summary

    def _find(self) -> None:
        self.plan = plan = self._plan()
        if not self.request.scheduled:
            require_checkpoints(plan)
        with plan.store.listed():
            self._take_turns(plan)

    def _take_turns(self, plan: Plan) -> None:
        self.turns, self.owners = {}, {}
        planned = [slots for slots in asked_for(plan) if isinstance(slots, CheckpointPlan)]
        if self.request.backfill:
            planned = coarse_to_fine(planned)
        planned.sort(key=lambda checkpoint: checkpoint is not plan.baseline)
        held: set[str] = set()
        unready = {checkpoint.url for checkpoint in plan.found if checkpoint.name in self.waiting}
        for name, slots in [*((checkpoint.name, checkpoint) for checkpoint in planned), (None, plan)]:
            wanted = (job for job in slots.jobs.values() if job.step == "audit" or not self.request.audit_only)
            for job in unfinished(plan, wanted, but=self.owners):
                self.owners[job.id] = name
                if self.request.scheduled and self._must_wait(job, held, unready):
                    held.add(job.id)
                else:
                    self.turns.setdefault(name, []).append(job)
        for name, checkpoint in plan.checkpoints.items():  # another's turn may have come to need it first
            self.owners.update((j.id, name) for j in checkpoint.jobs.values() if self.owners.get(j.id, name) != name)

    def _must_wait(self, job: Job, held: set[str], unready: set[str]) -> bool:
        if any(need.id in held for need in job.needs):
            return True
        if any(f"{source.url}/".startswith(f"{url}/") for url in unready for source in job.sources):
            return True
        failure = read_failure(self.plan.store, job)
        return failure is not None and not failure.is_due(job, self.settings)

    def _plan(self, among: Collection[str] | None = None) -> Plan:
        def select(found: list[Checkpoint]) -> list[str]:
            return [name for name in self._select(found) if among is None or name in among]

        plan = make_plan(self.config, select)
        # One that isn't ready is planned all the same if it is stuck, or the baseline, or was seen before.
        for name, reason in self.waiting.items():
            if planned := plan.checkpoints.get(name):
                planned.sources = {}
                if planned.problems or not planned.record or unfinished(plan, planned.jobs.values()):
                    planned.problems = [IncompleteError(f"{planned.checkpoint.url} is not ready: {reason}.")]
        return plan

    def _select(self, found: list[Checkpoint]) -> Collection[str]:
        if self.request.backfill:
            return self.request.backfill.select(found)
        if named := by_name(self.request.checkpoints):
            return named(found)
        if not self.request.scheduled:
            return [checkpoint.name for checkpoint in found]
        self.readiness = readiness(self.config, found, read_records(Store(self.config.store), self.config.checkpoints))
        return [name for name, ready in self.readiness.items() if not ready.waits_for or ready.is_stuck]

    def _remember(self, plan: Plan) -> None:
        with plan.store.listed():
            remember(plan)
        claim(plan, self.path)

    def _report(self, replan: bool) -> dict[str, Any]:
        """There is no lock, which an object store lacks. Each writer looks again after it has written, and
        writes again if the store has moved on, so the last to write has seen everything."""
        force = False
        while True:
            records = self.plan.store.names(RECORDS)
            if replan:
                # Checkpoints that appeared meanwhile are another sweep's, and count only if it has seen them.
                seen = read_records(self.plan.store, self.config.checkpoints)
                self.plan = self._plan(among={*self.plan.selected, *seen})
                self._remember(self.plan)
            store = self.plan.store
            with store.listed():
                left = self._left()
                summary = publish(self.plan, force=force)
            if live_leases(store):  # a sweep is still at work, and will publish after this
                return summary
            with store.listed():
                if store.names(RECORDS) == records and self._left() == left:
                    return summary
            force = replan = True

    def _left(self) -> int:
        store = self.plan.store
        return sum(not store.find(job) for slots in self.plan.all_slots() for job in slots.jobs.values())
