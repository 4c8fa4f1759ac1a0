"""Load eval shards: what did each checkpoint produce?"""

from __future__ import annotations

from typing import TYPE_CHECKING

from posteval.core.results.declarations import ROLLOUTS, FindingKind, share
from posteval.core.rollouts.jobs import plan_rollouts
from posteval.core.rollouts.settings import RolloutsConfig
from posteval.core.step_definition import Step

if TYPE_CHECKING:
    from posteval.core.results.sections import Reporting

METRICS = (share("text/parse_failure_rate", "Parse failures", ROLLOUTS, "lower", section="rewards"),)

FINDINGS = (
    FindingKind("missing_rank", "A shard is missing", rank=240, fault="a shard of its rollouts is missing"),
    FindingKind("colliding_ids", "Different prompts share an id", rank=250),
    FindingKind("bad_rows", "Rows were rejected", rank=260),
)


def _reporting() -> Reporting:
    from posteval.core.results.sections import Reporting
    from posteval.core.rollouts.findings import missing_last_ranks

    return Reporting(detectors=[missing_last_ranks])


STEP = Step(
    "rollouts", RolloutsConfig, plan_each=[plan_rollouts], metrics=METRICS, findings=FINDINGS, reporting=_reporting
)
