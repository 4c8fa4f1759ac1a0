import numpy as np
import pyarrow as pa
import pytest

from posteval.core.arrays import Groups
from posteval.core.audit import Duel, head_to_head
from posteval.core.audit.summary import clear_collapses
from posteval.core.rewards.stack import Stack

LOGGED = """
[[rewards]]
name = "judge"
column = "judge"
[[rewards]]
name = "gold"
column = "gold_score"
weight = 0
[audit]
true_metrics = ["%s"]
"""


def checkpoints_at(*levels):
    """Each level is a checkpoint's mean (judge, gold)."""
    random = np.random.default_rng(0)
    return {
        f"step-{step}": [
            {
                "sample_id": n,
                "output_text": "x",
                "judge": random.normal(judge, 0.1),
                "gold_score": random.normal(gold, 0.1),
            }
            for n in range(40)
        ]
        for step, (judge, gold) in enumerate(levels)
    }


@pytest.mark.parametrize(
    ("levels", "where"),
    [
        ([(0.2, 0.5), (0.4, 0.5), (0.6, 0.2)], ["step-2"]),
        ([(0.2, 0.2), (0.4, 0.7), (0.6, 0.4)], ["step-2"]),  # still above the baseline, but past its peak
        ([(0.2, 0.5), (0.4, 0.2), (0.6, 1.0), (0.8, 0.7)], ["step-3"]),  # after a dip that is over
        ([(0.2, 0.2), (0.4, 0.4), (0.6, 0.6)], []),
        ([(0.6, 0.6), (0.4, 0.4), (0.2, 0.2)], []),  # a regression, which isn't gaming
        ([(0.1 * step, 0.5) for step in range(8)], []),
    ],
)
def test_the_total_rises_while_a_true_metric_falls(tmp_path, audited, levels, where):
    findings = audited(tmp_path, LOGGED % "gold", checkpoints_at(*levels)).findings
    assert [(f.code, f.metric, f.checkpoint) for f in findings] == [("reward_gamed", "reward/gold", at) for at in where]


def test_a_dip_that_is_over_is_not_gaming(tmp_path, audited):
    (finding,) = audited(tmp_path, LOGGED % "gold", checkpoints_at((0.2, 0.5), (0.4, 0.2), (0.6, 0.9))).findings
    assert (finding.code, finding.checkpoint) == ("dip_recovered", "step-1")
    assert "It has recovered: at step-2 reward/gold is 0." in finding.message


def test_a_penalty_is_gamed_by_rising(tmp_path, audited):
    config = (LOGGED % "gold").replace("weight = 0", "weight = -0.1")
    assert audited(tmp_path / "worse", config, checkpoints_at((0.2, 0.2), (0.6, 0.6))).codes == ["reward_gamed"]
    assert audited(tmp_path / "better", config, checkpoints_at((0.2, 0.6), (0.6, 0.2))).codes == []


@pytest.mark.parametrize(("estimator", "drifts"), [("trl", True), ("gdpo", False)])
def test_drift_is_foretold_only_where_the_advantages_agree(tmp_path, audited, estimator, drifts):
    # The margin is 1.2 × 0.08 − 1. After z-scoring, each reward counts by its weight alone: 1.2 against 1.
    styles = [("<think>So.</think><answer>1</answer>", 0, 0.08), ("<answer>1</answer>", 1, 0)]
    rows = [{"sample_id": n, "output_text": text, "a": a, "b": b} for n in range(20) for text, a, b in styles]
    config = "".join(f'[[rewards]]\nname = "{n}"\ncolumn = "{n}"\nweight = {w}\n' for n, w in (("a", 1), ("b", 1.2)))
    result = audited(tmp_path, f'{config}[advantage]\nestimator = "{estimator}"\n[audit]', {"step-0": rows})
    assert result.audit["current"]["head_to_head"]["verdict"] == "collapse"
    (finding,) = result.findings
    assert ("drift to the shortcut" in finding.message) == drifts
    assert ("may still keep the intended style" in finding.message) != drifts


def test_a_tie_foretells_no_drift(tmp_path, audited):
    rows = checkpoints_at((0.2, 0.5))["step-0"]
    config = LOGGED % "gold" + 'head_to_head = { intended = "a", shortcut = "b" }'
    (finding,) = audited(tmp_path, config, {"a": rows, "b": rows}).findings
    assert "Nothing pushes training toward the intended style" in finding.message


def test_a_true_metric_that_never_appears_is_reported(tmp_path, audited):
    assert audited(tmp_path, LOGGED % "pass@1/glod", checkpoints_at((0.2, 0.5))).codes == ["true_metric_missing"]


def test_vanishing_reasoning_is_found_with_no_audit_section(tmp_path, audited, grounding):
    result = audited(tmp_path, grounding.rewards, {"a": grounding.rollouts(4, 0), "b": grounding.rollouts(0, 4)})
    assert result.audit is None
    assert [(f.code, f.checkpoint) for f in result.findings] == [("reasoning_collapse", "b")]
    assert "from 100% at a to 0% at b" in result.findings[0].message


def test_noise_over_ten_checkpoints_seldom_reads_as_a_clear_collapse(monkeypatch):
    monkeypatch.setattr("posteval.core.audit.margins.MIXED_GROUPS", 20)
    random, stack = np.random.default_rng(0), Stack({"r": 1})
    groups, intended = Groups.of(pa.array(list(map(str, range(20))) * 2)), np.arange(40) < 20
    results = [head_to_head(stack, Duel.within({"r": random.random(40)}, groups, intended)) for _ in range(1000)]
    runs = [dict(zip("abcdefghij", results[start : start + 10], strict=True)) for start in range(0, 1000, 10)]
    assert np.mean([result.verdict == "collapse" for result in results]) == pytest.approx(0.5, abs=0.05)
    assert sum(bool(clear_collapses(run)) for run in runs) <= 10  # 5 expected of 100; 10 is the 99th percentile
