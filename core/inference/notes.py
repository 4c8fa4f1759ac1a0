"""Notes on how the models were run: by which engine, and whether a GPU went unused."""

from collections.abc import Iterator

from posteval.core.gpus import UNUSED_GPU
from posteval.core.inference.jobs import Activations
from posteval.core.listing import first_few
from posteval.core.models.settings import ENGINE_TITLES, PYTORCH, engine_of
from posteval.core.results.run import Run
from posteval.core.store import Artifact

# A reward model is left out: it is one model for all checkpoints, so it has one engine.
CHECKPOINTS_OWN = (Activations.kind, "section-logprobs", "answer-logprobs")


def engines(run: Run) -> dict[str, list[str]]:
    """By engine, the checkpoints that it ran."""
    found: dict[str, list[str]] = {}
    for results in run.checkpoints:
        for engine in sorted({engine_of(artifact) for artifact in results.artifacts.values() if _ran(artifact)}):
            found.setdefault(engine, []).append(results.name)
    return found


def how_models_ran(run: Run) -> Iterator[str]:
    artifacts = [artifact for part in (*run.checkpoints, *run.log, run) for artifact in part.artifacts.values()]
    # Only the latest of each kind of work counts, so the note goes away once the GPU is in use.
    latest = {made.manifest.kind: made for made in sorted(artifacts, key=lambda made: made.manifest.created)}
    yield from dict.fromkeys(made.facts[UNUSED_GPU] for made in latest.values() if UNUSED_GPU in made.facts)
    used = engines(run)
    if len(used) > 1:
        which = ", and ".join(f"{ENGINE_TITLES[engine]} ran {first_few(names, 3)}" for engine, names in used.items())
        yield (
            f"{which}. The two round differently, so losses, preferences and drift are not compared across them. "
            f'To use one engine for all, set inference.engine = "{PYTORCH}".'
        )
    elif PYTORCH in used:
        types = {made.facts["provider"].split()[-1] for made in artifacts if _ran(made)}
        yield f"PyTorch ran the checkpoints, in {' and '.join(sorted(types))}, in place of ONNX Runtime."
        if len(types) > 1:
            yield "The checkpoints were saved in different dtypes, so part of any difference between them is round-off."


def _ran(artifact: Artifact) -> bool:
    return artifact.manifest.kind in CHECKPOINTS_OWN and "unscored" not in artifact.facts
