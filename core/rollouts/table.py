"""The rollouts table: one row per rollout, in input order, whoever wrote the files.

Every other field of the input follows these columns under its own name. A column whose values aren't all
text, all numbers or all booleans (a list, a mapping, a mixture) holds JSON, and its field's metadata says so.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json, to_json

from posteval.core.arrays import Groups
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

SHADOWED = "input."
"""Goes before the name of an input's field that one of the schema's columns has taken."""

_JSON = {b"encoding": b"json"}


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


def batches(rollouts: Artifact, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
    """The table in order, a bounded part at a time."""
    with pq.ParquetFile(rollouts.path(ROLLOUTS)) as file:
        for group in range(file.num_row_groups):
            yield file.read_row_group(group, columns, use_threads=False)


def write_rollouts(out: Draft, columns: Mapping[str, Sequence[Any]]) -> None:
    """Write made-up rollouts (an archetype, a preference pair), so that any reward can score them.

    `sample_id` and `completion` are required. The other columns of the schema are filled in where absent.
    """
    count = len(columns["completion"])
    sample_ids = pa.array(columns["sample_id"], TEXT)
    filled = {
        "rollout": Groups.of(sample_ids).position().tolist(),
        "shard": [""] * count,
        "position": range(count),
    }
    given: dict[str, Any] = {**{name: [None] * count for name in SCHEMA.names}, **filled, **columns}
    encoded = [encode(name, list(column)) for name, column in given.items()]
    table = pa.table([array for _, array in encoded], schema=pa.schema(field for field, _ in encoded))
    pq.write_table(table.cast(with_known_types(table.schema)), out.path(ROLLOUTS), row_group_size=16_384)


def with_known_types(schema: pa.Schema) -> pa.Schema:
    """Give a column that holds only nulls its declared type."""
    return pa.schema(
        SCHEMA.field(field.name) if field.type == pa.null() and field.name in SCHEMA.names else field
        for field in schema
    )
