"""One shard, from its own records to the rollouts table's columns."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import pyarrow as pa

from posteval.core.config.inputs import Shards
from posteval.core.errors import InputError, suggest
from posteval.core.records import BadRow, Batch, Record, cell_value, format_suffix, read_records
from posteval.core.rollouts.formats import FORMATS, UNKNOWN, recognise, text_of
from posteval.core.rollouts.inspect_logs import is_inspect_log, read_eval, read_log
from posteval.core.rollouts.paths import ABSENT, explode, lists_in, pick, spelled_as
from posteval.core.rollouts.table import SCHEMA, SHADOWED, encode
from posteval.core.store import Source


@dataclass
class Reading:
    """What reading one shard showed."""

    format: str | None = None
    fields: dict[str, str] = field(default_factory=dict)
    """The path that each of the schema's columns came from."""
    rollouts: int = 0
    """Those dropped for `parse_failed` too."""
    rejects: list[BadRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def open_shard(source: Source, settings: Shards, reading: Reading) -> Iterator[Batch]:
    """A shard's records, reshaped as its format asks. Sets `reading.format`."""
    if format_suffix(source.name) == ".eval":
        batches = read_eval(source, reading.notes)
    else:
        layouts = (settings.fields, *(known.fields for known in FORMATS.values()))
        expect = {path for fields in layouts for _, path in fields if path} | {"score", "advantage"}
        batches = read_records(source, expect=expect | {settings.join.on} if settings.join else expect, keep_bad=True)
    head = []
    for batch in batches:
        head.append(batch)
        if batch.records:
            break
    else:
        return iter(head)
    if is_inspect_log(first := batch.records[0]):
        reading.format = "inspect"
        return read_log(source, first, first.get("samples") or [], reading.notes)
    reading.format = recognise(first) if settings.format == "auto" else settings.format
    return FORMATS.get(reading.format or "", UNKNOWN).adapt(chain(head, batches), settings, reading.notes)


def read_shard(source: Source, settings: Shards, joined: dict[str, Record], reading: Reading) -> Iterator[pa.Table]:
    """A shard's rollouts, a bounded part at a time. Column types may differ from one part to the next."""
    lists = max((lists_in(path) for _, path in settings.fields if path), key=len, default=[])
    for batch in open_shard(source, settings, reading):
        if settings.join:
            batch = _join(batch, settings.join.on, joined)
        if lists:
            batch = _explode(batch, lists)
        if batch.records and not reading.fields:
            reading.fields = _fields(batch, settings, reading.format)
        batch, columns = _known_columns(batch, reading.fields)
        if batch.bad and (settings.on_bad_rows == "fail" or not (batch.records or reading.rollouts)):
            bad = min(batch.bad, key=lambda row: row.number)
            skip = ' Or set `on_bad_rows = "skip"`.' * (settings.on_bad_rows == "fail")
            raise InputError(f"{batch.url}, {batch.unit} {bad.number}: {bad.reason}{skip}")
        reading.rejects += batch.bad
        if batch.records:
            table = _table(source.name, reading.rollouts, batch, columns, set(reading.fields.values()))
            reading.rollouts += len(table)
            yield table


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
                raise InputError(f"{batch.where(index)}: {on} {key!r} came before, with other values. Keep one.")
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
    return _rejecting(replace(batch, records=records), problems)


def _explode(batch: Batch, lists: list[str]) -> Batch:
    numbers: list[int] = []
    records: list[Record] = []
    for number, record in zip(batch.numbers, batch.records, strict=True):
        try:
            rows = explode(record, lists)
        except KeyError as error:
            reason = f"no list at {error.args[0]!r}. {suggest(error.args[0], record)}"
            batch.bad.append(BadRow(number, reason, _written(record)))
        else:
            numbers += [number] * len(rows)
            records += rows
    return replace(batch, numbers=numbers, records=records)


def _fields(batch: Batch, settings: Shards, format: str | None) -> dict[str, str]:
    """The paths that this file really has: the configured ones must be there, the format's own may be."""
    keys = _keys(batch.records)
    fields = {}
    for name, default in FORMATS.get(format or "", UNKNOWN).fields:
        given = getattr(settings.fields, name)
        paths = (spelled_as(path, keys) for path in ([given] if given else [default, name]))
        if path := next((p for p in paths if any(v is not ABSENT for v in pick(batch.records, p))), None):
            fields[name] = path
        elif given:
            raise InputError(
                f"{batch.where(0)} has no field {given!r} (`shards.fields.{name}`). {suggest(given, keys)}"
            )
        elif name == "completion":
            raise InputError(
                f"{batch.where(0)}: can't tell which field is the completion. Name it under [shards], as in "
                f'`fields = {{ completion = "text" }}`. {suggest("output_text", keys)}'
            )
    return fields


def _known_columns(batch: Batch, fields: dict[str, str]) -> tuple[Batch, dict[str, list[Any]]]:
    """The schema's columns, and the batch less the rows that can't fill them."""
    columns = {name: pick(batch.records, path) for name, path in fields.items()}
    problems: dict[int, str] = {}
    for name, values in columns.items():
        usual, convert, needed = _CONVERSIONS[name]
        if set(map(type, values)) <= usual:
            continue
        for index, value in enumerate(values):
            values[index] = convert(value)
            if values[index] is ABSENT:
                has = f"no field {fields[name]!r}" if value is ABSENT else f"{fields[name]!r} is {_written(value)[:60]}"
                problems.setdefault(index, f"{has}. Give the row {needed}.")
    if problems:
        columns = {name: [v for i, v in enumerate(values) if i not in problems] for name, values in columns.items()}
    return _rejecting(batch, problems), columns


def _table(shard: str, first: int, batch: Batch, columns: dict[str, list[Any]], used: set[str]) -> pa.Table:
    count = len(batch.records)
    columns = {name: [None] * count for name in SCHEMA.names} | columns
    columns |= {"shard": [shard] * count, "position": list(range(first, first + count)), "line": list(batch.numbers)}
    if columns["sample_id"][0] is None:
        columns["sample_id"] = _made_up_ids(columns)
    for key in _keys(batch.records):
        if key not in used:
            values = [record.get(key) for record in batch.records]
            columns[SHADOWED + key if key in SCHEMA.names else key] = _typed(values) if batch.untyped else values
    encoded = [encode(name, values) for name, values in columns.items()]
    return pa.table([array for _, array in encoded], schema=pa.schema(field for field, _ in encoded))


def _made_up_ids(columns: dict[str, list[Any]]) -> list[str]:
    """A hash of the prompt and its truth (one text may be asked of many images); with no prompt, of the place."""
    places = zip(columns["shard"], columns["line"], strict=True)
    return [
        hashlib.sha256(_written([place if prompt is None else prompt, truth]).encode()).hexdigest()[:16]
        for place, prompt, truth in zip(places, columns["prompt"], columns["ground_truth"], strict=True)
    ]


def _typed(cells: list[Any]) -> list[Any]:
    values = [cell_value(cell) if isinstance(cell, str) else cell for cell in cells]
    return cells if str in set(map(type, values)) else values


def _keys(records: list[Record]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(records)))


def _rejecting(batch: Batch, problems: dict[int, str]) -> Batch:
    if not problems:
        return batch
    kept = [index for index in range(len(batch.records)) if index not in problems]
    bad = [BadRow(batch.numbers[i], reason, _written(batch.records[i])) for i, reason in problems.items()]
    numbers, records = [batch.numbers[i] for i in kept], [batch.records[i] for i in kept]
    return replace(batch, numbers=numbers, records=records, bad=batch.bad + bad)


def _written(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)


def as_id(value: Any) -> Any:
    """7, 7.0 and "7" are one id: a column with a gap turns to floats in pandas."""
    if value is ABSENT or value is None or value != value or value == "":
        return ABSENT
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else _written(value)


def _as_completion(value: Any) -> Any:
    if value is ABSENT or isinstance(value, bool):
        return ABSENT
    text = "" if value != value else text_of(value)
    if text is None and isinstance(value, list | int | float):  # a number, or a list of intervals, is an answer too
        return ABSENT if isinstance(value, list) and any(isinstance(v, str | dict) for v in value) else _written(value)
    return ABSENT if text is None else text


def _as_flag(value: Any) -> Any:
    value = cell_value(value) if isinstance(value, str) else value
    return None if value is ABSENT or value is None else bool(value) if value in (0, 1) else ABSENT


# Per column: the types that need no look, how to convert the rest (to ABSENT where it can't be), and what is needed.
_CONVERSIONS: dict[str, tuple[set[type], Any, str]] = {
    "sample_id": ({str}, as_id, "an id"),
    "prompt": ({str, list}, lambda value: value, "a prompt"),
    "completion": ({str}, _as_completion, "one completion; for a list of them, end the path with []"),
    "ground_truth": ({str, list, int, type(None)}, lambda v: None if v != v else v, "a ground truth, or null"),
    "parse_failed": ({bool}, _as_flag, "true or false"),
}
