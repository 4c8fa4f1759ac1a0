"""Records from the files that people have: JSONL, JSON arrays, Parquet and CSV, plain or compressed.

Every reader of rollouts, corpora and pairs starts here, so a bad row is explained in one place, by its number.
"""

import ast
import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json

from posteval.core.errors import IncompleteError, InputError
from posteval.core.store import Source

Record = dict[str, Any]

MAX_LINE_BYTES = 256 << 20
MAX_NESTING = 200  # the JSON parser's own limit
BATCH_BYTES = 8 << 20
BATCH_ROWS = 8_192
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class BadRow:
    number: int
    reason: str
    text: str


@dataclass
class Batch:
    """Consecutive records of one file, each with the line or row that it came from, counted from 1."""

    url: str
    unit: str
    numbers: Sequence[int]
    records: list[Record]
    bad: list[BadRow] = field(default_factory=list)
    untyped: bool = False
    """CSV has only text. Its reader leaves cells as written, with None for an empty one: see `cell_value`."""

    def where(self, index: int) -> str:
        return f"{self.url}, {self.unit} {self.numbers[index]}"


def read_records(source: Source, *, expect: Collection[str] = (), keep_bad: bool = False) -> Iterator[Batch]:
    """A file's records, a bounded batch at a time (a JSON array is read whole).

    `expect` names fields that the caller looks for. A CSV file's header is the row that has most of them,
    in any letter case. A row that can't be read raises InputError, or with `keep_bad` goes to `Batch.bad`.
    """
    suffix = format_suffix(source.name)
    if suffix not in READERS:
        raise InputError(f"{source.url}: can't tell the format. Name it {', '.join(READERS)}.")
    for batch in READERS[suffix](source, expect):
        if batch.bad and not keep_bad:
            raise InputError(f"{batch.url}, {batch.unit} {batch.bad[0].number}: {batch.bad[0].reason}")
        yield batch


def format_suffix(name: str) -> str:
    """The suffix under any compression's: ".jsonl" for "a.JSONL.gz"."""
    path = PurePosixPath(name.lower())
    return path.with_suffix("").suffix if path.suffix in COMPRESSIONS else path.suffix


@contextmanager
def open_bytes(source: Source) -> Iterator[io.BufferedReader]:
    """A text file's UTF-8, decompressed and past any byte-order mark."""
    compression = COMPRESSIONS.get(PurePosixPath(source.name.lower()).suffix)
    path = source.local()
    try:
        raw: Any = pa.input_stream(path, compression=compression) if compression else io.FileIO(path)
        with io.BufferedReader(raw, 1 << 20) as stream:
            start = stream.peek(3)
            if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise InputError(f"{source.url} is UTF-16. Save it as UTF-8.")
            if start.startswith(codecs.BOM_UTF8):
                stream.read(3)
            yield stream
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        raise InputError(f"{source.url} is not UTF-8, near {near!r}. Save it as UTF-8.") from None
    except OSError as error:
        if not compression or error.errno:
            raise
        kind = IncompleteError if "runcated" in str(error) else InputError
        raise kind(f"{source.url} is not a whole {compression} file: {error}. Write it again.") from None


def parse_json(text: bytes) -> Any:
    """JSON as Python writes it, with NaN and lone surrogates. Raises ValueError with the reason."""
    try:
        return from_json(text)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise ValueError(f"nested more than {MAX_NESTING} levels deep") from None
    try:
        value = json.loads(text.decode())
    except UnicodeDecodeError:
        raise ValueError("not UTF-8. Save the file as UTF-8") from None
    except RecursionError:
        raise ValueError(f"nested more than {MAX_NESTING} levels deep") from None
    # What is left is a lone surrogate, half of an emoji cut by a token limit. No table can hold one.
    written = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
    return json.loads(written.decode("utf-16", "replace"))


def cell_value(text: str | None) -> Any:
    """What a CSV cell says, where it is plainly a number or a truth value. "007" stays text."""
    word = (text or "").strip().lower()
    if _NUMBER.fullmatch(word) and len(word) < 100:
        return json.loads(word)
    return {"true": True, "false": False, "nan": None, "": None}.get(word, text)


def cell_structure(value: Any) -> Any:
    """The list or mapping that a text spells, in JSON or as pandas writes one into a CSV cell. Else the value."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        for parse in (lambda text: parse_json(text.encode()), ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def _read_jsonl(source: Source, expect: Collection[str]) -> Iterator[Batch]:
    with open_bytes(source) as stream:
        first = 1
        # Bytes are split at "\n" alone: U+2028 and U+0085 inside a completion are no line ends.
        while block := stream.read(BATCH_BYTES):
            rest = stream.readline(MAX_LINE_BYTES)
            lines = io.BytesIO(block).readlines()
            lines[-1:] = io.BytesIO(lines[-1] + rest).readlines()
            if len(lines[-1]) > MAX_LINE_BYTES:
                raise InputError(
                    f"{source.url}, line {first + len(lines) - 1} is longer than {MAX_LINE_BYTES >> 20} MiB. "
                    "Write one record a line."
                )
            yield _parse_lines(source.url, first, lines)
            first += len(lines)


def _parse_lines(url: str, first: int, lines: list[bytes]) -> Batch:
    try:
        records = list(map(from_json, lines))
        if set(map(type, records)) == {dict}:
            return Batch(url, "line", range(first, first + len(lines)), records)
    except ValueError:
        pass  # go through them one by one, to say which and why
    numbered, bad = [], []
    for number, line in enumerate(lines, first):
        if not line.strip():
            continue
        try:
            numbered.append((number, parse_json(line)))
        except ValueError as error:
            if not line.endswith(b"\n") and _is_cut_short(line):
                raise IncompleteError(
                    f"{url}, line {number}: the file ends in the middle of a record. If nothing is still "
                    "writing it, write it again or remove that line."
                ) from None
            bad.append(BadRow(number, _why_not_json(line, error), line.decode(errors="replace")))
    return _objects(url, "line", numbered, bad)


def _why_not_json(line: bytes, error: ValueError) -> str:
    if line.strip() == b"[":
        return "this starts a JSON array. Name the file .json, or write one record a line."
    if not isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error}). Mend the line."
    if error.msg == "Extra data":
        return f"more follows the record, at column {error.colno}. End each record with a line feed."
    return f"not valid JSON ({error.msg} at column {error.colno}). Mend the line."


def _is_cut_short(text: bytes) -> bool:
    try:
        from_json(text)
    except ValueError as error:
        return "EOF while parsing" in str(error)
    return False


def _objects(url: str, unit: str, numbered: Iterable[tuple[int, Any]], bad: list[BadRow]) -> Batch:
    numbers, records = [], []
    for number, value in numbered:
        if isinstance(value, dict):
            numbers.append(number)
            records.append(value)
        else:
            bad.append(BadRow(number, "not a JSON object. Write each record as {…}.", json.dumps(value)))
    return Batch(url, unit, numbers, records, sorted(bad, key=lambda row: row.number))


def _read_json(source: Source, expect: Collection[str]) -> Iterator[Batch]:
    with open_bytes(source) as stream:
        text = stream.read()
    try:
        value = parse_json(text)
    except ValueError as error:
        if isinstance(error, json.JSONDecodeError) and error.msg == "Extra data":
            yield from _read_jsonl(source, expect)  # as `datasets` writes them: lines, named .json
            return
        if _is_cut_short(text):
            raise IncompleteError(f"{source.url} ends in the middle of its JSON. Write it again.") from None
        raise InputError(f"{source.url} is not valid JSON: {error}. Mend the file.") from None
    if isinstance(value, dict) and all(isinstance(value.get(key), list) for key in ("columns", "data")):
        value = _table_records(source.url, value["columns"], value["data"])
    items = enumerate(value if isinstance(value, list) else [value], 1)
    while numbered := list(islice(items, BATCH_ROWS)):
        yield _objects(source.url, "record", numbered, [])


def _table_records(url: str, columns: list[Any], rows: list[Any]) -> list[Record]:
    """A table as W&B logs it, and as pandas writes it with orient="split"."""
    for number, row in enumerate(rows, 1):
        if not isinstance(row, list) or len(row) != len(columns):
            raise InputError(f"{url}, record {number} is not a list of {len(columns)} cells, one a column. Mend it.")
    return [dict(zip(map(str, columns), row, strict=True)) for row in rows]


def _read_parquet(source: Source, expect: Collection[str]) -> Iterator[Batch]:
    try:
        with pq.ParquetFile(source.local()) as file:
            first = 1
            for rows in file.iter_batches(BATCH_ROWS, use_threads=False):
                yield Batch(source.url, "row", range(first, first + len(rows)), _arrow_records(rows))
                first += len(rows)
    except pa.ArrowInvalid as error:
        raise IncompleteError(f"{source.url} is not a whole Parquet file: {error} Write it again.") from None


def _arrow_records(rows: pa.RecordBatch) -> list[Record]:
    records = rows.to_pylist()
    for column in rows.schema:
        if "arrow.json" in str(column.type):
            for record in records:
                record[column.name] = _with_json_parsed(record[column.name], column.type)
    return records


def _with_json_parsed(value: Any, kind: pa.DataType) -> Any:
    """`datasets`, and so TRL, stores values of mixed types as JSON text, at whatever depth they differ."""
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        with suppress(ValueError):  # a bare string among mappings is stored as it is
            return parse_json(value.encode())
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_parsed(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {key: _with_json_parsed(item, kind.field(key).type) for key, item in value.items()}
    return value


def _read_csv(source: Source, expect: Collection[str]) -> Iterator[Batch]:
    csv.field_size_limit(MAX_LINE_BYTES)
    with open_bytes(source) as stream, io.TextIOWrapper(stream, "utf-8", newline="") as text:
        head = list(islice(text, 30))
        skipped, separator, header = _csv_header(source.url, head, expect)
        spaced = bool(head) and f"{separator} " in head[skipped - 1]  # else a cell's leading space is its own
        reader = csv.reader(chain(head[skipped:], text), delimiter=separator, skipinitialspace=spaced, strict=True)
        folded = [*map(_folded, header)] or [""]
        numbers: list[int] = []
        batch, line = Batch(source.url, "line", numbers, [], untyped=True), skipped + 1
        try:
            for cells in reader:
                # Blank rows, and the header again where files were joined end to end, are no records.
                if any(map(str.strip, cells)) and not (
                    _folded(cells[0]) == folded[0] and [*map(_folded, cells)] == folded
                ):
                    if problem := _csv_problem(cells, len(header), separator):
                        batch.bad.append(BadRow(line, problem, separator.join(cells)))
                    else:
                        numbers.append(line)
                        batch.records.append({n: cell or None for n, cell in zip(header, cells, strict=False) if n})
                line = skipped + reader.line_num + 1
                if len(numbers) == BATCH_ROWS:
                    yield batch
                    numbers = []
                    batch = Batch(source.url, "line", numbers, [], untyped=True)
        except csv.Error as error:
            raise InputError(f"{source.url}, line {line}: {error}. Check that row's quotes.") from None
        yield batch


def _csv_problem(cells: list[str], headings: int, separator: str) -> str | None:
    if len(cells) < headings or any(cells[headings:]):
        return f"{len(cells)} cells under {headings} headings. Quote text that has {separator!r}."
    is_totals = cells[0].strip().lower() in ("total", "totals", "sum", "average", "mean") and "" in cells
    return "a spreadsheet's totals. Delete the row." if is_totals else None


def _csv_header(url: str, head: list[str], expect: Collection[str]) -> tuple[int, str, list[str]]:
    """How many lines come before the data, the separator, and the headings, spelled as expected."""
    spelled = {_folded(name): name for name in expect}
    candidates = [
        (
            number,
            separator,
            [c.strip() for c in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])],
        )
        for number, line in enumerate(head, 1)
        for separator in ",;\t|"
    ]
    if not candidates:
        return 0, ",", []
    number, separator, cells = max(
        candidates,
        key=lambda c: (len(spelled.keys() & map(_folded, c[2])), sum(map(bool, c[2])) > 1, -c[0], len(c[2])),
    )
    header = [cell if cell in expect else spelled.get(_folded(cell), cell) for cell in cells]
    while header and not header[-1]:
        header.pop()
    if twice := next((name for name in header if name and header.count(name) > 1), None):
        raise InputError(f"{url}, line {number}: two columns are named {twice!r}. Rename one.")
    return number, separator, header


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


READERS: dict[str, Callable[[Source, Collection[str]], Iterator[Batch]]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_json,
    ".parquet": _read_parquet,
    ".csv": _read_csv,
    ".tsv": _read_csv,
}
