"""From the files that a run has so far to the checkpoints and globs that will also find its later ones."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from posteval.core.checkpoints import LABELLED_STEP, Checkpoint, in_training_order, step_in
from posteval.core.errors import InputError
from posteval.core.rollouts.settings import STEP
from posteval.core.store.sources import find

ONE_OF_SEVERAL = re.compile(r"(rank|gpu|shard|part|worker)[-_]?[0-9]+|^(samples_.+_)?[-0-9]{10}T", re.IGNORECASE)
_TIME = re.compile(r"^\d{4}-\d\d-\d\dT.*(?=\.[a-z]+$)|\d{4}-\d\d-\d\dT[-0-9.]*[0-9]")
_COUNTER = re.compile(r"(rank_|checkpoint-|step_?|completions_|^(?=[0-9]+\.))[0-9]+")


def checkpoints_of(shards: list[Path]) -> tuple[list[Path], str | None]:
    """The checkpoints that hold these shards, and the shards' pattern within one. None where each file is one."""
    folders = sorted({shard.parent for shard in shards})
    has_a_step_each = 1 < len(shards) == len(_steps_named(shard.name for shard in shards))
    belong_together = all(ONE_OF_SEVERAL.search(shard.name) for shard in shards)
    if len(folders) == 1 and (has_a_step_each or not belong_together):
        return shards, None
    checkpoints = branches(folders)
    for checkpoint in checkpoints:
        _require_one_step(checkpoint, [shard for shard in shards if checkpoint in shard.parents])
    return checkpoints, _within(
        [shard.relative_to(next(c for c in checkpoints if c in shard.parents)) for shard in shards]
    )


def branches(folders: list[Path]) -> list[Path]:
    """The folders at the level where these paths part; for a lone one, the nearest that has a step in its name."""
    if len(folders) == 1:
        # Above it, a name that merely ends in a number is more often a run's, as seed-42 is.
        above = (f for f in folders[0].parents[:2] if LABELLED_STEP.search(f.name) or f.name.isdecimal())
        return folders if step_in(folders[0].name) is not None else [next(above, folders[0])]
    root = Path(os.path.commonpath(folders))
    # A trainer's final model lies in the root itself, and repeats its last checkpoint.
    below = [folder for folder in folders if folder != root]
    return branches(below) if below != folders else sorted({root / f.relative_to(root).parts[0] for f in folders})


def in_order(paths: Iterable[Path]) -> list[Path]:
    return [Path(checkpoint.url) for checkpoint in in_training_order(Checkpoint.at(str(path)) for path in paths)]


def glob_of_checkpoints(paths: list[Path]) -> str | None:
    """A pattern that matches just these, where there is one."""
    pattern = f"{glob.escape(str(paths[0].parent))}/{_pattern([path.name for path in paths])}"
    # A bare star would also take in whatever is put there later, such as the store.
    return pattern if set(find(pattern)) == set(map(str, paths)) and not pattern.endswith("/*") else None


def glob_by_step(checkpoints: list[Path]) -> str | None:
    """A pattern for those that have a step in their names, with {step} in its place."""
    names: dict[Path, list[tuple[str, str]]] = {}
    for path in checkpoints:
        if (step := Checkpoint.at(str(path)).step) is not None:
            labelled = LABELLED_STEP.search(path.name)
            start, end = labelled.span(1) if labelled else [*re.finditer(f"0*{step}(?![0-9])", path.name)][-1].span()
            names.setdefault(path.parent, []).append((path.name[:start], path.name[end:]))
    if not names:
        return None
    folder = max(names, key=lambda folder: len(names[folder]))
    before, after = (_pattern(list(parts)) for parts in zip(*names[folder], strict=True))
    return f"{glob.escape(str(folder))}/{before}{STEP}{after}"


def glob_of_files(files: list[Path], root: Path) -> str:
    """A pattern for these files, which lie below `root`."""
    return f"{glob.escape(str(root))}/{_within([file.relative_to(root) for file in files])}"


def _within(paths: list[Path]) -> str:
    if len({len(path.parts) for path in paths}) > 1:
        return "**/" + _pattern([path.name for path in paths])
    return "/".join(_pattern(list(names)) for names in zip(*(path.parts for path in paths), strict=True))


def _pattern(names: list[str]) -> str:
    """What the names share at each end, with a star for the rest and for any number that may go on counting."""
    names = [_TIME.sub("\0", name) for name in names]  # a harness names each file by the time at which it ran
    return re.sub(r"[*\0]+", "*", _shared(names))


def _shared(names: list[str]) -> str:
    if len(set(names)) == 1:
        return _COUNTER.sub(r"\1*", glob.escape(names[0]))
    start = os.path.commonprefix(names)
    end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]
    # A number or a hash may begin or end alike by chance.
    start, end = re.sub(r"[0-9][-0-9_.]*$", "", start), re.sub(r"^[0-9a-f]+(?=\.)|^[0-9]+", "", end)
    return f"{glob.escape(start)}*{glob.escape(end)}"


def _steps_named(names: Iterable[str]) -> set[int]:
    return {int(steps[-1]) for name in names if (steps := LABELLED_STEP.findall(name))}


def _require_one_step(checkpoint: Path, shards: list[Path]) -> None:
    """Taken for one checkpoint, the shards of several steps would be averaged together."""
    if len(steps := sorted(_steps_named(str(shard.relative_to(checkpoint)) for shard in shards))) > 1:
        is_flat = all(shard.parent == checkpoint for shard in shards)
        fix = "Move each step's shards into a folder of its own" if is_flat else "Name that folder instead"
        raise InputError(f"{checkpoint} holds shards of {len(steps)} steps, from {steps[0]} to {steps[-1]}. {fix}.")
