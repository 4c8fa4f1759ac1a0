"""From a plan and the store to a `Run`, and from that to the report's files."""

import time
from collections.abc import Callable, Collection

from posteval.core.config import Config
from posteval.core.engine.claims import claim
from posteval.core.engine.leases import live_leases
from posteval.core.engine.ledger import remember
from posteval.core.engine.mending import despite_damage
from posteval.core.engine.progress import abandoned_entries, other_settings_of, progress_of
from posteval.core.engine.retries import retried
from posteval.core.history.record import RECORDS, all_records
from posteval.core.plan import Plan, Slots
from posteval.core.report.files import REPORT, write_report, written_summary
from posteval.core.results.index import Entry, RunIndex
from posteval.core.results.run import Run
from posteval.core.steps import catalogue_for
from posteval.core.store import fingerprint
from posteval.core.version import __version__


def run_of(plan: Plan[Config], index: RunIndex | None = None) -> Run[Config]:
    """What the store has of the plan. It has no summary yet."""
    return Run.at(plan.store, index or _index(plan), plan.config, catalogue_for(plan.config))


def publish(plan: Plan[Config], *, force: bool = False, write: bool = True) -> Run[Config]:
    """The run with its summary. The files are written unless they already show the store as it is."""
    jobs = (job for slots in plan.all_slots() for job in slots.jobs.values())
    return despite_damage(plan.store, jobs, lambda: _publish(plan, force, write))


def _publish(plan: Plan[Config], force: bool, write: bool) -> Run[Config]:
    index = _index(plan)
    run, state = run_of(plan, index), _state(plan, index)
    if not force and (written := written_summary(plan.store, state)):
        run.summary = written
        return run
    from posteval.core.report.summary import summarise  # it imports SciPy and Arrow

    run.summary = summarise(run) | {"report": f"{plan.store.url}/{REPORT}", "state": state}
    if write:
        write_report(plan.store, run, index)
        plan.store.add_checksums()
    return run


def _index(plan: Plan[Config]) -> RunIndex:
    entries = {name: _entry(plan, planned) for name, planned in plan.checkpoints.items()}
    return RunIndex(
        config=plan.config.model_dump(mode="json", exclude_unset=True) | {"store": plan.config.store},
        checkpoints=[(checkpoint, entries.get(checkpoint.name) or Entry()) for checkpoint in plan.found],
        baseline=plan.baseline.name if plan.baseline else None,
        selected=sorted(plan.selected),
        own=_entry(plan, plan),
        log=[(part.checkpoint, _entry(plan, part)) for part in plan.log],
        facts=plan.facts,
        abandoned=abandoned_entries(plan),
    )


def _entry(plan: Plan, slots: Slots) -> Entry:
    progress = progress_of(plan, slots)
    finished = {slot: (job, artifact) for slot, job in slots.jobs.items() if (artifact := plan.store.find(job))}
    return Entry(
        status=progress.status,
        errors=progress.errors,
        other_settings=other_settings_of(slots),
        artifacts={slot: job.id for slot, (job, _) in finished.items()},
        tables={
            name: (slot, file)
            for slot, (job, artifact) in finished.items()
            for name, file in job.shows.items()
            if file in artifact.manifest.files
        },
    )


def _state(plan: Plan, index: RunIndex) -> str:
    """A hash of all that the files depend on."""
    content = index.model_dump_json(exclude=set() if plan.config.checks else {"selected"})
    return fingerprint([__version__, content, [name for name, planned in plan.checkpoints.items() if planned.gone]])


class Publisher:
    """Writes the report while a sweep works, and at its end with whatever other sweeps have added to the store."""

    def __init__(self, plan: Plan[Config], replan: Callable[[Collection[str]], Plan[Config]], claimant: str) -> None:
        self.plan, self._replan, self._claimant = plan, replan, claimant
        self.writes = True
        """Off for a comparison, which must leave the run's report as it is."""
        self.seconds = 0.0
        """How long the last report took."""

    def remember(self) -> None:
        """Note the checkpoints and their results, so that they are known even if the trainer deletes them."""
        retried(self._remember, self.plan.config.execution.retry_delays)

    def publish(self, *, replan: bool = False) -> Run[Config]:
        started = time.monotonic()
        self.latest = retried(lambda: self._publish(replan), self.plan.config.execution.retry_delays)
        self.seconds = time.monotonic() - started
        return self.latest

    def _remember(self) -> None:
        with self.plan.store.listed():
            remember(self.plan)
        claim(self.plan, self._claimant)

    def _publish(self, replan: bool) -> Run[Config]:
        """There is no lock, which an object store lacks. Each writer looks again after it has written, and
        writes again if the store has moved on, so the last to write has seen everything."""
        store, force = self.plan.store, False
        while True:
            records = store.names(RECORDS)
            if replan:
                self._remember()  # the new plan keeps results whose inputs have changed or gone since
                # Checkpoints that appeared meanwhile are another sweep's, and count only if it has seen them.
                place = self.plan.history.place
                seen = (one.checkpoint.name for one in all_records(store) if one.sources and place.has(one.checkpoint))
                self.plan = self._replan({*self.plan.selected, *seen})
                self._remember()
            with store.listed():
                left = self._jobs_left()
                run = publish(self.plan, force=force, write=self.writes)
            if not self.writes or live_leases(store):  # a sweep that is still at work will publish after this
                return run
            with store.listed():
                if store.names(RECORDS) == records and self._jobs_left() == left:
                    return run
            force = replan = True

    def _jobs_left(self) -> int:
        store = self.plan.store
        return sum(not store.find(job) for slots in self.plan.all_slots() for job in slots.jobs.values())
