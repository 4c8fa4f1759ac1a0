"""The reward audit: does the stack pay a shortcut, and what would fix it?"""

from __future__ import annotations

from typing import TYPE_CHECKING

from posteval.core.audit.jobs import checkpoints_named, plan_audit, plan_checkpoint_audit
from posteval.core.audit.settings import AuditConfig
from posteval.core.results.declarations import FindingKind, Metric, absolute, relative
from posteval.core.step_definition import Step

if TYPE_CHECKING:
    from posteval.core.results.sections import Reporting

METRICS = (
    Metric(
        "audit/margin",
        "Margin over the shortcut",
        "intended − shortcut",
        "higher",
        relative(0.1),
        meaning="Below 0, the shortcut is paid more.",
    ),
    Metric("audit/win_rate", "Wins over the shortcut", "share of match-ups", "higher", absolute(0.02), "none"),
)

FINDINGS = (
    FindingKind(
        "reward_gamed",
        "The reward is being gamed",
        rank=10,
        section="behaviours",
        has_onset=True,
        fault="it games the reward",
    ),
    FindingKind(
        "reasoning_collapse",
        "Reasoning collapsed while the reward rose",
        rank=20,
        has_onset=True,
        fault="it reasons less",
    ),
    FindingKind("shortcut_pays", "The reward stack pays a shortcut", rank=30, section="audit"),
    FindingKind("wrong_answer_pays", "The reward stack pays wrong answers", rank=40, section="audit"),
    FindingKind(
        "dip_recovered", "A metric dipped while the reward rose", has_onset=True, is_past=True, fault="it lies in a dip"
    ),
    FindingKind("true_metric_missing", "No checkpoint has a true metric that is named", section="audit"),
)


def _reporting() -> Reporting:
    from posteval.core.audit import findings, section, summary
    from posteval.core.results.sections import Reporting

    return Reporting(
        [findings.reward_gamed, findings.shortcut_pays],
        [section.AUDIT],
        {"audit": summary.audit_summary},
        training_detectors=[findings.reward_gamed],
    )


STEP = Step(
    "audit",
    AuditConfig,
    plan_each=[plan_checkpoint_audit],
    plan_last=[plan_audit],
    checkpoints_named=checkpoints_named,
    metrics=METRICS,
    findings=FINDINGS,
    reporting=_reporting,
)
