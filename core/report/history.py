"""A run as the store has it: each checkpoint's finished artifacts and metrics, for findings to reason on."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from posteval.core.arrays import flat, floats
from posteval.core.checkpoints import Checkpoint
from posteval.core.config import Config
from posteval.core.plan.model import Plan, Slots
from posteval.core.statistics import Difference, Estimate, Sample, difference, mean
from posteval.core.store import Artifact, Store
from posteval.core.store.artifacts import MEASURES

_SHARE_PREFIXES = ("reward/", "pass@", "recall@", "missing/", "answer_rule/", "lenient/")
_SHARE_SUFFIXES = ("fraction", "accuracy", "_rate", "agreement")


@dataclass
class Results:
    """One checkpoint's finished work."""

    checkpoint: Checkpoint
    artifacts: dict[str, Artifact]
    """By slot."""

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @cached_property
    def samples(self) -> dict[str, Sample]:
        """The metrics that have a value per unit."""
        samples = {}
        for artifact in self.artifacts.values():
            for name in artifact.manifest.files:
                if name.startswith(MEASURES):
                    samples.update(_samples(artifact, name))
        return samples

    @cached_property
    def scales(self) -> dict[str, str]:
        """Metrics that compare only between checkpoints which agree here, as losses need one tokenizer."""
        return {k: v for artifact in self.artifacts.values() for k, v in artifact.facts.get("comparable", {}).items()}

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        """Every metric."""
        estimates = {metric: estimate(metric, sample) for metric, sample in self.samples.items()}
        for artifact in self.artifacts.values():
            estimates.update({name: Estimate(value=value) for name, value in artifact.manifest.metrics.items()})
        return estimates


@dataclass
class History:
    config: Config
    checkpoints: list[Results]
    """In order. One may have no artifacts yet."""
    baseline: Results | None
    artifacts: dict[str, Artifact]
    """Those of the whole run, by slot."""
    _differences: dict[tuple[str, str, str], Difference | None] = field(default_factory=dict)

    @classmethod
    def of(cls, plan: Plan) -> "History":
        results = {name: Results(p.checkpoint, _finished(plan.store, p)) for name, p in plan.checkpoints.items()}
        baseline = results[plan.baseline.name] if plan.baseline else None
        return cls(plan.config, list(results.values()), baseline, _finished(plan.store, plan))

    def having(self, metric: str) -> list[Results]:
        """The checkpoints in which some unit has this metric."""
        return [results for results in self.checkpoints if len(results.samples.get(metric, ()))]

    def difference(self, metric: str, after: Results, before: Results | None) -> Difference | None:
        """None where either checkpoint lacks the metric, or has it on another scale."""
        if before is None:
            return None
        key = (metric, after.name, before.name)
        if key not in self._differences:
            self._differences[key] = _difference(metric, after, before)
        return self._differences[key]


def estimate(metric: str, sample: Sample) -> Estimate:
    name = metric.partition("[")[0]
    is_share = name.startswith(_SHARE_PREFIXES) or name.endswith(_SHARE_SUFFIXES)
    return mean(sample.pseudo_values(), share=is_share)


def _difference(metric: str, after: Results, before: Results) -> Difference | None:
    a, b = after.estimates.get(metric), before.estimates.get(metric)
    if a is None or b is None or a.value is None or b.value is None:
        return None
    if after.scales.get(metric) != before.scales.get(metric):
        return None
    if metric in after.samples and metric in before.samples:
        return difference(after.samples[metric], before.samples[metric])
    return Difference(value=a.value - b.value, paired=False)


def _finished(store: Store, slots: Slots) -> dict[str, Artifact]:
    return {slot: artifact for slot, job in slots.jobs.items() if (artifact := store.find(job))}


def _samples(artifact: Artifact, name: str) -> dict[str, Sample]:
    table = artifact.table(name)
    units = flat(table["unit"])
    weights = floats(table["weight"]) if "weight" in table.column_names else None
    samples = {}
    for metric in table.column_names:
        if metric not in ("unit", "weight"):
            sample = Sample(units, floats(table[metric]), weights)
            usable = np.isfinite(sample.values) & (weights is None or weights > 0)
            samples[metric] = sample if usable.all() else sample.take(np.flatnonzero(usable))
    return samples
