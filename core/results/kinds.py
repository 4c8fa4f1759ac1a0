"""The kinds of finding that belong to no one step: checks, regressions, and work that could not finish."""

from posteval.core.results.declarations import FindingKind

GENERAL_FINDINGS = (
    FindingKind("check_failed", "A check failed", "fail", rank=0, section="checks"),
    FindingKind(
        "regression",
        "A score got worse",
        rank=60,
        has_onset=True,
        recovered_title="A score dipped",
        fault="it scores worse",
    ),
    FindingKind(
        "checkpoint_failed",
        "A checkpoint could not be evaluated",
        "error",
        rank=100,
        fault="part of its evaluation failed",
    ),
    FindingKind("step_failed", "A step could not finish", "error", rank=101),
    FindingKind("check_invalid", "A check names no metric", "error", rank=102, section="checks"),
    FindingKind(
        "checkpoint_incomplete", "A checkpoint is incomplete", "error", rank=200, fault="its evaluation is incomplete"
    ),
    FindingKind("check_unsettled", "The data can't settle a check", rank=210, section="checks"),
)
