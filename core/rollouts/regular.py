"""Large shards of the plainest kind, one rollout to a flat record, made into the table by column.

This gives exactly what shards.py gives row by row, since it uses the same conversions, on each distinct value once.
Where a block needs more than that, or has a bad row, it declines, and that block is read row by row.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from posteval.core.errors import InputError
from posteval.core.records import Batch, Block, read_blocks
from posteval.core.records.columns import Parsed, Values, as_values, by_column, first_value
from posteval.core.rollouts import details
from posteval.core.rollouts.fields import CONVERSIONS, find_fields
from posteval.core.rollouts.formats import FIELD_NAMES, UNKNOWN, as_they_are, recognise
from posteval.core.rollouts.paths import ABSENT, in_another_case, lists_in, spelled_as
from posteval.core.rollouts.reading import DERIVED
from posteval.core.rollouts.settings import Fields, Shards
from posteval.core.rollouts.table import COLUMNS, TEXT, column_for, encode, table_of_columns
from posteval.core.store import Source
from posteval.core.threads import in_threads

BY_COLUMN_FROM_BYTES = 1 << 20
"""A smaller file is quicker to read row by row."""


@dataclass(frozen=True)
class Regular:
    """A shard that starts regularly."""

    format: str | None
    fields: dict[str, str]
    blocks: Iterator[tuple[Block, dict[str, Parsed] | None]]
    """Each with its columns, where it is regular too."""


def open_regular(source: Source, settings: Shards, threads: int = 1) -> Regular | None:
    """None unless the shard is large, and each record of its first block is a rollout as it stands, with its id."""
    paths = {path for _, path in settings.fields if path}
    if source.size < BY_COLUMN_FROM_BYTES or settings.join or any(map(lists_in, paths)):
        return None
    blocks = read_blocks(source)
    if not (first := next(blocks, None)) or not (parsed := by_column(first)):
        return None
    record = {key: first_value(column) for key, column in parsed.items()}
    format = recognise(record, settings)
    if format.read is not as_they_are or (format is not UNKNOWN and in_another_case(record, FIELD_NAMES | paths)):
        return None
    try:
        fields = find_fields(Batch(source.url, "row", [first.first], [record]), list(record), settings.fields, format)
    except InputError:  # a later record may have a nested field that this one lacks
        return None
    if "sample_id" not in fields or not record.keys() >= set(fields.values()):
        return None
    rest = in_threads(lambda block: (block, by_column(block)), blocks, threads)
    return Regular(None if format is UNKNOWN else format.name, fields, chain([(first, parsed)], rest))


def regular_table(
    block: Block, parsed: Mapping[str, Parsed], fields: Mapping[str, str], mapped: Fields, shard: str, position: int
) -> pa.Table | None:
    """`fields` are the paths of the table's own columns, and `position` is that of the block's first rollout."""
    keys = list(parsed)
    if not parsed.keys() >= set(fields.values()) or any(DERIVED in key for key in keys):
        return None
    own = {name: _converted(name, parsed[path]) for name, path in fields.items()}
    if isinstance(said := own["completion"], Values) and not all(isinstance(text, str) for text in said.values):
        return None
    for name in details.CONVERSIONS:
        given = getattr(mapped, name)
        if path := spelled_as(given, keys) if given else details.usual_path(name, keys, fields["completion"]):
            if path not in parsed:
                return None
            column = as_values(parsed[path]).map(partial(details.converted if given else details.fitting, name))
            # These three depend on the row's completion too.
            if name in ("turns", "decoded", "error") and any(value is not None for value in column.values):
                return None
            own[name] = column
    if any(value is ABSENT for column in own.values() if isinstance(column, Values) for value in column.values):
        return None
    others = {column_for(key): parsed[key] for key in keys if key not in fields.values()}
    rows = np.arange(block.count)
    places = {
        "shard": pa.repeat(pa.scalar(shard, TEXT), block.count),
        "position": rows + position,
        "line": rows + block.first,
    }
    encoded = {name: _encoded(name, column) for name, column in (own | others).items()}
    for name, column in places.items():
        encoded[name] = COLUMNS.field(name), pa.array(column)
    return table_of_columns(encoded, block.count)


def _converted(name: str, column: Parsed) -> Parsed:
    usual, convert, _ = CONVERSIONS[name]
    if not isinstance(column, Values) and str in usual:
        return column
    column = as_values(column)
    return column if set(map(type, column.values)) <= usual else column.map(lambda values: list(map(convert, values)))


def _encoded(name: str, column: Parsed) -> tuple[pa.Field, pa.Array]:
    if not isinstance(column, Values):
        return pa.field(name, TEXT), column
    field, array = encode(name, column.values)
    return field, array if column.index is None else array.take(column.index)
