"""What a file's first records suggest: what kind of file it is, and which fields are which."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from posteval.core.preference.readers import NAMES as PAIR_NAMES
from posteval.core.rollouts.formats import FORMATS, UNKNOWN, Format
from posteval.core.rollouts.messages import text_of
from posteval.core.rollouts.reading import DERIVED, Reading
from posteval.core.rollouts.settings import Shards
from posteval.core.rollouts.shards import open_shard
from posteval.core.store import Source

# The names that each field goes by, likeliest first.
NAMES = {
    "completion": "completion completions output_text model_output response responses generation generations "
    "generated_text output outputs prediction predictions pred text solution",
    "ground_truth": "ground_truth gt gts gold gt_timestamp timestamp gt_answer gold_answer answer "
    "target label reference",
    "sample_id": "sample_id qid question_id prompt_id problem_id doc_id task_id",
    "prompt": "prompt question query problem instruction input sentence",
}


@dataclass
class Guess:
    format: Format
    fields: dict[str, str]
    """Those that the configuration must map."""
    unclear: dict[str, list[str]]
    """For a field that can't be told, the paths that it might be."""
    seen: dict[str, list[Any]] = field(repr=False)
    """Every path, with its values in the first records."""
    logged: list[str]
    """The writer's own scores."""

    @property
    def has_completions(self) -> bool:
        return self.unclear.get("completion") != []

    @property
    def has_pairs(self) -> bool:
        keys = {path.partition(".")[0].removesuffix("[]").lower() for path in self.seen}
        return all(keys.intersection(PAIR_NAMES[side]) for side in ("chosen", "rejected"))


def guess(source: Source, given: Mapping[str, str]) -> Guess:
    reading = Reading()
    settings = Shards.model_validate({"fields": given})
    batches = open_shard(source, settings, reading, check_cells=False)
    records = next((batch.records[:200] for batch in batches if batch.records), [])
    seen: dict[str, list[Any]] = {}
    for record in records[:50]:
        for path, value in _leaves({key: value for key, value in record.items() if not key.startswith(DERIVED)}):
            seen.setdefault(path, []).append(value)
    format = FORMATS.get(reading.format or "", UNKNOWN)
    found = Guess(format, dict(given), {}, seen, format.logged_rewards(records) if records else [])
    if format is UNKNOWN:
        known = {name for name in NAMES if name in seen}
        for name, aliases in NAMES.items():
            if name not in given and name not in known:
                taken = {*known, *found.fields.values()}
                _choose(found, name, aliases.split(), [path for path in seen if path not in taken])
        if not {"sample_id", "prompt"} & {*known, *found.fields} and "id" in seen:
            found.fields["sample_id"] = "id"
    return found


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and not (path and "role" in value):
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and value and all(isinstance(item, dict) and "role" not in item for item in value):
        for item in value:
            yield from _leaves(item, f"{path}[]")
    else:
        yield path, value


def _choose(found: Guess, name: str, aliases: list[str], paths: list[str]) -> None:
    if name == "completion":  # a number called `output` isn't one
        paths = [path for path in paths if any(isinstance(v, list) or text_of(v) for v in found.seen[path])]
    elif name != "ground_truth":  # an id within the list of rollouts numbers the rollouts
        paths = [path for path in paths if "[]" not in path]
    for alias in aliases:
        matches = [path for path in paths if path.rpartition(".")[2].lower() == alias]
        matches = [path for path in matches if "." not in path] or matches
        if len(matches) > 1:
            found.unclear[name] = matches
            return
        if matches:
            value = found.seen[matches[0]][0]
            is_several = name == "completion" and isinstance(value, list) and all(isinstance(v, str) for v in value)
            found.fields[name] = f"{matches[0]}[]" if is_several else matches[0]
            return
    if name == "completion":
        found.unclear[name] = []
