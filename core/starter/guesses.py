"""What a shard's first records suggest: which fields are which, and what could score them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from posteval.core.errors import BadRowError
from posteval.core.records import cell_value
from posteval.core.rewards.numeric import true_number
from posteval.core.rewards.options import BUILT_IN
from posteval.core.rewards.settings import SCORES_COLUMNS
from posteval.core.rewards.temporal import read_truths
from posteval.core.rollouts.formats import FORMATS, UNKNOWN
from posteval.core.rollouts.messages import text_of
from posteval.core.rollouts.reading import Reading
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
SCORE_NAMES = ("score", "reward", "correct", "is_correct", "acc")
_LATEX = re.compile(r"\\(?:boxed|[dt]?frac|sqrt|pi|left)(?![a-z])")


@dataclass
class Guess:
    format: str | None
    fields: dict[str, str]
    """Those that the configuration must map."""
    unclear: dict[str, list[str]]
    """For a field that can't be told, the paths that it might be."""
    seen: dict[str, list[Any]] = field(repr=False)
    """Every path, with its values in the first records."""
    rewards: list[dict[str, Any]] = field(default_factory=list)

    @property
    def has_completions(self) -> bool:
        return self.unclear.get("completion") != []


def guess(source: Source, given: Mapping[str, str]) -> Guess:
    reading = Reading()
    settings = Shards.model_validate({"fields": given})
    records = next((batch.records[:50] for batch in open_shard(source, settings, reading) if batch.records), [])
    seen: dict[str, list[Any]] = {}
    for record in records:
        for path, value in _leaves(record):
            seen.setdefault(path, []).append(value)
    format = FORMATS.get(reading.format or "", UNKNOWN)
    known = {name: path for name in NAMES for path in (name, *format.fields.get(name, ())[::-1]) if path in seen}
    found = Guess(reading.format, dict(given), {}, seen)
    for name, aliases in NAMES.items() if reading.format is None else ():
        if name not in given and name not in known:
            taken = {*known.values(), *found.fields.values()}
            _choose(found, name, aliases.split(), [path for path in seen if path not in taken])
    if "sample_id" not in known | found.fields and "prompt" not in known | found.fields and "id" in seen:
        found.fields["sample_id"] = "id"
    truths = seen.get((known | found.fields).get("ground_truth", ""), [])
    logged = [{"name": _reward_name(column), "column": column} for column in format.logged_rewards(records)]
    found.rewards = logged or _rewards_for(truths) or _scores_by_name(seen) or [_LENGTH]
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
            found.fields[name] = matches[0] + "[]" * is_several
            return
    if name == "completion":
        found.unclear[name] = []


def _rewards_for(truths: list[Any]) -> list[dict[str, Any]]:
    present = [truth for truth in truths if truth is not None]
    if not present:
        return []
    if all(isinstance(truth, list) or str(truth).startswith("[") for truth in present):
        try:
            read_truths(truths)
            return [{"name": use.partition(".")[2], "use": use} for use in BUILT_IN if use.startswith("temporal.")]
        except BadRowError:
            pass
    if all(_is_a_numeric_answer(str(truth)) for truth in present):
        return [{"name": "correct", "use": "math.numeric"}]
    is_maths = any(_LATEX.search(str(truth)) for truth in present)
    return [{"name": "correct", "use": "math.symbolic" if is_maths else "text.exact_match"}]


def _is_a_numeric_answer(truth: str) -> bool:
    """A number alone, or a worked solution that ends in one. "Apollo 11" is neither."""
    last_line = truth.strip().rpartition("\n")[2]
    is_bare = not any(character.isalpha() for character in last_line)
    return true_number(last_line) is not None and (is_bare or "\n" in truth.strip() or "\\boxed" in truth)


def _scores_by_name(seen: dict[str, list[Any]]) -> list[dict[str, Any]]:
    paths = [path for path in seen if path.rpartition(".")[2].lower() in SCORE_NAMES and _are_numbers(seen[path])]
    return [{"name": _reward_name(paths[0]), "column": paths[0]}] if paths else []


def _are_numbers(values: list[Any]) -> bool:
    numbers = [cell_value(value) if isinstance(value, str) else value for value in values]
    return all(number is None or isinstance(number, int | float) for number in numbers)


def _reward_name(column: str) -> str:
    name = column.rpartition("[].")[2].removeprefix("scores.")
    return f"logged_{name}" if name in SCORES_COLUMNS else name


_LENGTH = {"name": "length", "use": "text.length", "weight": 0.0}
