"""verl's dumps of training and validation rollouts.

`uid` is `{prompt}_{session}_{output}`, where the first part names the group and changes each step. An agent loop
dumps a row for each output of a session. Texts are decoded without special tokens, so the environment's turns stand
inside `output`, between bare role lines.
"""

import re
from collections.abc import Iterator
from itertools import groupby, pairwise

from posteval.core.errors import InputError
from posteval.core.records import Batch, Record
from posteval.core.rollouts.messages import Turn, is_plain, turn_from_text
from posteval.core.rollouts.reading import DECODED, DERIVED, GROUP, Reading, Row, rows_of, whole_runs, with_rows
from posteval.core.rollouts.settings import Shards

_SESSION, _OUTPUT = DERIVED + "session", DERIVED + "output"
_UID = re.compile(r"(.+)_([0-9]{1,9})_([0-9]{1,9})")
_MODEL_BEGINS = re.compile(r"\n(?:assistant|model)\n")
_ASKS_THE_MODEL = re.compile(r"\n(?:assistant|model)\n(?:<think>\s*(?:</think>\s*)?)?\Z")
# The model's end-of-turn token is the last that it writes, so the template's line feed after it may be missing.
_ENVIRONMENT_BEGINS = re.compile(r"(?:\n|(?<=</tool_call>))(user|tool)\n")
_TOOL_RESPONSE = re.compile(r"<tool_response>\n?(.*?)\n?(?:</tool_response>|\Z)", re.DOTALL)


def read_verl(batches: Iterator[Batch], settings: Shards, reading: Reading) -> Iterator[Batch]:
    seen: set[str] = set()
    merged = 0
    for batch in whole_runs(_with_sessions(batches, reading), _SESSION):
        rows: list[Row] = []
        for session, run in groupby(rows_of(batch), lambda row: row[1].get(_SESSION, row[0])):
            outputs = sorted(run, key=lambda row: row[1].get(_OUTPUT, 0))
            if session in seen:
                raise InputError(
                    f"{batch.url}, {batch.unit} {outputs[0][0]}: other rows of the session {outputs[0][1]['uid']!r} "
                    "came earlier. Sort the rows by `uid`, as verl writes them."
                )
            if isinstance(session, str):
                seen.add(session)
            merged += len(outputs) > 1
            rows.append((outputs[-1][0], _rollout([record for _, record in outputs])))
        yield with_rows(batch, rows)
    if merged:
        reading.notes.append(f"{merged} sessions have several outputs. Each is one rollout, with its last score.")


def split_turns(text: str) -> list[Turn]:
    """The turns in a decoded response. A role line is the environment's if the model's next turn follows it, or a
    tool's response that the token limit cut off."""
    turns, start = [], 0
    while begins := _ENVIRONMENT_BEGINS.search(text, start):
        ends = _MODEL_BEGINS.search(text, begins.end() - 1)
        if not ends and not text.startswith("<tool_response>", begins.end()):
            break
        turns.append(turn_from_text(text[start : begins.start()]))
        turns += _environment_turns(begins[1], text[begins.end() : ends.start() if ends else None])
        if not ends:
            return turns
        start = ends.end()
    return [*turns, turn_from_text(text[start:])] if text[start:] or not turns else turns


def _environment_turns(role: str, text: str) -> list[Turn]:
    if text.startswith("<tool_response>"):
        return [{"role": "tool", "content": response} for response in _TOOL_RESPONSE.findall(text)]
    return [{"role": role, "content": text}]


def _with_sessions(batches: Iterator[Batch], reading: Reading) -> Iterator[Batch]:
    """Mark each row's group and session, and leave out the rows that fill a batch up."""
    filler = 0
    for batch in batches:
        rows = [row for row in rows_of(batch) if not str(row[1].get("uid")).startswith("pad")]
        filler += len(batch.records) - len(rows)
        for _, record in rows:
            if parts := _UID.fullmatch(str(record.get("uid"))):
                session = f"{record.get('step')}/{parts[1]}/{parts[2]}"
                record.update({GROUP: parts[1], _SESSION: session, _OUTPUT: int(parts[3])})
            elif record.get("uid") is not None:
                record[GROUP] = str(record["uid"])
        yield with_rows(batch, rows)
    if filler:
        reading.notes.append(f"{filler} filler rows, whose uid starts with 'pad', are left out.")


def _rollout(outputs: list[Record]) -> Record:
    """A session as one record. verl scores its last output, and its metrics use that row."""
    first, last = outputs[0], outputs[-1]
    if not all(isinstance(output.get(key), str) for output in outputs for key in ("input", "output")):
        return last | {"input": first["input"]} if "input" in first else last
    turns = _turns_of(first)
    for before, output in pairwise(outputs):
        turns += _between(before, output["input"]) + _turns_of(output)
    return last if is_plain(turns) else last | {"input": first["input"], "output": turns, DECODED: last["output"]}


def _turns_of(output: Record) -> list[Turn]:
    is_chat = _ASKS_THE_MODEL.search(output["input"][-60:])
    return split_turns(output["output"]) if is_chat else [turn_from_text(output["output"])]


def _between(before: Record, next_input: str) -> list[Turn]:
    """What the environment added to the input after an output. All of the input, if it rewrote the history."""
    added = next_input.removeprefix(before["input"]).removeprefix(before["output"])
    added = _ASKS_THE_MODEL.sub("", added).strip()
    role, _, rest = added.partition("\n")
    if not added:
        return []
    return _environment_turns(role, rest) if role in ("user", "tool") else _environment_turns("user", added)
