"""The summary's "audit": the run's own audit artifact, joined with each checkpoint's."""

from typing import Any

from posteval.core.audit.margins import favours_shortcut
from posteval.core.audit.model import AUDIT, AUDITS, HeadToHead, StackAudit
from posteval.core.results.run import Run
from posteval.core.store import Artifact


def audit_summary(run: Run) -> dict[str, Any] | None:
    audits = stack_audits(run)
    return AUDITS.dump_python(audits, mode="json") if audits else None


def stack_audits(run: Run) -> dict[str, StackAudit]:
    """Empty where there is no audit, or none of it is finished."""
    whole = _read(run.artifacts["audit"]) if "audit" in run.artifacts else {}
    within = {r.name: _read(r.artifacts["audit"]) for r in run.checkpoints if "audit" in r.artifacts}
    if not within:
        return whole
    for checkpoint, audits in within.items():
        for audit in audits.values():
            if audit.head_to_head:
                audit.head_to_head.checkpoint = checkpoint
    by_stack = {
        stack: {name: result for name, audits in within.items() if (result := audits[stack].head_to_head)}
        for stack in next(iter(within.values()))
    }
    known = [name for name, result in by_stack["current"].items() if result.verdict != "unknown"]
    audits = within[(clear_collapses(by_stack["current"]) or known or list(within))[0]]
    for stack, audit in audits.items():
        audit.by_checkpoint = by_stack[stack]
    return audits


def clear_collapses(by_checkpoint: dict[str, HeadToHead]) -> list[str]:
    """The checkpoints whose collapse is beyond noise.

    The earliest that shows both styles gets half of the error rate and the rest share the other half, so that a
    warning given at the start doesn't fade as checkpoints are added.
    """
    known = [(name, result) for name, result in by_checkpoint.items() if result.verdict != "unknown"]
    return [
        name
        for place, (name, result) in enumerate(known)
        if result.verdict == "collapse"
        and (
            favours_shortcut(result.margin, 2 * (len(known) - 1 if place else 1))
            or (result.margin.value or 0) > 0  # positive, but under the `ok` that the user asked for
        )
    ]


def _read(artifact: Artifact) -> dict[str, StackAudit]:
    return AUDITS.validate_json(artifact.path(AUDIT).read_bytes())
