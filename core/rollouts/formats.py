"""The writers whose files are read with no configuration. A new one is an entry in FORMATS."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from posteval.core.config.inputs import Fields, Shards
from posteval.core.errors import InputError, suggest
from posteval.core.records import Batch, Record
from posteval.core.rollouts.paths import ABSENT, dig

Adapter = Callable[[Iterator[Batch], Shards, list[str]], Iterator[Batch]]
"""Reshapes a file's records, or leaves some out, and may add notes for the reader."""


@dataclass(frozen=True)
class Format:
    marks: tuple[str, ...]
    """A file whose first record has all of these fields is in this format."""
    fields: Fields
    """Only the completion must be there."""
    adapt: Adapter = lambda batches, settings, notes: batches


def recognise(record: Record) -> str | None:
    keys = {key.casefold() for key in record}
    return next((name for name, known in FORMATS.items() if keys.issuperset(known.marks)), None)


def text_of(content: Any) -> str | None:
    """The text of a string, a chat message, or a list of messages or parts. None for anything else."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, dict):
        if reasoning := content.get("reasoning_content") or content.get("reasoning"):
            return f"<think>{reasoning}</think>{text_of(content.get('content'))}"
        key = next((key for key in ("content", "text", "value") if key in content), None)
        return text_of(content[key]) if key else "" if "type" in content else None
    if isinstance(content, list) and content and all(isinstance(part, dict) for part in content):
        parts = [text_of(part) for part in content if part.get("role", "assistant") == "assistant"]
        return None if None in parts else "\n".join(filter(None, parts))
    return None


def _keeping(batch: Batch, keep: list[bool]) -> Batch:
    rows = [index for index, kept in enumerate(keep) if kept]
    return replace(batch, numbers=[batch.numbers[i] for i in rows], records=[batch.records[i] for i in rows])


def _verl(batches: Iterator[Batch], settings: Shards, notes: list[str]) -> Iterator[Batch]:
    """Rows are grouped by their input, since `uid` changes from step to step. Filler rows are left out."""
    filler = 0
    for batch in batches:
        real = [not str(record.get("uid")).startswith("pad") for record in batch.records]
        filler += real.count(False)
        yield _keeping(batch, real)
    if filler:
        notes.append(f"{filler} filler rows, whose uid starts with 'pad', are left out.")


def _lm_eval(batches: Iterator[Batch], settings: Shards, notes: list[str]) -> Iterator[Batch]:
    """The harness repeats each document for each answer filter. Counting them all would double the rollouts."""
    filters: dict[str, None] = {}
    for batch in batches:
        filters.update(dict.fromkeys(record.get("filter", "none") for record in batch.records))
        chosen = settings.filter or next(iter(filters), None)
        batch = _keeping(batch, [record.get("filter", "none") == chosen for record in batch.records])
        name = PurePosixPath(batch.url).name
        task = match[1] if (match := re.match(r"samples_(.+?)_\d{4}-\d\d-\d\dT", name)) else None
        yield replace(batch, records=[_lm_eval_row(record, task) for record in batch.records])
    if filters and chosen not in filters:
        raise InputError(f"{batch.url} has no filter {chosen!r}. {suggest(str(chosen), filters)}")
    if len(filters) > 1:
        notes.append(f"Of the filters {', '.join(filters)}, {chosen} is read. Set `shards.filter` for another.")


def _lm_eval_row(record: Record, task: str | None) -> Record:
    response, prompt = dig(record, "resps.0.0"), dig(record, "arguments.gen_args_0.arg_0")
    if isinstance(prompt, list) and len(prompt) == 1:
        prompt = prompt[0]
    return {key: value for key, value in record.items() if key not in ("resps", "arguments")} | {
        "task": task,
        "sample_id": f"{task}/{record.get('doc_id')}" if task else record.get("doc_id"),
        "prompt": None if prompt is ABSENT else prompt,
        "completion": response if isinstance(response, str) else "",  # a multiple-choice task generates none
    }


PLAIN = Fields(
    sample_id="sample_id",
    prompt="prompt",
    completion="completion",
    ground_truth="ground_truth",
    parse_failed="parse_failed",
)


def _plain_but(**paths: str) -> Fields:
    return PLAIN.model_copy(update=paths)


FORMATS = {
    "ranks": Format(("output_text",), _plain_but(completion="output_text", ground_truth="gt")),
    "lm-eval": Format(("doc_id", "resps"), _plain_but(ground_truth="target"), _lm_eval),
    "inspect": Format(("sample_id", "epoch", "target", "completion"), _plain_but(ground_truth="target")),
    "verl": Format(
        ("input", "output", "score"), _plain_but(prompt="input", completion="output", ground_truth="gts"), _verl
    ),
    "trl": Format(("prompt", "completion", "advantage"), PLAIN),
}
UNKNOWN = Format((), PLAIN)
