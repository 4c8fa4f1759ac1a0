"""The rollouts table: one row per rollout, in input order, whoever wrote the files.

Every other field of the input follows these columns under its own name. A column whose values aren't all
text, all numbers or all booleans (a list, a mapping, a mixture) holds JSON, and its field's metadata says so.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from cachetools import LRUCache, cached
from pydantic_core import from_json, to_json

from posteval.core.arrays import Groups, Ints
from posteval.core.rollouts.details import fitting
from posteval.core.rollouts.messages import written_by_model
from posteval.core.store import Artifact, Draft

ROLLOUTS = "rollouts.parquet"
TEXT = pa.large_string()
SCHEMA = pa.schema(
    [
        ("sample_id", TEXT),  # the prompt's id, and so the group's
        ("rollout", pa.int64()),  # counts a prompt's rows, across shards
        ("shard", TEXT),  # the file's name
        ("position", pa.int64()),  # counts the rollouts in that file, dropped ones too
        ("line", pa.int64()),  # the line, row or record of that file, from 1
        ("prompt", TEXT),
        ("completion", TEXT),
        ("ground_truth", TEXT),
        ("parse_failed", pa.bool_()),
    ]
)
"""The columns that every table has had, from the first release on."""

_JSON = {b"encoding": b"json"}
DETAILS = pa.schema(
    [
        pa.field("turns", TEXT, metadata=_JSON),  # every message after the prompt; null for one plain turn
        ("decoded", TEXT),  # the text that verl's reward functions got; null where that is the completion
        ("step", pa.int64()),
        ("finish_reason", TEXT),  # "length" where the completion was cut off
        ("completion_tokens", pa.int64()),
        ("error", TEXT),  # the rollout failed
    ]
)
"""Null where the input doesn't say. Older tables lack these, so read them through `read_columns` or `batches`."""
COLUMNS = pa.unify_schemas([SCHEMA, DETAILS])
HAS_DETAILS = {b"posteval.details": b"1"}
"""A table's metadata. Without it, a column named as one of DETAILS is a field of the input."""

SHADOWED = "input."
"""Goes before the name of an input's field that one of the schema's columns has taken."""

_FEW_ROWS, _MOST_NUMBERS = 2048, 16
_SHORT = ("sample_id", "rollout", "parse_failed", "step", "finish_reason", "completion_tokens", "error")


def column_for(field: str) -> str:
    """The column that holds an input's field."""
    return SHADOWED + field if field in COLUMNS.names else field


def json_field(name: str) -> pa.Field:
    return pa.field(name, TEXT, metadata=_JSON)


def is_json(field: pa.Field) -> bool:
    return field.metadata == _JSON


def encode(name: str, values: Sequence[Any]) -> tuple[pa.Field, pa.Array]:
    """Python values as a column of the narrowest type that loses nothing."""
    kinds = set(map(type, values)) - {type(None)}
    if float in kinds:  # NaN is how pandas writes a gap, in a column of any type
        values = [None if value != value else value for value in values]
        kinds = set(map(type, values)) - {type(None)}
    if not kinds:
        return pa.field(name, pa.null()), pa.nulls(len(values))
    for allowed, kind in (
        ({str}, TEXT),
        ({bool}, pa.bool_()),
        ({int}, pa.int64()),
        ({int, float}, pa.float64()),
    ):
        # A reward function may compare str(ground_truth), where 72 and 72.0 differ.
        if kinds <= allowed and not (name == "ground_truth" and len(kinds) > 1):
            try:
                return pa.field(name, kind), pa.array(values, kind)
            except (OverflowError, pa.ArrowInvalid):
                break
    return json_field(name), as_json(values)


def as_json(values: Sequence[Any]) -> pa.Array:
    encoded = [None if value is None else to_json(value, bytes_mode="base64", fallback=str) for value in values]
    return pa.array(encoded, pa.large_binary()).view(TEXT)


def values(rows: pa.Table | pa.RecordBatch, name: str) -> list[Any]:
    """A column as the Python values that the input held."""
    stored = rows.column(name).to_pylist()
    if not is_json(rows.schema.field(name)):
        return stored
    return from_json("[" + ",".join("null" if text is None else text for text in stored) + "]")


def where(rows: pa.Table, index: int) -> str:
    """A row's place, for a message."""
    shard, line = rows["shard"][index].as_py(), rows["line"][index].as_py()
    return f"{shard}, row {line}" if line else f"sample {rows['sample_id'][index].as_py()!r}"


def column_names(rollouts: Artifact) -> list[str]:
    """The columns that `read_columns` and `batches` give."""
    return list(_outline(rollouts).stored)


def read_columns(rollouts: Artifact, columns: Sequence[str] | None = None) -> pa.Table:
    """Columns of the table, whichever release wrote it: those of DETAILS that it lacks are null."""
    outline = _outline(rollouts)
    stored = outline.stored if columns is None else {n: outline.stored[n] for n in columns if n in outline.stored}
    if outline.short is not None and stored.keys() <= set(outline.short.column_names):
        return outline.short.select(list(stored))
    with pq.ParquetFile(rollouts.path(ROLLOUTS)) as file:
        table = file.read(list(filter(None, stored.values())), use_threads=outline.short is None)
        return _as_named(table, stored, file.metadata.num_rows)


@dataclass(frozen=True)
class _Outline:
    """What the jobs that score a table ask of it again and again. Opening a small one costs more than reading it."""

    stored: dict[str, str | None]
    short: pa.Table | None
    """Of a small table, the columns that hold no prompt, completion or other long text."""

    def size(self) -> int:
        """Roughly, in bytes."""
        return 1000 * len(self.stored) + (self.short.get_total_buffer_size() if self.short else 0)


def _outline(rollouts: Artifact) -> _Outline:
    path = rollouts.path(ROLLOUTS)
    return _read_outline(path, path.stat().st_ctime_ns, rollouts.manifest.created)


# Limited by bytes, not by entries. A backfill reads every checkpoint once for each kind of job, so the cache helps
# only if it holds all of them.
@cached(LRUCache(128 << 20, getsizeof=_Outline.size), lock=Lock())
def _read_outline(path: Path, *version: object) -> _Outline:
    with pq.ParquetFile(path) as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows
        if rows > _FEW_ROWS:
            return _Outline(_stored_names(schema), None)
        numbers = [field.name for field in schema if pa.types.is_floating(field.type)]
        short = _stored_names(schema, [*_SHORT, *numbers[:_MOST_NUMBERS]])
        table = file.read(list(filter(None, short.values())), use_threads=False)
        return _Outline(_stored_names(schema), _as_named(table, short, rows))


def batches(rollouts: Artifact, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
    """The same in order, a bounded part at a time."""
    with pq.ParquetFile(rollouts.path(ROLLOUTS)) as file:
        stored = _stored_names(file.schema_arrow, columns)
        for group in range(file.num_row_groups):
            table = file.read_row_group(group, list(filter(None, stored.values())), use_threads=False)
            yield _as_named(table, stored, file.metadata.row_group(group).num_rows)


def rows_at(file: pq.ParquetFile, rows: Ints, columns: Sequence[str] | None = None) -> pa.Table:
    """One or more rows, in ascending order. Only the row groups that hold one are read, and one at a time."""
    stored, taken, end = _stored_names(file.schema_arrow, columns), [], 0
    for group in range(file.num_row_groups):
        start, end = end, end + file.metadata.row_group(group).num_rows
        if len(within := rows[(rows >= start) & (rows < end)]):
            table = file.read_row_group(group, list(filter(None, stored.values())), use_threads=False)
            taken.append(table.take(within - start))
    return _as_named(pa.concat_tables(taken), stored, len(rows))


def _stored_names(schema: pa.Schema, columns: Sequence[str] | None = None) -> dict[str, str | None]:
    """For each column, its name in the file, or None where the file lacks it."""
    stored: dict[str, str | None] = {name: name for name in schema.names}
    if not HAS_DETAILS.items() <= (schema.metadata or {}).items():
        stored = {SHADOWED + name if name in DETAILS.names else name: name for name in stored}
        stored |= dict.fromkeys(DETAILS.names)
    return stored if columns is None else {name: stored[name] for name in columns if name in stored}


def _as_named(table: pa.Table, stored: Mapping[str, str | None], rows: int) -> pa.Table:
    fields = [table.field(old).with_name(name) if old else DETAILS.field(name) for name, old in stored.items()]
    arrays = [
        table[old] if old else pa.nulls(rows, field.type) for old, field in zip(stored.values(), fields, strict=True)
    ]
    return pa.table(arrays, schema=pa.schema(fields))


def as_table(columns: Mapping[str, Sequence[Any]], count: int) -> pa.Table:
    """Python values in the table's layout. Those of its own columns that aren't given are null."""
    return table_of_columns({name: encode(name, column) for name, column in columns.items()}, count)


def table_of_columns(columns: Mapping[str, tuple[pa.Field, pa.Array]], count: int) -> pa.Table:
    """The same for columns that `encode` has made."""
    absent = pa.nulls(count)
    names = dict.fromkeys([*COLUMNS.names, *columns])
    encoded = [columns.get(name) or (pa.field(name, absent.type), absent) for name in names]
    return pa.table([array for _, array in encoded], schema=pa.schema(field for field, _ in encoded))


def write_rollouts(out: Draft, columns: Mapping[str, Sequence[Any]]) -> None:
    """Write synthetic rollouts (an archetype, a preference pair), so that any reward can score them.

    `sample_id` and `completion` are required. The other columns of the schema are filled in where absent.
    """
    count = len(columns["completion"])
    filled: dict[str, Sequence[Any]] = {
        "rollout": Groups.of(pa.array(columns["sample_id"], TEXT)).position().tolist(),
        "shard": [""] * count,
        "position": range(count),
    }
    given = {name: list(column) for name, column in {**filled, **columns}.items()}
    for name in filter(given.__contains__, DETAILS.names):
        own, given[name] = given[name], fitting(name, given[name])
        # It may be a dataset's field of that name, which a reward function asks for.
        if any(value is not None for value in own) and (name not in ("turns", "decoded") or not any(given[name])):
            given.setdefault(SHADOWED + name, own)
    # A completion that was edited no longer has the turns of the row that it was made from.
    for row, turns in enumerate(given.get("turns", ())):
        if turns and written_by_model(turns) != given["completion"][row]:
            for name in given.keys() & {"turns", "decoded"}:
                given[name][row] = None
    table = as_table(given, count)
    pq.write_table(table.cast(with_known_types(table.schema)), out.path(ROLLOUTS), row_group_size=16_384)


def with_known_types(schema: pa.Schema) -> pa.Schema:
    """The schema as it is stored: a column that holds only nulls has its declared type."""
    return pa.schema(
        (COLUMNS.field(f.name) if f.type == pa.null() and f.name in COLUMNS.names else f for f in schema), HAS_DETAILS
    )
