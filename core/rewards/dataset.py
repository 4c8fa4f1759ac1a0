"""[data]: the training dataset's columns, joined to the rollouts by their prompts.

The result is a rollouts table of its own, with the same rows in the same order. Rewards read it in place of the
original, so nothing else is made again when the dataset changes.
"""

import re
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from posteval.core.arrays import Flags, Ints
from posteval.core.errors import InputError, suggest
from posteval.core.records import Batch, Record, cell_value, parse_json, read_records
from posteval.core.rewards.matching import PromptIndex, plain_question
from posteval.core.rollouts.columns import input_columns
from posteval.core.rollouts.paths import ABSENT, dig, spelled_as
from posteval.core.rollouts.table import ROLLOUTS, TEXT, batches, column_for, encode, values, with_known_types
from posteval.core.store import Artifact, Draft, Source

PROMPT_FIELDS = ("prompt", "messages", "conversations", "question", "problem", "query", "instruction", "input")
TRUTH_FIELDS = ("reward_model.ground_truth", "ground_truth", "answer", "solution", "target", "label", "gt", "gold")
MEDIA_FIELDS = {"image", "images", "video", "videos", "audio", "audios"}

UNMATCHED, DATASET_PROMPT = "data.unmatched", "data.prompt"
"""The joined table's own columns: why a row has no dataset row, and the prompt as the dataset has it."""
NO_ROW, DIFFERENT_ANSWERS = "no row", "different answers"

_ID_FIELD = re.compile(r"(?i)(.*[_.])?(id|idx|index|uid|uuid)")
_reading = threading.Lock()


def find_prompt_field(record: Record) -> str | None:
    return _first_field(record, PROMPT_FIELDS)


def find_ground_truth_field(record: Record) -> str | None:
    return _first_field(record, TRUTH_FIELDS)


@dataclass(frozen=True)
class Dataset:
    records: list[Record]
    prompts: list[Any]
    truths: list[Any]
    truth_field: str | None
    """None where no file has a ground truth."""
    prompt_field: str | None
    lines: list[int]
    """Each record's line or row in its file."""
    has_media: bool
    """Whether any record had images, audio or video, which are left out."""

    @cached_property
    def index(self) -> PromptIndex:
        return PromptIndex(self.prompts)

    def match(self, prompts: Sequence[Any], truths: Sequence[Any] | None = None) -> list[int | str]:
        """Each logged prompt's row, or else NO_ROW or DIFFERENT_ANSWERS. The log's own `truths` choose among rows
        that ask the same question, as of different images."""
        found: list[int | str] = []
        for place, rows in enumerate(self.index.match(prompts)):
            if truths is not None and len(rows) > 1:
                rows = [row for row in rows if str(self.truths[row]) == str(truths[place])] or rows
            is_settled = all(self._answer(row) == self._answer(rows[0]) for row in rows[1:])
            found.append(NO_ROW if not rows else rows[0] if is_settled else DIFFERENT_ANSWERS)
        return found

    def _answer(self, row: int) -> Any:
        """Without a ground truth, any column may be what a reward checks against."""
        if self.truths[row] is not None:
            return self.truths[row]
        return {name: value for name, value in self.records[row].items() if not _ID_FIELD.fullmatch(name)}


def read_dataset(
    files: Sequence[Source], prompt: str | None = None, ground_truth: str | None = None, *, section: str = "data"
) -> Dataset:
    """`prompt` and `ground_truth` name fields, under `section` of the configuration. Those not named are found in
    each file by their usual names."""
    records: list[Record] = []
    prompts: list[Any] = []
    truths: list[Any] = []
    lines: list[int] = []
    truth_field, asked, has_media = None, None, False
    for file in files:
        fields = None
        for batch in read_records(file, expect=[*filter(None, (prompt, ground_truth)), *PROMPT_FIELDS, *TRUTH_FIELDS]):
            rows = [_typed(record) for record in batch.records] if batch.untyped else batch.records
            if not rows:
                continue
            if fields is None:  # a row may leave a field out
                fields = _fields(batch, {k: v for row in rows for k, v in row.items()}, prompt, ground_truth, section)
            asked, answered = fields
            truth_field = truth_field or answered
            prompts += (_value(row, asked) for row in rows)
            truths += (_value(row, answered) for row in rows)
            records += ({k: v for k, v in row.items() if k not in MEDIA_FIELDS} for row in rows)
            lines += batch.numbers
            has_media = has_media or any(row.get(name) for row in rows for name in MEDIA_FIELDS & row.keys())
        if fields is None:
            raise InputError(f"{file.url} holds no records. Name a file that has a prompt in each row.")
    return Dataset(records, prompts, truths, truth_field, asked, lines, has_media)


_kept_dataset = lru_cache(maxsize=1)(read_dataset)  # every checkpoint of a run is joined to the same one


def join_dataset(
    rollouts: Artifact, files: tuple[Source, ...], prompt: str | None, ground_truth: str | None, out: Draft
) -> None:
    # TRL logs no column of the dataset. Its `solution` is what a reward function made of the dataset's.
    own = {} if rollouts.facts.get("format") == "trl" else input_columns(rollouts)
    has_truth = "ground_truth" in own.values()
    prompts, truths, index = _distinct_prompts(rollouts)
    with _reading:
        dataset = _kept_dataset(files, prompt, ground_truth)
        found = dataset.match(prompts, truths if has_truth else None)

    def of_prompts(column: Sequence[Any]) -> list[Any]:
        return [None if isinstance(row, str) else column[row] for row in found]

    records = of_prompts(dataset.records)
    names = dict.fromkeys(name for record in (dataset.records[0], *records) for name in record or ())
    names = {name: None for name in names if name not in own and name not in ("prompt", "completion", "ground_truth")}
    columns = {column_for(name): [record and record.get(name) for record in records] for name in names}
    fields = dict(rollouts.facts.get("fields", {}))
    if dataset.truth_field and not has_truth:
        names["ground_truth"], fields["ground_truth"] = None, dataset.truth_field
        columns["ground_truth"] = of_prompts(dataset.truths)
    columns[DATASET_PROMPT] = [p if isinstance(p, list) else None for p in of_prompts(dataset.prompts)]
    columns[UNMATCHED] = [row if isinstance(row, str) else None for row in found]
    _write_joined(rollouts, index, columns, out)

    counts = Counter(columns[UNMATCHED])
    example = next((prompts[place] for place, row in enumerate(found) if row == NO_ROW), None)
    out.facts.update(rollouts.facts, fields=fields, from_data=list(names))
    out.facts["data"] = {
        "prompts": len(found),
        "no_row": counts[NO_ROW],
        "different_answers": counts[DIFFERENT_ANSWERS],
        "files": [file.name for file in files],
        "example": None if example is None else plain_question(example)[-200:],
    }


def unmatched_rows(rollouts: Artifact, needs: Sequence[str]) -> Flags:
    """The rows that lack one of these fields, because it comes from a dataset in which they have no row."""
    if set(needs).isdisjoint(rollouts.facts.get("from_data", ())):
        return np.zeros(rollouts.manifest.rows[ROLLOUTS], bool)
    return rollouts.table(ROLLOUTS, [UNMATCHED])[UNMATCHED].is_valid().to_numpy()


def _distinct_prompts(rollouts: Artifact) -> tuple[list[Any], list[Any], Ints]:
    """Each distinct prompt with its ground truth, and each row's place among them. Not by id, as ids may collide."""
    places: dict[tuple[Any, Any], int] = {}
    prompts: list[Any] = []
    truths: list[Any] = []
    index: list[int] = []
    for table in batches(rollouts, ["prompt", "ground_truth"]):
        firsts = []
        for row, key in enumerate(zip(table["prompt"].to_pylist(), table["ground_truth"].to_pylist(), strict=True)):
            if key not in places:
                places[key] = len(places)
                firsts.append(row)
            index.append(places[key])
        new = table.take(pa.array(firsts, pa.int64()))
        prompts += values(new, "prompt")
        truths += values(new, "ground_truth")
    return prompts, truths, np.array(index)


def _write_joined(rollouts: Artifact, index: Ints, by_prompt: dict[str, list[Any]], out: Draft) -> None:
    encoded = [encode(name, column) for name, column in by_prompt.items()]
    encoded = [(f.with_type(TEXT), a.cast(TEXT)) if f.type == pa.null() else (f, a) for f, a in encoded]
    kept = [field for field in next(batches(rollouts)).schema if field.name not in by_prompt]
    schema, start = with_known_types(pa.schema([*kept, *(field for field, _ in encoded)])), 0
    with pq.ParquetWriter(out.path(ROLLOUTS), schema, write_statistics=False, compression="lz4") as writer:
        for table in batches(rollouts, [field.name for field in kept]):
            rows = index[start : (start := start + len(table))]
            writer.write_table(pa.table([*table.columns, *(array.take(rows) for _, array in encoded)], schema=schema))


def _fields(
    batch: Batch, record: Record, prompt: str | None, ground_truth: str | None, section: str
) -> tuple[str, str | None]:
    named = {}
    for setting, path in (("prompt", prompt), ("ground_truth", ground_truth)):
        named[setting] = path and _first_field(record, [path])
        if path and not named[setting]:
            raise InputError(f"{batch.where(0)} has no field {path!r} (`{section}.{setting}`). {suggest(path, record)}")
    if not (asked := named["prompt"] or find_prompt_field(record)):
        raise InputError(
            f"{batch.where(0)}: can't tell which field is the prompt. Name it under [{section}], as in "
            f'`prompt = "question"`. The fields are {", ".join(record)}.'
        )
    return asked, named["ground_truth"] or find_ground_truth_field(record)


def _first_field(record: Record, paths: Sequence[str]) -> str | None:
    return next((p for p in (spelled_as(path, record) for path in paths) if dig(record, p) is not ABSENT), None)


def _value(record: Record, path: str | None) -> Any:
    value = dig(record, path) if path else None
    return None if value is ABSENT or value != value else value


def _typed(record: Record) -> Record:
    """A CSV row's messages, mappings and numbers. An answer stays text, which is what most functions compare."""

    def typed(name: str, cell: str | None) -> Any:
        if cell and cell.lstrip().startswith(("[{", "{")):
            try:
                return parse_json(cell.encode())
            except ValueError:
                return cell
        return cell if name in PROMPT_FIELDS or name in TRUTH_FIELDS else cell_value(cell)

    return {name: typed(name, cell) for name, cell in record.items()}
