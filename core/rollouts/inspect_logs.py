"""Inspect's logs, `.eval` or `.json`, as flat records: one per sample and epoch."""

import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import IO, Any

import pyarrow as pa

from posteval.core.errors import IncompleteError, InputError
from posteval.core.records import BATCH_ROWS, MAX_LINE_BYTES, Batch, Record, parse_json
from posteval.core.rollouts.formats import text_of
from posteval.core.rollouts.paths import dig
from posteval.core.store import Source
from posteval.core.store.sources import natural_order

_ZSTANDARD = 93
_GRADES = {"c": 1.0, "i": 0.0, "p": 0.5, "n": 0.0, "yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}


def is_inspect_log(record: Record) -> bool:
    return {"eval", "plan", "status"} <= record.keys()


def read_eval(source: Source, notes: list[str]) -> Iterator[Batch]:
    try:
        with source.local().open("rb") as file, zipfile.ZipFile(file) as archive:
            members = {member.filename: member for member in archive.infolist()}  # a retry's comes last, and wins

            def read(name: str) -> Any:
                return parse_json(_unpacked(file, archive, members[name]))

            names = sorted((n for n in members if n.startswith("samples/") and n.endswith(".json")), key=natural_order)
            header = read("header.json") if "header.json" in members else {"status": "started"}
            yield from read_log(source, header, map(read, names), notes)
    except zipfile.BadZipFile as error:
        raise IncompleteError(f"{source.url} is not a whole Inspect log: {error}. Write it again.") from None
    except InputError:
        raise
    except (ValueError, zlib.error) as error:
        raise InputError(f"{source.url} holds a damaged sample: {error}. Write the log again.") from None


def read_log(source: Source, header: Record, samples: Iterable[Record], notes: list[str]) -> Iterator[Batch]:
    if header.get("status") == "started":
        raise IncompleteError(f"{source.url}: Inspect has not finished this log. Wait for it, or run it again.")
    if header.get("status") != "success":
        notes.append(f"Inspect ended this log with the status {header.get('status')!r}; samples may be missing.")
    rows, first = (_row(sample, dig(header, "eval.task")) for sample in samples), 1
    while records := list(islice(rows, BATCH_ROWS)):
        yield Batch(source.url, "sample", range(first, first + len(records)), records)
        first += len(records)


def _unpacked(file: IO[bytes], archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    if member.file_size > MAX_LINE_BYTES:
        raise ValueError(f"{member.filename} is larger than {MAX_LINE_BYTES >> 20} MiB")
    if member.compress_type != _ZSTANDARD:
        return archive.read(member)
    # zipfile reads Zstandard only from Python 3.14. A member's data follows its local header's name and extras.
    file.seek(member.header_offset + 26)
    file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
    try:
        return pa.input_stream(pa.py_buffer(file.read(member.compress_size)), "zstd").read(member.file_size)
    except OSError as error:
        raise ValueError(f"{member.filename}: {error}") from None


def _row(sample: Record, task: Any) -> Record:
    attachments = sample.get("attachments") or {}

    def attached(text: Any) -> Any:
        is_link = isinstance(text, str) and text.startswith("attachment://")
        return attachments.get(text.removeprefix("attachment://"), text) if is_link else text

    prompt = sample.get("input")
    if isinstance(prompt, list):  # without the messages' ids, which differ from run to run
        prompt = [{"role": m.get("role"), "content": attached(text_of(m.get("content")))} for m in prompt]
    output = sample.get("output") or {}
    completion = text_of(dig(output, "choices.0.message")) or output.get("completion")
    return {
        "sample_id": f"{task}/{sample.get('id')}",
        "task": task,
        "id": sample.get("id"),
        "epoch": sample.get("epoch", 1),
        "prompt": attached(prompt),
        "completion": attached(completion) or "",
        "target": sample.get("target"),
        "metadata": sample.get("metadata") or None,
        **dict(_scores(sample.get("scores") or {})),
    }


def _scores(scores: Record) -> Iterator[tuple[str, Any]]:
    for scorer, score in scores.items():
        value = score.get("value")
        named = {f"{scorer}.{key}": part for key, part in value.items()} if isinstance(value, dict) else {scorer: value}
        for name, grade in named.items():
            yield f"scores.{name}", _GRADES.get(str(grade).lower(), grade)
