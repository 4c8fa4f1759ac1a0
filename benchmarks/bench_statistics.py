"""How often the intervals cover the truth, and how often a run in which nothing changes shows a regression.

Each prompt's chance of a right answer is drawn from a beta distribution around the accuracy, with a correlation
of 0.3 between its 8 rollouts. Seeded, so the figures are the same everywhere.
"""

import numpy as np
import pyarrow as pa

from benchmarks.harness import report
from posteval.core.checkpoints import Checkpoint
from posteval.core.config import Config
from posteval.core.results.changes import changes
from posteval.core.results.finished import Results
from posteval.core.results.run import Run
from posteval.core.results.statistics import Sample, mean, paired_difference
from posteval.core.steps import catalogue_for

CORRELATION, ROLLOUTS = 0.3, 8


def skills(rng, accuracy, shape):
    size = 1 / CORRELATION - 1
    return rng.beta(accuracy * size, (1 - accuracy) * size, shape)


def observed(rng, skill):
    return rng.binomial(ROLLOUTS, skill) / ROLLOUTS


def coverage(prompts, accuracy, trials, share=True):
    rng = np.random.default_rng([prompts, round(100 * accuracy)])
    estimates = (mean(run, share=share) for run in observed(rng, skills(rng, accuracy, (trials, prompts))))
    return np.mean([e.low <= accuracy <= e.high for e in estimates])


def paired_coverage(prompts, accuracy, trials):
    """The later checkpoint gets a tenth of what the earlier one gets wrong right."""
    rng = np.random.default_rng([prompts, round(100 * accuracy), 1])
    before = skills(rng, accuracy, (trials, prompts))
    differences = map(paired_difference, observed(rng, before + 0.1 * (1 - before)), observed(rng, before))
    return np.mean([d.low <= 0.1 * (1 - accuracy) <= d.high for d in differences])


def history_of(runs, paired=True):
    """A run from each checkpoint's per-prompt means of one reward."""
    config = Config.model_validate({"rewards": [{"name": "r", "column": "r"}]})
    checkpoints, catalogue = [], catalogue_for(config)
    for step, values in enumerate(runs):
        results = Results(Checkpoint(f"step-{step}", step, "", False), catalogue)
        units = pa.array([f"{0 if paired else step}/{prompt}" for prompt in range(len(values))])
        results.samples = {"reward/r": Sample(units, values)}
        checkpoints.append(results)
    return Run(config, catalogue, checkpoints, checkpoints[0])


def false_alarms(prompts, accuracy, trials, checkpoints=20):
    rng = np.random.default_rng([prompts, round(100 * accuracy), 2])
    runs = (observed(rng, np.tile(skills(rng, accuracy, prompts), (checkpoints, 1))) for _ in range(trials))
    return np.mean([any(not change.better for change in changes(history_of(each))) for each in runs])


def main():
    for prompts in (30, 500):
        for accuracy in (0.05, 0.3, 0.5, 0.7, 0.9):
            case = f"{prompts} prompts at {accuracy}"
            plain, paired = coverage(prompts, accuracy, 10_000, share=False), paired_coverage(prompts, accuracy, 10_000)
            detail = f"plain t {100 * plain:.1f}, paired difference {100 * paired:.1f}"
            target = 93 if 0.3 <= accuracy <= 0.7 else None
            report(f"coverage, %: {case}", 100 * coverage(prompts, accuracy, 10_000), detail, at_least=target)
    for prompts in (30, 500):
        for accuracy in (0.3, 0.5, 0.7):
            rate = 100 * false_alarms(prompts, accuracy, 1_000)
            report(f"flat runs with a regression, %: {prompts} prompts at {accuracy}", rate, at_most=5)


if __name__ == "__main__":
    main()
