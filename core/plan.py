"""A plan: every job that a run calls for, by checkpoint, each in a named slot such as "scores"."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from posteval.core.base_config import ConfigT
from posteval.core.checkpoints import Checkpoint
from posteval.core.errors import InputError, PostevalError, suggest
from posteval.core.store import Job, Source, Store, Stored
from posteval.core.store.artifacts import Split
from posteval.core.store.files import filesystem
from posteval.core.store.sources import Digests
from posteval.core.user_code import UserFunction

J = TypeVar("J", bound=Job)


class HasNoSuchFiles(Exception):
    """A planner asked for files of a checkpoint that is only weights, or only rollouts. It is skipped."""


class Record(BaseModel):
    """What the store remembers of a checkpoint, so that its results outlive its files."""

    checkpoint: Checkpoint
    sources: dict[str, tuple[Source, ...]] = {}
    """By role."""
    artifacts: dict[str, str] = {}
    """By slot: the id of the latest one that was finished."""


@dataclass
class Slots:
    jobs: dict[str, Job] = field(default_factory=dict, kw_only=True)
    problems: list[PostevalError] = field(default_factory=list, kw_only=True)
    """Why some jobs could not even be planned."""

    def add(self, slot: str, job: J) -> J:
        self.jobs[slot] = job
        return job


@dataclass
class CheckpointPlan(Slots):
    checkpoint: Checkpoint
    store: Store
    digests: Digests
    record: Record | None
    sources: dict[str, tuple[Source, ...]] = field(default_factory=dict)
    gone: set[Source] = field(default_factory=set)
    """Files that are remembered, but no longer there."""
    before: "CheckpointPlan | None" = field(default=None, repr=False)
    """The planned checkpoint before this one."""
    after: "CheckpointPlan | None" = field(default=None, repr=False)
    split: Split = "eval"
    """With "train", this is no checkpoint but a part of the training log, planned in the same way."""

    @property
    def name(self) -> str:
        return self.checkpoint.name

    def files(self, role: str, *patterns: str) -> tuple[Source, ...]:
        """The checkpoint's files that match any pattern (or the file that it is), or else those that had
        this role before they were deleted. Raises InputError where there are none."""
        if self.checkpoint.weights_only or self.checkpoint.rollouts_only:
            raise HasNoSuchFiles
        url = self.checkpoint.url
        exists = filesystem(url).exists(url)
        if self.checkpoint.is_file:
            found: tuple[Source, ...] = (self.digests.file(url),) if exists else ()
        else:
            found = self.digests.matching(url, patterns)
        if not found and self.record:
            found = self.record.sources.get(role, ())
            if any(filesystem(old.url).exists(old.url) for old in found):
                found = ()  # they are still there: it is the pattern that changed
            self.gone.update(found)
        if not exists and not found:
            raise InputError(f"{url} does not exist. Check [checkpoints] in the configuration.")
        if not found:
            held = [path.rpartition("/")[2] for path in sorted(filesystem(url).ls(url, detail=False))]
            raise InputError(
                f"No {role} in {url}: nothing matches {' or '.join(map(repr, patterns))}. "
                + (f"It holds {', '.join(held[:8])}{', …' if held[8:] else ''}." if held else "It is empty.")
            )
        self.sources[role] = found
        return found

    def found_or_remembered(self, role: str, find: Callable[[], tuple[Source, ...]]) -> tuple[Source, ...]:
        """The files that `find` gives. Where it fails because they were deleted, those that had this role before."""
        if role not in self.sources:
            try:
                self.sources[role] = find()
            except InputError:
                before = self.record.sources.get(role, ()) if self.record else ()
                if all(filesystem(file.url).exists(file.url) for file in before):
                    raise
                self.sources[role] = before
                self.gone.update(before)
        return self.sources[role]

    def earlier(self, slot: str) -> Stored | None:
        """What last filled this slot, under whatever inputs and settings there were then."""
        if self.record and slot in self.record.artifacts:
            stored = Stored(self.record.artifacts[slot])
            return stored if self.store.find(stored) else None
        return None

    def add_or_keep(self, slot: str, job: Job) -> Job:
        """Add the job; but if the files for it are gone, keep the slot's earlier result, which must then
        still be true of the checkpoint."""
        if self.is_lost(job) and (earlier := self.earlier(slot)):
            job = Stored(earlier.id, job.shows)
        return self.add(slot, job)

    def is_lost(self, job: Job) -> bool:
        """Whether the job is unfinished, and needs files of this checkpoint that are gone."""
        return _is_lost(job, self.store, {source.url for source in self.gone})


@dataclass
class Plan(Slots, Generic[ConfigT]):
    """Its own slots hold the jobs that belong to the whole run, such as the retention slice."""

    config: ConfigT
    store: Store
    digests: Digests
    found: list[Checkpoint]
    """All of the run's checkpoints, in order."""
    checkpoints: dict[str, CheckpointPlan]
    """Those that are asked for or were evaluated before, in order."""
    baseline: CheckpointPlan | None
    selected: set[str]
    """The names of those that are asked for."""
    log_records: list[Record] = field(default_factory=list)
    """What the store remembers of the training log's parts."""
    log: list[CheckpointPlan] = field(default_factory=list)
    """The parts of the training log, in order. Each has the slot "rollouts", but for the trainer's "curves"."""
    awaits: list[str] = field(default_factory=list)
    """Inputs that aren't there: a mistake, except to a schedule that starts before the training does."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What planning saw that the report should tell, as plain JSON."""
    functions: dict[str, UserFunction] = field(default_factory=dict)
    retries: dict[str, Job] = field(default_factory=dict)
    """For each finished job in which some rows failed, by its id, the job that tries those rows again."""

    def function(self, use: str) -> UserFunction:
        """One of the user's functions. Its source is read once a plan, not once a checkpoint."""
        if use not in self.functions:
            self.functions[use] = UserFunction.locate(use, self.digests, self.config.folder)
        return self.functions[use]

    @property
    def rollouts_baseline(self) -> CheckpointPlan | None:
        """The baseline for all that needs rollouts. Where it has only weights, the first checkpoint that has some."""
        baseline = self.baseline
        while baseline and "rollouts" not in baseline.jobs and self._may_lack_rollouts(baseline):
            baseline = baseline.after
        return baseline

    def _may_lack_rollouts(self, planned: CheckpointPlan) -> bool:
        return planned.checkpoint.weights_only or bool(self.facts.get("joined_by_step") and not planned.problems)

    @property
    def weights_baseline(self) -> CheckpointPlan | None:
        """The baseline for all that needs weights. Where it has only rollouts, the first checkpoint that has some."""
        baseline = self.baseline
        while baseline and baseline.checkpoint.rollouts_only:
            baseline = baseline.after
        return baseline

    def named(self, name: str, setting: str) -> CheckpointPlan:
        """The checkpoint that a setting names."""
        if name not in self.checkpoints:
            raise InputError(f"{setting}: no checkpoint is named {name!r}. {suggest(name, self.checkpoints)}")
        return self.checkpoints[name]

    def is_lost(self, job: Job) -> bool:
        """Whether the job is unfinished, and needs files that are gone. Ask only once planning is over."""
        return _is_lost(job, self.store, self._gone)

    @cached_property
    def _gone(self) -> set[str]:
        return {source.url for planned in (*self.checkpoints.values(), *self.log) for source in planned.gone}

    @cached_property
    def slotted(self) -> set[str]:
        """The ids of the jobs that fill a slot. Ask only once planning is over."""
        return {job.id for slots in self.all_slots() for job in slots.jobs.values()}

    def all_slots(self) -> Iterator[Slots]:
        yield from self.checkpoints.values()
        yield from self.log
        yield self


def _is_lost(job: Job, store: Store, gone: set[str]) -> bool:
    if not gone or store.find(job):
        return False
    return any(source.url in gone for source in job.sources) or any(_is_lost(n, store, gone) for n in job.needs)
