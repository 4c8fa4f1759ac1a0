"""From an artifact's measures, a value per prompt (or section, or pair), to samples and estimates."""

import numpy as np

from posteval.core.arrays import flat, floats
from posteval.core.results.declarations import Catalogue, Metric
from posteval.core.results.statistics import Estimate, Sample, mean
from posteval.core.store import Artifact
from posteval.core.store.artifacts import MEASURES


def read_samples(artifact: Artifact) -> dict[str, Sample]:
    """By metric, on the units that have a value."""
    samples = {}
    for file in (name for name in artifact.manifest.files if name.startswith(MEASURES)):
        table = artifact.table(file)
        units = flat(table["unit"])
        weights = floats(table["weight"]) if "weight" in table.column_names else None
        for metric in (name for name in table.column_names if name not in ("unit", "weight")):
            sample = Sample(units, floats(table[metric]), weights)
            usable = np.isfinite(sample.values) & (weights is None or weights > 0)
            samples[metric] = sample if usable.all() else sample.take(np.flatnonzero(usable))
    return samples


def with_absent(samples: dict[str, Sample], defaults: dict[str, float], catalogue: Catalogue) -> dict[str, Sample]:
    """The samples, and each default that they lack, on all of their prompts."""
    if not (absent := {name: value for name, value in defaults.items() if name not in samples}):
        return samples
    of_prompts = (sample for name, sample in samples.items() if catalogue.metric(name).counts == "prompts")
    if (fullest := max(of_prompts, key=len, default=None)) is None:
        return samples
    return samples | {
        name: Sample(fullest.units, np.full(len(fullest), float(value))) for name, value in absent.items()
    }


def estimate(metric: Metric, sample: Sample) -> Estimate:
    return mean(sample.pseudo_values(), share=metric.interval == "share")
