"""A run's summary in the terminal, and what it shares with the page."""

import numpy as np
import pytest
from rich.console import Console

from posteval.cli.terminal import show_summary
from posteval.core.report.page import page
from posteval.core.report.stories import stories
from posteval.core.results.detected import Detected

SCORES = np.linspace(0, 1, 30)


@pytest.fixture
def run(run_from):
    return run_from({step: {"score": SCORES} for step in range(3)})


@pytest.mark.parametrize(
    ("splits", "also"),
    [
        (["eval", "eval", "train"], "the same in training"),
        (["train", "train", "eval"], "the same in the evaluation"),
        (["eval"] * 4, "another of the same kind (2 times)"),
    ],
)
def test_a_storys_other_findings_do_not_repeat_its_title(run, capsys, splits, also):
    findings = [Detected(code="reward_gamed", message="It rose.", split=split) for split in splits]
    run.summary["findings"] = [finding.summary(run.catalogue.finding("reward_gamed")) for finding in findings]
    run.summary["stories"] = stories(run, findings)
    show_summary(run)
    assert f"  Also: {also}. The report has the details." in capsys.readouterr().out.splitlines()
    assert f":</b> {also}</summary>" in page(run)


def test_without_the_usual_metrics_the_table_has_the_three_that_changed_most(run, capsys, monkeypatch):
    monkeypatch.setattr("posteval.cli.terminal.out", Console(width=200))
    series = {"large": (9, 9, 9), "rises": (0, 1, 2), "peaks": (0, 5, 0), "creeps": (0, 0, 1), "sinks": (4, 2, 1)}
    for place, entry in enumerate(run.summary["checkpoints"]):
        numbers = entry["metrics"]["reward/score"]
        entry["metrics"] = {name: numbers | {"value": values[place]} for name, values in series.items()}
    show_summary(run)
    heading = next(line for line in capsys.readouterr().out.splitlines() if "against the baseline" in line)
    assert [word for word in heading.split() if word in series] == ["peaks", "sinks", "rises"]
