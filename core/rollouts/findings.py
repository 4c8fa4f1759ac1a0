"""Findings about the shards, across checkpoints."""

from collections.abc import Iterator

from posteval.core.results.gather import gathered
from posteval.core.results.run import Run
from posteval.core.store import Finding


def missing_last_ranks(run: Run) -> list[Finding]:
    return gathered(_missing_last_ranks(run))


def _missing_last_ranks(run: Run) -> Iterator[Finding]:
    """A gap among the ranks shows within a checkpoint. A missing last one shows only beside the others."""
    loaded = {r.name: r.artifacts["rollouts"] for r in run.checkpoints if "rollouts" in r.artifacts}
    fullest = max(loaded, key=lambda name: len(loaded[name].facts["shards"]), default="")
    for name, rollouts in loaded.items():
        have, most = rollouts.facts, loaded[fullest].facts
        is_known = any(finding.code == "missing_rank" for finding in rollouts.manifest.findings)
        if have["shards"].keys() < most["shards"].keys() and have["prompts"] < most["prompts"] and not is_known:
            absent = ", ".join([shard for shard in most["shards"] if shard not in have["shards"]][:8])
            message = (
                f"{name} lacks {absent}: it has {have['prompts']:,} prompts, where {fullest} has {most['prompts']:,}."
            )
            yield Finding(code="missing_rank", checkpoint=name, message=message)
