"""Every finding, gravest kind first. A new one is a function of the history, and a line in DETECTORS."""

from collections.abc import Callable, Iterable, Iterator

from posteval.core.audit import findings as audit
from posteval.core.covariance import findings as covariance
from posteval.core.preference import findings as preference
from posteval.core.report.history import History
from posteval.core.retention import findings as retention
from posteval.core.rewards import findings as rewards
from posteval.core.store import Finding

MOST_OF_A_KIND = 3


def noted_by_steps(history: History) -> Iterator[Finding]:
    """What a step saw within one artifact."""
    yield from (finding for artifact in history.artifacts.values() for finding in artifact.manifest.findings)
    yield from gathered(
        finding.model_copy(update={"checkpoint": results.name})
        for results in history.checkpoints
        for artifact in results.artifacts.values()
        for finding in artifact.manifest.findings
    )


DETECTORS: tuple[Callable[[History], Iterable[Finding]], ...] = (
    audit.reward_gamed,
    audit.shortcut_pays,
    rewards.regressions,
    retention.forgetting,
    preference.prefers_rejected,
    preference.chosen_fell,
    rewards.gains_from_format,
    rewards.constant_rewards,
    covariance.reasoning_pushed_down,
    covariance.signal_fading,
    covariance.reward_opposed,
    covariance.moved_against_reward,
    lambda history: gathered(rewards.missing_last_ranks(history)),
    noted_by_steps,
)


def find(history: History) -> list[Finding]:
    return [finding for detector in DETECTORS for finding in detector(history)]


def gathered(findings: Iterable[Finding]) -> list[Finding]:
    """Where many checkpoints have one kind of finding, the first stands for all, and counts the rest."""
    kinds: dict[tuple[str, str | None], list[Finding]] = {}
    for finding in findings:
        kinds.setdefault((finding.code, finding.metric), []).append(finding)
    kept = []
    for alike in kinds.values():
        first, *others = dict.fromkeys(finding.checkpoint for finding in alike)
        if len(others) < MOST_OF_A_KIND:
            kept += alike
        else:
            more = f" Likewise at {len(others)} more checkpoints, from {others[0]} to {others[-1]}."
            kept += (f.model_copy(update={"message": f.message + more}) for f in alike if f.checkpoint == first)
    return kept
