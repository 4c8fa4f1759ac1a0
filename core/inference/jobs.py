"""Jobs that run a model: activations, and their drift from the baseline."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from posteval.core.errors import InputError
from posteval.core.inference.settings import COMPLETIONS, Inference, InferenceConfig
from posteval.core.models.model import Model, fixed_model, language_model
from posteval.core.models.settings import Pooling
from posteval.core.plan import CheckpointPlan, Plan
from posteval.core.store import Draft, Job, Note, Source, Store
from posteval.core.store.artifacts import Manifest

ACTIVATIONS = "activations.h5"
INDEX = "index.parquet"
TOO_LATE = "was deleted before its activations were recorded under the present [inference] settings."


@dataclass(frozen=True)
class Recording:
    """Which tensors are kept, and in what form."""

    outputs: tuple[str, ...] | None = None
    probes: tuple[str, ...] = ()
    pooling: Pooling = "mean"
    dtype: str = "float32"
    compression: str | None = None
    max_gb: float | None = field(default=None, compare=False)


@dataclass(frozen=True, eq=False)
class Activations(Job):
    kind = "activations"
    step = "inference"
    version = 2
    gpu = True
    shows: ClassVar[Mapping[str, str]] = {"activations": ACTIVATIONS}

    model: Model
    rows: Source | Job
    """A file of inputs, or the rollouts whose completions are."""
    columns: dict[str, str]
    recording: Recording

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.inference.activations import write_activations

        rows = self.rows if isinstance(self.rows, Source) else store.open(self.rows)
        write_activations(store, self.model, rows, self.columns, self.recording, out)


@dataclass(frozen=True, eq=False)
class Drift(Job):
    kind = "drift"
    step = "inference"
    shows: ClassVar[Mapping[str, str]] = {"drift": "drift.parquet"}

    baseline: Job
    current: Job
    policy_head: str | None
    cka_rows: int

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.inference.drift import write_drift

        write_drift(store.open(self.baseline), store.open(self.current), self.policy_head, self.cka_rows, out)


def plan_activations(plan: Plan[InferenceConfig], checkpoint: CheckpointPlan) -> None:
    if job := _wanted(plan, checkpoint):
        checkpoint.add_or_keep("activations", job)


def recorded_alike(plan: Plan[InferenceConfig], checkpoint: CheckpointPlan, kept: Manifest) -> bool:
    """Whether the tensors that a deleted checkpoint left are what the present settings would give them as."""

    def meaning(inputs: Mapping[str, Any]) -> list[Any]:
        return [inputs["model"], inputs["rows"], inputs["columns"], inputs["recording"]["pooling"]]

    wanted = _wanted(plan, checkpoint)
    return wanted is not None and meaning(wanted.inputs) == meaning(kept.inputs)


def _wanted(plan: Plan[InferenceConfig], checkpoint: CheckpointPlan) -> Activations | None:
    settings = plan.config.inference
    if not (settings and settings.inputs):
        return None
    if settings.inputs == COMPLETIONS and not plan.config.shards:
        raise InputError(f'inference.inputs = "{COMPLETIONS}" needs a [shards] section, which says where they are.')
    model = fixed_model(plan) or language_model(plan, checkpoint)
    rows = checkpoint.jobs.get("rollouts") if settings.inputs == COMPLETIONS else _input_file(plan, settings.inputs)
    return _activations(model, rows, settings) if model and rows else None


def plan_drift(plan: Plan[InferenceConfig], checkpoint: CheckpointPlan) -> None:
    settings = plan.config.inference
    baseline = plan.baseline.jobs.get("activations") if plan.baseline else None
    if not settings or settings.fixed_model or not plan.baseline or not baseline:
        return
    if not isinstance(baseline, Activations) or plan.baseline.is_lost(baseline):
        advice = "Restore it, or name another in checkpoints.baseline."
        plan.add("drift/note", Note(f"There is no drift: the baseline, {plan.baseline.name}, {TOO_LATE} {advice}"))
        return
    if "model" not in checkpoint.sources:  # why is already among its problems
        return
    if model := language_model(plan, checkpoint):
        # Checkpoints write different completions, so each is run on the baseline's.
        current = _activations(model, baseline.rows, settings)
        drift = Drift(baseline, current, settings.policy_head, settings.cka_rows)
        if checkpoint.is_lost(drift):
            checkpoint.add("drift/note", Note(f"There is no drift: the checkpoint {TOO_LATE}"))
        else:
            checkpoint.add("drift", drift)


def _input_file(plan: Plan[InferenceConfig], url: str) -> Source:
    planned = (other.jobs.get("activations") for other in plan.checkpoints.values())
    known = next((job.rows for job in planned if isinstance(job, Activations)), None)
    return known if isinstance(known, Source) else plan.digests.file(url)


def _activations(model: Model, rows: Source | Job, settings: Inference) -> Activations:
    recording = Recording(
        settings.outputs, settings.probes, settings.pooling, settings.dtype, settings.compression, settings.max_gb
    )
    return Activations(model, rows, settings.columns, recording)
