"""Where a run keeps its checkpoints, their shards and their weights."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from posteval.core.checkpoints import LABELLED_STEP, Checkpoint, in_training_order, step_in
from posteval.core.errors import InputError
from posteval.core.records import READERS, format_suffix
from posteval.core.starter.guesses import Guess, guess
from posteval.core.store.sources import Digests, find, natural_order

DEPTH = 5
_NOT_ROLLOUTS = re.compile(
    r"config|tokenizer|vocab|special_tokens|added_tokens|trainer_state|training_args|\.index\.|^results_20"
)
_ONE_OF_SEVERAL = re.compile(r"(rank|gpu|shard|part|worker)[-_]?[0-9]+|^samples_.+_[-0-9]{10}T", re.IGNORECASE)
_WEIGHTS = re.compile(r"\.(safetensors|onnx)$")


@dataclass(frozen=True)
class Survey:
    checkpoints: list[Path]
    """In order."""
    glob: str | None
    """A pattern that matches just those, and will match later ones, where there is one."""
    files: str | None = None
    """The shards, within a checkpoint's folder."""
    shards: Guess | None = None
    model: str | None = None
    others: tuple[str, ...] = ()
    """A file of each other kind that holds completions."""


def survey(folder: Path, fields: Mapping[str, str]) -> Survey:
    """Raises InputError where there is nothing to evaluate, or a field can't be told."""
    if not folder.exists():
        raise InputError(f"{folder} does not exist.")
    files = [folder] if folder.is_file() else sorted(_walk(folder), key=lambda path: natural_order(str(path)))
    kinds, unread = _kinds_of_shard(files, fields)
    weights = [file for file in files if _WEIGHTS.search(file.name)]
    if kinds:
        (shards, found), *others = sorted(kinds, key=lambda kind: _promise(*kind), reverse=True)
        _require_clear(shards[0], found)
        checkpoints, pattern = _checkpoints_of(shards)
        models = [_model_in(checkpoint, weights) for checkpoint in checkpoints]
        model = models[0] if len(set(models)) == 1 else None
        examples = tuple(str(files[0]) for files, _ in others)
        return replace(_survey(checkpoints), files=pattern, shards=found, model=model, others=examples)
    if weights:
        folders = sorted({file.parent for file in weights})
        checkpoints = weights if len(folders) == 1 and weights[0].suffix == ".onnx" else _branches(folders)
        return replace(_survey(checkpoints), model=_model_in(checkpoints[0], weights))
    raise unread or InputError(
        f"{folder} holds no rollouts ({', '.join(READERS)}, .eval) and no weights (.safetensors, .onnx), "
        f"in {DEPTH} levels. Name the folder that the trainer or the eval script writes to."
    )


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        if "store.json" in names or len(Path(parent).relative_to(folder).parts) > DEPTH:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".") and name not in ("wandb", "node_modules")]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _kinds_of_shard(
    files: list[Path], fields: Mapping[str, str]
) -> tuple[list[tuple[list[Path], Guess]], InputError | None]:
    """Files that hold completions, grouped by how they read; and why the first of the others doesn't."""
    named_alike: dict[str, list[Path]] = {}
    for file in files:
        if format_suffix(file.name) in (*READERS, ".eval") and not _NOT_ROLLOUTS.search(file.name):
            named_alike.setdefault(re.sub(r"[0-9]+", "0", str(file)), []).append(file)
    # verl writes training and validation rollouts alike, in two folders, each with a file a step.
    with_a_series = {
        alike[0].parent
        for alike in named_alike.values()
        if len(alike) > 1 and len({f.parent for f in alike}) == 1 and not _ONE_OF_SEVERAL.search(alike[0].name)
    }
    kinds: dict[str, tuple[list[Path], Guess]] = {}
    unread = None
    for alike in named_alike.values():
        try:
            found = guess(Digests({}).file(str(alike[0])), fields)
            if not found.has_completions:
                _require_clear(alike[0], found)
        except InputError as error:
            unread = unread or error
            continue
        series = alike[0].parent if alike[0].parent in with_a_series else None
        kind = repr((found.format, found.fields, format_suffix(alike[0].name), series))
        shards, first = kinds.setdefault(kind, ([], found))
        shards.extend(alike)
        if found.format == "lm-eval":  # each task logs its own metrics
            first.rewards += [reward for reward in found.rewards if reward not in first.rewards]
    return list(kinds.values()), unread


def _promise(shards: list[Path], found: Guess) -> tuple[bool, bool, int]:
    """Validation rollouts come first, since their prompts repeat and so pair."""
    return found.format is not None, "val" in shards[0].parent.name.lower() and len(shards) > 1, len(shards)


def _require_clear(shard: Path, found: Guess) -> None:
    for name, candidates in found.unclear.items():
        choice = "It could be any of" if candidates else "Its fields are"
        listed = ", ".join(candidates or list(found.seen)[:30]) or "none"
        raise InputError(f"{shard}: can't tell which field is the {name}. {choice} {listed}. Add --field {name}=FIELD.")


def _checkpoints_of(shards: list[Path]) -> tuple[list[Path], str | None]:
    folders = sorted({shard.parent for shard in shards})
    has_a_step_each = 1 < len(shards) == len(_steps_named(shard.name for shard in shards))
    if len(folders) == 1 and (has_a_step_each or not all(_ONE_OF_SEVERAL.search(shard.name) for shard in shards)):
        return shards, None
    checkpoints = _branches(folders)
    for checkpoint in checkpoints:
        _require_one_step(checkpoint, [shard for shard in shards if checkpoint in shard.parents])
    within = [shard.relative_to(next(c for c in checkpoints if c in shard.parents)).parts for shard in shards]
    if len(set(map(len, within))) > 1:
        return checkpoints, "**/" + _pattern([parts[-1] for parts in within])
    return checkpoints, "/".join(_pattern(list(names)) for names in zip(*within, strict=True))


def _steps_named(names: Iterable[str]) -> set[int]:
    return {int(steps[-1]) for name in names if (steps := LABELLED_STEP.findall(name))}


def _require_one_step(checkpoint: Path, shards: list[Path]) -> None:
    """Taken for one checkpoint, the shards of several steps would be averaged together."""
    if len(steps := sorted(_steps_named(str(shard.relative_to(checkpoint)) for shard in shards))) > 1:
        is_flat = all(shard.parent == checkpoint for shard in shards)
        fix = "Move each step's shards into a folder of its own" if is_flat else "Name that folder instead"
        raise InputError(f"{checkpoint} holds shards of {len(steps)} steps, from {steps[0]} to {steps[-1]}. {fix}.")


def _branches(folders: list[Path]) -> list[Path]:
    """The folders at the level where these paths part; for a lone one, the nearest that has a step in its name."""
    if len(folders) == 1:
        # Above it, a name that merely ends in a number is more often a run's, as seed-42 is.
        above = (f for f in folders[0].parents[:2] if LABELLED_STEP.search(f.name) or f.name.isdecimal())
        return folders if step_in(folders[0].name) is not None else [next(above, folders[0])]
    root = Path(os.path.commonpath(folders))
    # A trainer's final model lies in the root itself, and repeats its last checkpoint.
    below = [folder for folder in folders if folder != root]
    return _branches(below) if below != folders else sorted({root / f.relative_to(root).parts[0] for f in folders})


def _pattern(names: list[str]) -> str:
    """What the names share at each end, with a star for the rest and for any number that may go on counting."""
    if len(set(names)) == 1:
        counter = r"(?<=rank_)[0-9]+|(?<=checkpoint-)[0-9]+|(?<=step_)[0-9]+|(?<=step)[0-9]+|(?<=completions_)[0-9]+"
        return re.sub(counter, "*", glob.escape(names[0]))
    start = os.path.commonprefix(names)
    end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]
    return f"{glob.escape(re.sub(r'[0-9][-0-9T_.:]*$', '', start))}*{glob.escape(end.lstrip('0123456789'))}"


def _model_in(checkpoint: Path, weights: list[Path]) -> str | None:
    if checkpoint in weights:
        return "."
    file = next((file for file in weights if checkpoint in file.parents), None)
    return str((file if file.suffix == ".onnx" else file.parent).relative_to(checkpoint)) if file else None


def _survey(paths: list[Path]) -> Survey:
    ordered = [Path(checkpoint.url) for checkpoint in in_training_order(Checkpoint.at(str(path)) for path in paths)]
    pattern = f"{glob.escape(str(paths[0].parent))}/{_pattern([path.name for path in paths])}"
    # A bare star would also take in whatever is put there later, such as the store.
    is_exact = set(find(pattern)) == set(map(str, paths)) and not pattern.endswith("/*")
    return Survey(ordered, pattern if is_exact else None)
