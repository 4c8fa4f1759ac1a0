"""Many like findings as one."""

from collections.abc import Iterable

from posteval.core.store import Finding

MOST_OF_A_KIND = 3


def gathered(findings: Iterable[Finding]) -> list[Finding]:
    """Where many checkpoints have one kind of finding, the first stands for all, and counts the rest."""
    kinds: dict[tuple[str, str | None, str], list[Finding]] = {}
    for finding in findings:
        kinds.setdefault((finding.code, finding.metric, finding.split), []).append(finding)
    kept = []
    for alike in kinds.values():
        first, *others = dict.fromkeys(finding.checkpoint for finding in alike)
        if len(others) < MOST_OF_A_KIND:
            kept += alike
        else:
            what = "checkpoints" if alike[0].split == "eval" else "places in the log"
            more = f" Likewise at {len(others)} more {what}, from {others[0]} to {others[-1]}."
            kept += (f.model_copy(update={"message": f.message + more}) for f in alike if f.checkpoint == first)
    return kept
