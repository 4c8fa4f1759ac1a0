"""One shard, from its own records to the rollouts table's columns."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import Any

import pyarrow as pa

from posteval.core.errors import InputError, suggest
from posteval.core.records import BadRow, Batch, Record, cell_value, format_suffix, read_records
from posteval.core.rollouts.cells import with_plain_cells
from posteval.core.rollouts.fields import Columns, as_id, find_fields, own_columns, rejecting, written
from posteval.core.rollouts.formats import FIELD_NAMES, FORMATS, UNKNOWN, recognise
from posteval.core.rollouts.paths import ABSENT, explode, in_another_case, lists_in, pick
from posteval.core.rollouts.reading import DERIVED, GROUP, Reading
from posteval.core.rollouts.regular import open_regular, regular_table
from posteval.core.rollouts.settings import Shards
from posteval.core.rollouts.table import as_table, column_for
from posteval.core.rollouts.writers.inspect import read_eval
from posteval.core.store import Source


def open_shard(source: Source, settings: Shards, reading: Reading, *, check_cells: bool = True) -> Iterator[Batch]:
    """A shard's records, reshaped as its format asks. Sets `reading.format`.

    A CSV file's cells can be checked only once `settings` says which fields hold text.
    """
    if format_suffix(source.name) == ".eval":
        reading.format = "inspect"
        return read_eval(source, reading)
    expect = FIELD_NAMES | {path for _, path in settings.fields if path}
    batches = read_records(source, expect=expect | {settings.join.on} if settings.join else expect, keep_bad=True)
    batches = _noting(batches, reading)
    head = []
    for batch in batches:
        head.append(batch)
        if batch.records:
            break
    else:
        return iter(head)
    format = recognise(batch.records[0], settings)
    reading.format = None if format is UNKNOWN else format.name
    batches = chain(head, batches)
    if check_cells:
        batches = with_plain_cells(batches, settings.fields, format)
    if format is not UNKNOWN and (spelled := in_another_case(batch.records[0], expect)):
        batches = (
            replace(b, records=[{spelled.get(k, k): v for k, v in r.items()} for r in b.records]) for b in batches
        )
    return format.read(batches, settings, reading)


def _noting(batches: Iterator[Batch], reading: Reading) -> Iterator[Batch]:
    for batch in batches:
        reading.notes += batch.notes
        yield batch


def read_shard(
    source: Source, settings: Shards, joined: dict[str, Record], reading: Reading, threads: int = 1
) -> Iterator[pa.Table]:
    """A shard's rollouts, a bounded part at a time. Column types may differ from one part to the next."""
    if not (regular := open_regular(source, settings, threads)):
        yield from _by_row(open_shard(source, settings, reading), source, settings, joined, reading)
        return
    reading.format, reading.fields = regular.format, regular.fields
    for block, parsed in regular.blocks:
        table = parsed and regular_table(block, parsed, reading.fields, settings.fields, source.name, reading.rollouts)
        if table:
            reading.rollouts += len(table)
            yield table
        else:
            yield from _by_row([block.by_row()], source, settings, joined, reading)


def _by_row(
    batches: Iterable[Batch], source: Source, settings: Shards, joined: dict[str, Record], reading: Reading
) -> Iterator[pa.Table]:
    lists = max((lists_in(path) for _, path in settings.fields if path), key=len, default=[])
    groups = _TrainersGroups()
    for batch in batches:
        if settings.join:
            batch = _join(batch, settings.join.on, joined)
        if lists:
            batch = _explode(batch, lists)
        keys = list(dict.fromkeys(chain.from_iterable(batch.records)))
        if batch.records:
            format = FORMATS.get(reading.format or "", UNKNOWN)
            reading.fields = reading.fields or find_fields(batch, keys, settings.fields, format)
            batch, columns = own_columns(batch, keys, reading.fields, settings.fields)
        if batch.bad and (settings.on_bad_rows == "fail" or not (batch.records or reading.rollouts)):
            bad = min(batch.bad, key=lambda row: row.number)
            skip = ' Or set `on_bad_rows = "skip"`.' if settings.on_bad_rows == "fail" else ""
            raise InputError(f"{batch.url}, {batch.unit} {bad.number}: {bad.reason}{skip}")
        reading.rejects += batch.bad
        if count := len(batch.records):
            positions = list(range(reading.rollouts, reading.rollouts + count))
            columns |= {"shard": [source.name] * count, "position": positions, "line": list(batch.numbers)}
            if "sample_id" not in columns:
                columns["sample_id"] = _hashed_ids(columns)
            if GROUP in keys and not settings.fields.sample_id:
                columns["sample_id"] = groups.ids(columns, [record.get(GROUP) for record in batch.records])
            others = [key for key in keys if key not in reading.fields.values() and not key.startswith(DERIVED)]
            reading.rollouts += count
            yield as_table(columns | _other_columns(batch, others), count)
    if groups.repeats:
        reading.notes.append(
            f"{groups.repeats} of the trainer's groups have the same prompt as another group in their step, which "
            "happens when images are left out of the log. They count as separate prompts. To pool them, set "
            "`fields.sample_id` to the prompt's field."
        )


class _TrainersGroups:
    """Ids that follow the trainer's groups, and still pair across checkpoints, which the trainer's own would not.

    A group takes the id of its first row's prompt. Later groups of that prompt in the same step add #2, #3 and so on.
    """

    def __init__(self) -> None:
        self.named: dict[tuple[int | None, str], str] = {}
        self.counts: dict[tuple[int | None, str], int] = {}
        self.repeats = 0

    def ids(self, columns: Columns, groups: list[Any]) -> list[str]:
        steps = columns.get("step") or [None] * len(groups)
        rows = zip(steps, groups, columns["sample_id"], strict=True)
        return [prompt if group is None else self._id(step, str(group), prompt) for step, group, prompt in rows]

    def _id(self, step: int | None, group: str, prompt: str) -> str:
        if (step, group) not in self.named:
            count = self.counts[step, prompt] = self.counts.get((step, prompt), 0) + 1
            self.named[step, group] = prompt if count == 1 else f"{prompt}#{count}"
            self.repeats += count > 1
        return self.named[step, group]


def read_join(source: Source, on: str) -> dict[str, Record]:
    """The records of the file that `join` names, by their key."""
    joined: dict[str, Record] = {}
    for batch in read_records(source, expect=[on]):
        keys = pick(batch.records, on)
        if len(keys) == 1 and keys[0] is ABSENT and not batch.untyped:  # one mapping, from key to fields or to answer
            return {k: v if isinstance(v, dict) else {"ground_truth": v} for k, v in batch.records[0].items()}
        for index, (key, record) in enumerate(zip(keys, batch.records, strict=True)):
            if key is ABSENT or key is None:
                raise InputError(f"{batch.where(index)} has no {on!r} to join on. {suggest(on, record)}")
            if joined.setdefault(as_id(key), record) != record:
                raise InputError(f"{batch.where(index)}: {on} {key!r} occurs twice, with different values. Keep one.")
    return joined


def _join(batch: Batch, on: str, joined: dict[str, Record]) -> Batch:
    keys = pick(batch.records, on)
    others = [None if key is ABSENT else joined.get(as_id(key)) for key in keys]
    problems = {
        index: f"no {on!r} to join on." if key is ABSENT else f"{on} {key!r} is not in the file that `join` names."
        for index, (key, other) in enumerate(zip(keys, others, strict=True))
        if other is None
    }
    records = [{**(other or {}), **record} for other, record in zip(others, batch.records, strict=True)]
    return rejecting(replace(batch, records=records), problems)


def _explode(batch: Batch, lists: list[str]) -> Batch:
    numbers: list[int] = []
    records: list[Record] = []
    for number, record in zip(batch.numbers, batch.records, strict=True):
        try:
            rows = explode(record, lists)
        except KeyError as error:
            reason = f"no list at {error.args[0]!r}. {suggest(error.args[0], record)}"
            batch.bad.append(BadRow(number, reason, written(record)))
        else:
            numbers += [number] * len(rows)
            records += rows
    return replace(batch, numbers=numbers, records=records)


def _other_columns(batch: Batch, keys: list[str]) -> Columns:
    columns = {column_for(key): [r.get(key) for r in batch.records] for key in keys}
    return {name: _typed(cells) for name, cells in columns.items()} if batch.untyped else columns


def _hashed_ids(columns: Columns) -> list[str]:
    """A hash of the prompt and its truth (one text may be asked of many images); with no prompt, of the place."""
    places, nothing = zip(columns["shard"], columns["line"], strict=True), [None] * len(columns["line"])
    rows = zip(places, columns.get("prompt", nothing), columns.get("ground_truth", nothing), strict=True)
    # A group's rollouts share their prompt. Only text is remembered, since 1, 1.0 and true are equal as keys.
    remembered = lru_cache(maxsize=256)(id_of_prompt)
    return [
        remembered(prompt, truth)
        if isinstance(prompt, str) and isinstance(truth, str | None)
        else id_of_prompt(place if prompt is None else prompt, truth)
        for place, prompt, truth in rows
    ]


def id_of_prompt(prompt: Any, truth: Any) -> str:
    return hashlib.sha256(written([prompt, truth]).encode()).hexdigest()[:16]


def _typed(cells: list[Any]) -> list[Any]:
    values = [cell_value(cell) if isinstance(cell, str) else cell for cell in cells]
    return cells if str in set(map(type, values)) else values
