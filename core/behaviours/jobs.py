"""The step's jobs. They belong to the whole run, since pressure is pooled over its checkpoints."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, Self, TypeVar

from posteval.core.audit.jobs import DISCOVERED, AuditJob
from posteval.core.behaviours.settings import BehavioursConfig
from posteval.core.plan import CheckpointPlan, Plan
from posteval.core.results.kept import KeptFigures
from posteval.core.rewards.jobs import plan_raw_scores
from posteval.core.rewards.stack import Stack
from posteval.core.store import Draft, Job, Store
from posteval.core.store.artifacts import Split

T = TypeVar("T")
SPLITS: tuple[Split, ...] = ("eval", "train")


def slot(split: Split, part: str = "found") -> str:
    return f"behaviours/{split}/{part}"


@dataclass(frozen=True)
class Part(Generic[T]):
    """A checkpoint, or a part of a training log: its jobs, or their artifacts."""

    name: str
    step: int | None
    rollouts: T
    features: T
    scores: T | None

    @classmethod
    def of(cls, name: str, step: int | None, slots: Mapping[str, T], config: BehavioursConfig) -> Self | None:
        if not {"rollouts", "features", *(["scores"] if config.rewards else [])} <= slots.keys():
            return None
        return cls(name, step, slots["rollouts"], slots["features"], slots.get("scores"))


@dataclass(frozen=True)
class Judging:
    """What the analysis needs to know of the rewards."""

    stack: Stack
    truth: str | None
    lower_is_better: bool
    intended: tuple[str, ...]

    @classmethod
    def of(cls, config: BehavioursConfig) -> Self:
        truth = next(iter(config.true_rewards), None)
        is_lower = truth is not None and config.reward_directions[truth] == "lower"
        return cls(config.stack, truth, is_lower, tuple(config.intended_rewards))


@dataclass(frozen=True, eq=False)
class FindBehaviours(Job):
    kind = "behaviours"
    step = "behaviours"
    version = 4

    split: Split
    parts: tuple[Part[Job], ...]
    judging: Judging
    threads: int = field(compare=False)

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.behaviours.stored import analyse_parts, write_analysis

        opened = []
        for part in self.parts:
            scores = store.open(part.scores) if part.scores else None
            opened.append(Part(part.name, part.step, store.open(part.rollouts), store.open(part.features), scores))
        write_analysis(out, analyse_parts(self.split, opened, self.judging, self.threads, KeptFigures(store)))


@dataclass(frozen=True, eq=False)
class EditPhrases(Job):
    """Real completions with each suspect phrase added or removed, as a rollouts table."""

    kind = "phrase-edits"
    step = "behaviours"

    found: FindBehaviours
    tables: tuple[Job, ...]
    """The rollouts, with the dataset's columns where there is one."""
    rewards: tuple[str, ...]
    """Those that can be called, and could have a hole."""

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.behaviours.edits import write_edits
        from posteval.core.behaviours.stored import read_analysis

        tables = [store.open(table) for table in self.tables]
        write_edits(read_analysis(store.open(self.found)), self.rewards, tables, out)


@dataclass(frozen=True, eq=False)
class Confirm(Job):
    """It runs the reward jobs itself, so that no reward is called where there is nothing to confirm."""

    kind = "confirmation"
    step = "behaviours"

    edits: EditPhrases
    rewards: Mapping[str, Job]

    @cached_property
    def needs(self) -> tuple[Job, ...]:
        return (self.edits,)

    @property
    def gpu(self) -> bool:  # type: ignore[override]
        return any(job.gpu or any(need.gpu for need in job.needs) for job in self.rewards.values())

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.behaviours.confirm import confirm

        confirm(self, store, out)


@dataclass(frozen=True, eq=False)
class AuditHoles(Job):
    """The audit once more, with the confirmed holes among its shortcuts. The checkpoints' own audits don't wait for
    them, and so stay as they are when a checkpoint is added."""

    kind = "audit"
    step = "audit"

    whole: AuditJob
    within: tuple[tuple[str, AuditJob], ...]
    confirmed: tuple[Confirm, ...]

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.behaviours.confirm import audit_holes

        audit_holes(self, store, out)


def plan_behaviours(plan: Plan[BehavioursConfig]) -> None:
    config = plan.config
    if not config.behaviours.enabled:
        return
    checkpoints = [checkpoint for checkpoint in plan.checkpoints.values() if _will_be_scored(plan, checkpoint)]
    by_split = {"eval": checkpoints, "train": [part for part in plan.log if _will_be_scored(plan, part)]}
    confirmed = []
    for split in SPLITS:
        planned = by_split[split]
        if parts := tuple(filter(None, (Part.of(p.name, p.checkpoint.step, p.jobs, config) for p in planned))):
            found = plan.add(slot(split), FindBehaviours(split, parts, Judging.of(config), config.execution.workers))
            if job := _confirmation(plan, found, tuple(p.jobs.get("data", p.jobs["rollouts"]) for p in planned)):
                confirmed.append(plan.add(slot(split, "confirmed"), job))
    if confirmed and isinstance(whole := plan.jobs.get("audit"), AuditJob):
        audits = ((checkpoint.name, checkpoint.jobs.get("audit")) for checkpoint in checkpoints)
        within = tuple((name, audit) for name, audit in audits if isinstance(audit, AuditJob))
        plan.add(DISCOVERED, AuditHoles(whole, within, tuple(confirmed)))


def _will_be_scored(plan: Plan[BehavioursConfig], checkpoint: CheckpointPlan) -> bool:
    """The step adds no work on a checkpoint that wasn't asked for."""
    if (last := checkpoint.jobs.get("scores" if plan.config.rewards else "features")) is None:
        return False
    is_asked_for = checkpoint.split == "train" or checkpoint.name in plan.selected or checkpoint is plan.baseline
    return not checkpoint.is_lost(last) if is_asked_for else plan.store.find(last) is not None


def _confirmation(plan: Plan[BehavioursConfig], found: FindBehaviours, tables: tuple[Job, ...]) -> Confirm | None:
    """None where no reward that could have a hole can be called."""
    config, meant = plan.config, {*found.judging.intended, found.judging.truth}
    suspects = tuple(r.name for r in config.rewards if r.weight and not r.is_only_logged and r.name not in meant)
    if not config.behaviours.confirm or not suspects:
        return None
    edits = EditPhrases(found, tables, suspects)
    return Confirm(edits, plan_raw_scores(plan, edits))
