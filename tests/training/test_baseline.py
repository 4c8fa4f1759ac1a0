"""What a metric is measured against where the base model has only weights, or there is none."""

import numpy as np
import pyarrow as pa
import pytest

from helpers import write_config, write_jsonl
from posteval import evaluate
from posteval.core.checkpoints import Checkpoint
from posteval.core.config import parse_config
from posteval.core.report.summary import summarise
from posteval.core.results.finished import Results
from posteval.core.results.run import Run
from posteval.core.results.statistics import Sample
from posteval.core.steps import catalogue_for

UNITS = pa.array([str(n) for n in range(40)])
SPREAD = np.linspace(-0.01, 0.01, 40)


def run_with_a_base(*levels):
    """A base model with only a loss, then a checkpoint at each level of reward. None is one that failed."""
    config = parse_config(
        {"rewards": [{"name": "r", "column": "r"}], "checks": [{"metric": "reward/total", "max_drop": 0.1}]}
    )
    catalogue = catalogue_for(config)
    base = Results(Checkpoint("base", 0, "", False, is_base=True, weights_only=True), catalogue)
    base.samples = {"retention/loss": Sample(UNITS, 3 + SPREAD)}
    later = [Results(Checkpoint(f"step-{n}", n, "", False), catalogue) for n in range(1, len(levels) + 1)]
    for results, level in zip(later, levels, strict=True):
        results.status = "failed" if level is None else "complete"
        results.samples = {}
        if level is not None:
            results.samples = {
                "reward/total": Sample(UNITS, level + SPREAD),
                "retention/loss": Sample(UNITS, 2 + SPREAD),
            }
    return Run(config, catalogue, [base, *later], base, {results.name for results in later})


def test_a_metric_that_the_base_lacks_is_measured_against_the_first_checkpoint_that_has_it():
    summary = summarise(run_with_a_base(0.8, 0.7, 0.3))
    latest = summary["checkpoints"][-1]["metrics"]
    assert [latest[metric]["delta"]["value"] for metric in ("reward/total", "retention/loss")] == pytest.approx(
        [-0.5, -1]
    )
    assert (summary["baseline"], summary["checks"][0]["result"]) == ("base", "fail")
    assert "measured against step-1, which is already trained" in summary["notes"][0]["message"]


def test_a_first_checkpoint_that_failed_does_not_hand_the_baseline_on():
    assert summarise(run_with_a_base(None, 0.3, 0.3))["checks"][0]["result"] == "unsettled"


@pytest.mark.parametrize(
    ("first", "more", "is_said"),
    [("step-10", "", True), ("step-0", "", False), ("sft", "", False), ("step-10", 'baseline = "step-10"', False)],
)
def test_a_baseline_that_is_already_trained_is_said_to_be(tmp_path, first, more, is_said):
    for name in (first, "step-20"):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"sample_id": 1, "completion": "x", "r": 1}])
    config = f'[checkpoints]\nglob = "*.jsonl"\n{more}\n[[rewards]]\nname = "r"\ncolumn = "r"'
    notes = evaluate(write_config(tmp_path, config)).summary["notes"]
    assert any("is already trained" in note["message"] and note["important"] for note in notes) == is_said
