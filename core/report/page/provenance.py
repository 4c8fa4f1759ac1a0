"""What the manifests say: how each result was made, and what went wrong on the way."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from posteval.core.results.overview import Json
from posteval.core.results.run import Run
from posteval.core.store import Artifact

MOST_REJECTS = 20
MOST_TRACEBACKS = 10
REJECTS = "rejects.parquet"

_NUMBER = re.compile(r"[-+−]?\d[\d.,]*(?:e[-+]?\d+)?")


@dataclass
class Work:
    """The artifacts in one slot, over all checkpoints."""

    latest: Artifact
    keys: set[str] = field(default_factory=set)
    seconds: float = 0.0
    devices: set[str] = field(default_factory=set)


def work_by_slot(run: Run) -> dict[str, Work]:
    slots: dict[str, Work] = {}
    for _, slot, artifact in _artifacts(run):
        work, manifest = slots.setdefault(slot, Work(artifact)), artifact.manifest
        work.seconds += manifest.seconds * (manifest.key not in work.keys)
        work.keys.add(manifest.key)
        work.devices.add(manifest.device)
        work.latest = artifact
    return slots


def libraries(run: Run) -> dict[str, list[str]]:
    """Every version that made some result."""
    versions: dict[str, set[str]] = {}
    for *_, artifact in _artifacts(run):
        for library, version in artifact.manifest.libraries.items():
            versions.setdefault(library, set()).add(version)
    return {library: sorted(seen) for library, seen in sorted(versions.items())}


def rejected_rows(run: Run) -> list[Json]:
    rows = (
        row | {"checkpoint": name}
        for name, slot, artifact in _artifacts(run)
        if slot == "rollouts" and REJECTS in artifact.manifest.files
        for row in artifact.table(REJECTS).slice(0, MOST_REJECTS).to_pylist()
    )
    return list(islice(rows, MOST_REJECTS))


def tracebacks(run: Run) -> list[Json]:
    """Each reward's first error in the run."""
    first: dict[str, Json] = {}
    for name, slot, artifact in _artifacts(run):
        if "first_error" in artifact.facts:
            first.setdefault(slot, artifact.facts | {"slot": slot, "checkpoint": name})
    return list(first.values())[:MOST_TRACEBACKS]


def distinct_notes(notes: list[Json]) -> list[Json]:
    """Of notes that differ only in their numbers, the latest, with how many checkpoints have one like it."""
    alike: dict[str, list[Json]] = {}
    for note in notes:
        alike.setdefault(_NUMBER.sub("#", note["message"]) if note["checkpoints"] else note["message"], []).append(note)
    return [
        same[-1] | {"alike": len({name for note in same for name in note["checkpoints"]} - {*same[-1]["checkpoints"]})}
        for same in alike.values()
    ]


def _artifacts(run: Run) -> Iterator[tuple[str | None, str, Artifact]]:
    """With the checkpoint's name (None for the run's own) and the slot."""
    for results in (*run.checkpoints, *run.log):
        yield from ((results.name, slot, artifact) for slot, artifact in results.artifacts.items())
    yield from ((None, slot, artifact) for slot, artifact in run.artifacts.items())
