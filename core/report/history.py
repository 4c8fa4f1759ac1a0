"""What the report says about the run's history: abandoned checkpoints, and results from other settings."""

from collections.abc import Iterator, Sequence
from typing import Any

from posteval.core.listing import listed
from posteval.core.results.finished import Results
from posteval.core.results.run import Run
from posteval.core.results.sections import Reporting

MOST_NAMED = 4


def abandoned(run: Run) -> list[dict[str, Any]]:
    """They have their rewards, and no difference from any other checkpoint."""
    return [
        {
            "name": results.name,
            "step": results.checkpoint.step,
            "status": "abandoned",
            "why": results.why_abandoned,
            "metrics": {metric: estimate.model_dump() for metric, estimate in results.estimates.items()},
            "artifacts": results.urls,
        }
        for results in run.abandoned
    ]


def notes(run: Run) -> Iterator[str]:
    if run.abandoned:
        live = {results.name for results in run.checkpoints}
        names = [f"the old {one.name}" if one.name in live else one.name for one in run.abandoned]
        yield (
            f"Training was resumed from an earlier step: {run.abandoned[-1].why_abandoned}. The checks, the findings "
            f"and the choice of a checkpoint leave out what it abandoned: {_listed(names)}."
        )
    yield from run.facts.get("history_notes", ())
    yield from _on_other_settings(run.checkpoints, None, "are not compared with newer ones")
    yield from _on_other_settings(run.log, "training", "are pooled with the rest, and no check passes on them")


def _on_other_settings(series: Sequence[Results], section: str | None, consequence: str) -> Iterator[str]:
    others = {results.name: results.other_settings for results in series if results.other_settings}
    if others:
        keys = ", ".join(sorted({f"{section or one.section}.{key}" for one in others.values() for key in one.keys}))
        is_harmless = not any(one.scale for one in others.values())
        effect = "That changes none of their numbers." if is_harmless else f"They {consequence}."
        yield (
            f"The results of {_listed(list(others))} were made under other settings ({keys}), and the files are "
            f"deleted. {effect}"
        )


def _listed(names: Sequence[str]) -> str:
    return f"{listed(names, 2)}, up to {names[-1]}" if len(names) > MOST_NAMED else listed(names)


HISTORY = Reporting(summary={"abandoned": abandoned}, notes=notes)
