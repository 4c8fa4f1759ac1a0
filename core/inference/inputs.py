"""What a model is run on, streamed: arrays matched to its inputs, or texts."""

import io
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.lib import format as npy

from posteval.core.errors import InputError, suggest
from posteval.core.models.session import Array, Input, Tensors
from posteval.core.models.tokenizer import Text, is_conversation
from posteval.core.records import READERS, Batch, format_suffix, open_bytes, read_records
from posteval.core.store import Source

Item = Text | Array
"""Text, messages or token ids."""

TEXT_SUFFIXES = (".txt", ".text", *READERS)
TEXT_FIELDS = ("text", "messages", "input_ids")
ID_COLUMNS = ("sample_id", "rollout")


@dataclass(frozen=True)
class ArrayFile:
    url: str
    rows: Mapping[str, int | None]
    """Each array's length; None for a scalar."""
    read: Callable[[Sequence[str], int, int], Iterator[Tensors]]
    """Those arrays from a first row on, about so many rows at a time."""
    scalars: Tensors


class Feeder:
    """A file's arrays as a model's inputs, each checked and cast."""

    def __init__(self, file: ArrayFile, inputs: Sequence[Input], columns: Mapping[str, str]) -> None:
        names = [spec.name for spec in inputs]
        if unknown := next((name for name in columns if name not in names), None):
            raise InputError(f"inference.columns: the model has no input {unknown!r}. {suggest(unknown, names)}")
        self._file = file
        sources = {spec: _array_for(file, spec, columns.get(spec.name), len(inputs)) for spec in inputs}
        self._arrays = {spec: name for spec, name in sources.items() if name not in file.scalars}
        self.constants = {s.name: file.scalars[n].astype(s.dtype) for s, n in sources.items() if n in file.scalars}
        counts = {name: file.rows[name] or 0 for name in self._arrays.values()}
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
            raise InputError(f"{file.url}: its arrays differ in their number of rows: {listed}.")
        self.count = max(counts.values(), default=0)
        if not self.count:
            raise InputError(f"{file.url} has no rows.")

    def feeds(self, start: int, size: int) -> Iterator[Tensors]:
        for block in self._file.read(list(dict.fromkeys(self._arrays.values())), start, size):
            yield {spec.name: self._conformed(block[name], spec) for spec, name in self._arrays.items()}

    def _conformed(self, array: Array, spec: Input) -> Array:
        given, wanted = array.shape[1:], (spec.shape or ())[1:]
        if len(given) <= 1 and all(wanted) and wanted and prod(given) == prod(filter(None, wanted)):
            array = array.reshape(len(array), *filter(None, wanted))  # as a table's flat lists hold tensors
        elif spec.shape and (
            len(given) != len(wanted) or any(w and w != g for w, g in zip(wanted, given, strict=True))
        ):
            raise InputError(
                f"{self._file.url} has the shape {[self.count, *given]}, but the model takes {spec}, with rows first."
            )
        if array.dtype.kind not in "fiub":
            raise InputError(f"{self._file.url} holds {array.dtype} values, but the model takes {spec}.")
        with np.errstate(over="ignore", invalid="ignore"):
            cast = np.ascontiguousarray(array, spec.dtype)
        if spec.dtype.kind != "f" and array.dtype != spec.dtype and not np.array_equal(cast, array):
            raise InputError(f"{self._file.url} holds {array.dtype} values that don't fit the model's input {spec}.")
        return cast


def _array_for(file: ArrayFile, spec: Input, chosen: str | None, input_count: int) -> str:
    names = [chosen] if chosen else [spec.name, spec.name.strip("/"), spec.name.rpartition("/")[2]]
    arrays = [name for name in file.rows if name not in ID_COLUMNS]
    if not chosen and input_count == len(arrays) == 1:
        names += arrays
    if found := next((name for name in names if name in file.rows), None):
        return found
    raise InputError(
        f"{file.url} has no array {names[0]!r} for the model's input {spec}. {suggest(names[0], file.rows)} "
        f'Match them with `columns = {{ "{spec.name}" = "ARRAY" }}`; several inputs need .npz, HDF5 or Parquet.'
    )


@contextmanager
def open_arrays(source: Source) -> Iterator[ArrayFile]:
    suffix = format_suffix(source.name)
    if suffix not in OPENERS:
        raise InputError(f"{source.url}: can't tell the format. Name it {', '.join((*OPENERS, *TEXT_SUFFIXES))}.")
    path = source.local()
    with ExitStack() as stack:
        try:
            file = OPENERS[suffix](path, source.url, stack)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            why = "it holds pickled objects, which are never loaded" if "pickle" in str(error).lower() else error
            raise InputError(f"{source.url} is not a whole {suffix} file of numbers: {why}. Write it again.") from None
        yield file


class _NpyStream:
    """An array read a slice at a time. Unlike a memory map, it leaves no pages behind, and works in a zip file."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        self.shape, by_column, self.dtype = header(stream)
        self._stream, self._start = stream, stream.tell()
        if self.dtype.hasobject:
            raise ValueError("pickle")
        if self._start + prod(self.shape) * self.dtype.itemsize > size:
            raise ValueError("it is cut short")
        stream.seek(0)
        self._whole = npy.read_array(stream) if by_column or not self.shape else None

    def __getitem__(self, rows: Any) -> Array:
        if self._whole is not None:
            return self._whole[rows]
        start, stop, _ = rows.indices(self.shape[0])
        block = np.empty((stop - start, *self.shape[1:]), self.dtype)
        self._stream.seek(self._start + start * prod(self.shape[1:]) * self.dtype.itemsize)
        self._stream.readinto(block.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        return block


def _sliced(url: str, arrays: Mapping[str, Any]) -> ArrayFile:
    def read(names: Sequence[str], start: int, size: int) -> Iterator[Tensors]:
        for first in range(start, arrays[names[0]].shape[0], size):
            yield {name: arrays[name][first : first + size] for name in names}

    rows = {name: array.shape[0] if array.shape else None for name, array in arrays.items()}
    return ArrayFile(url, rows, read, {name: np.asarray(arrays[name][()]) for name in rows if rows[name] is None})


def _open_npy(path: Path, url: str, stack: ExitStack) -> ArrayFile:
    return _sliced(url, {path.stem: _NpyStream(stack.enter_context(path.open("rb")), path.stat().st_size)})


def _open_npz(path: Path, url: str, stack: ExitStack) -> ArrayFile:
    archive = stack.enter_context(zipfile.ZipFile(path))
    members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    return _sliced(url, {n: _NpyStream(stack.enter_context(archive.open(m)), m.file_size) for n, m in members.items()})


def _open_hdf5(path: Path, url: str, stack: ExitStack) -> ArrayFile:
    found: dict[str, Any] = {}
    stack.enter_context(h5py.File(path)).visititems(lambda name, item: found.update({name: item}))
    return _sliced(url, {name: item for name, item in found.items() if isinstance(item, h5py.Dataset)})


def _open_parquet(path: Path, url: str, stack: ExitStack) -> ArrayFile:
    file = stack.enter_context(pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False))

    def read(names: Sequence[str], start: int, size: int) -> Iterator[Tensors]:
        first = 0
        shapes: dict[str, tuple[int, ...]] = {}
        for batch in file.iter_batches(size, columns=list(names), use_threads=False):
            if first + len(batch) > start:
                block = {name: _tensor(batch.column(name), f"{url}, column {name!r}", first) for name in names}
                for name, array in block.items():
                    if shapes.setdefault(name, array.shape[1:]) != array.shape[1:]:
                        raise InputError(f"{url}, column {name!r}: the shape changes at row {first + 1}.")
                yield {name: array[max(0, start - first) :] for name, array in block.items()}
            first += len(batch)

    return ArrayFile(url, dict.fromkeys(file.schema_arrow.names, file.metadata.num_rows), read, {})


def _tensor(column: pa.Array, where: str, first: int) -> Array:
    """Nested lists of one shape, as an array."""
    if isinstance(column, pa.FixedShapeTensorArray) and not column.null_count:
        return column.to_numpy_ndarray()
    column, shape = column.storage if isinstance(column, pa.ExtensionArray) else column, [len(column)]
    while True:
        odd = column.is_null().to_numpy(zero_copy_only=False)
        if nested := hasattr(column.type, "value_field") and not odd.any():
            lengths = pc.list_value_length(column).to_numpy()
            odd = lengths != lengths[0]
        if odd.any():
            row = first + int(odd.argmax()) // prod(shape[1:]) + 1
            raise InputError(f"{where}, row {row}: {'its shape differs from the rest' if nested else 'a null'}.")
        if not nested:
            return column.to_numpy(zero_copy_only=False).reshape(shape)
        shape.append(int(lengths[0]))
        column = column.flatten()


OPENERS = {".npy": _open_npy, ".npz": _open_npz, ".h5": _open_hdf5, ".hdf5": _open_hdf5, ".parquet": _open_parquet}


def read_items(source: Source, columns: Mapping[str, str]) -> Iterator[Item]:
    """A text file's non-blank lines, a field of each record, or the rows of an array of token ids."""
    suffix = format_suffix(source.name)
    if suffix in READERS:
        yield from _record_items(source, columns)
    elif suffix in TEXT_SUFFIXES:
        with open_bytes(source) as stream, io.TextIOWrapper(stream, "utf-8") as lines:
            yield from (line.removesuffix("\n") for line in lines if line.strip())
    else:
        with open_arrays(source) as file:
            names = ["input_ids", *(["attention_mask"] if "attention_mask" in file.rows else [])]
            feeder = Feeder(file, [Input(name, np.dtype(np.int64), (None, None)) for name in names], columns)
            for feed in feeder.feeds(0, 1024):
                masks = feed.get("attention_mask", np.ones_like(feed["input_ids"]))
                yield from (ids[mask != 0] for ids, mask in zip(feed["input_ids"], masks, strict=True))


def text_records(source: Source, columns: Mapping[str, str]) -> Iterator[Batch]:
    return read_records(source, expect=[*(columns.values() or TEXT_FIELDS), *ID_COLUMNS])


def _record_items(source: Source, columns: Mapping[str, str]) -> Iterator[Item]:
    fields = list(columns.values() or TEXT_FIELDS)
    for batch in text_records(source, columns):
        for index, record in enumerate(batch.records):
            field = next((name for name in fields if record.get(name) is not None), "")
            value = record.get(field) if field else None
            if isinstance(value, str) and field in ("messages", "input_ids"):
                raise InputError(
                    f"{batch.where(index)}: `{field}` is the text {value!r:.40}, not a list. Use JSONL or Parquet."
                )
            if isinstance(value, str) or is_conversation(value):
                yield value or ""
            elif isinstance(value, list) and all(type(token) is int for token in value):
                if any(record.get("token_type_ids") or ()):
                    raise InputError(f"{batch.where(index)} has token_type_ids, which need .npz, HDF5 or Parquet.")
                mask = record.get("attention_mask") or [1] * len(value)
                if not isinstance(mask, list) or len(mask) != len(value):
                    raise InputError(f"{batch.where(index)}: attention_mask needs a 0 or a 1 for each of the ids.")
                yield np.array(value, np.int64)[np.array(mask, bool)]
            else:
                raise InputError(
                    f"{batch.where(index)}: no text, messages or token ids under {' or '.join(map(repr, fields))}. "
                    f'It has {", ".join(record)}. Name the field with `columns = {{ text = "FIELD" }}`.'
                )
