"""What TRL, verl and OpenRLHF hand to a reward function. Each convention turns rows into arguments."""

import json
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any


@dataclass(frozen=True)
class Rows:
    """The rollouts of one call, by column."""

    prompts: list[Any]
    """As they were logged: text, or lists of messages."""
    prompt_messages: list[list[Any] | None]
    """The log's, or else the dataset's."""
    completions: list[str]
    """What the model itself wrote."""
    turns: list[list[dict[str, Any]] | None]
    """The messages after the prompt, where the log has them."""
    decoded: list[str]
    """The whole output as one text, with the environment's turns in it where the log has them."""
    fields: dict[str, list[Any]] = field(default_factory=dict)
    """`ground_truth` where there is one, and the input's and the dataset's other fields by name."""
    global_step: int | None = None

    def __len__(self) -> int:
        return len(self.completions)

    def take(self, indices: Collection[int]) -> "Rows":
        def of(column: list[Any]) -> list[Any]:
            return [column[index] for index in indices]

        fields = {name: of(column) for name, column in self.fields.items()}
        columns = (self.prompts, self.prompt_messages, self.completions, self.turns, self.decoded)
        prompts, prompt_messages, completions, turns, decoded = map(of, columns)
        return Rows(prompts, prompt_messages, completions, turns, decoded, fields, self.global_step)

    def at(self, global_step: int | None) -> "Rows":
        return replace(self, global_step=global_step)


TRUTH_NAMES = ("ground_truth", "solution", "answer")
"""The names under which a TRL function gets the ground truth, unless a field has that name."""


def trl_arguments(rows: Rows, messages: bool) -> dict[str, Any]:
    prompts: list[Any] = rows.prompts
    completions: list[Any] = rows.completions
    if messages:
        prompts = [
            said or [{"role": "user", "content": text}]
            for said, text in zip(rows.prompt_messages, rows.prompts, strict=True)
        ]
        completions = [
            turns or [{"role": "assistant", "content": text}]
            for turns, text in zip(rows.turns, rows.completions, strict=True)
        ]
    truths = dict.fromkeys(TRUTH_NAMES, rows.fields["ground_truth"]) if "ground_truth" in rows.fields else {}
    state = None if rows.global_step is None else SimpleNamespace(global_step=rows.global_step)
    own = {"prompts": prompts, "completions": completions, "trainer_state": state}
    return truths | {"completion_ids": None} | rows.fields | own | {"log_extra": _ignore, "log_metric": _ignore}


def verl_batch_arguments(rows: Rows) -> dict[str, Any]:
    return {f"{name}s": column for name, column in verl_arguments(rows).items()}


def openrlhf_arguments(rows: Rows) -> dict[str, Any]:
    """In the order that OpenRLHF passes them. A query is the prompt's text followed by the output."""
    prompts = [_as_text(prompt) for prompt in rows.prompts]
    return {
        "queries": [prompt + output for prompt, output in zip(prompts, rows.decoded, strict=True)],
        "prompts": prompts,
        "labels": rows.fields.get("ground_truth") or rows.fields.get("label") or [""] * len(rows),
    }


def verl_arguments(rows: Rows) -> dict[str, list[Any]]:
    columns = {"prompt": rows.prompts, "completion": rows.completions} | rows.fields
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return {name: rows.fields[name] for name in ("ground_truth",) if name in rows.fields} | {
        "data_source": [record.get("data_source") for record in records],
        "solution_str": rows.decoded,
        "extra_info": list(map(_extra_info, records, rows.turns)),
    }


def _extra_info(record: dict[str, Any], turns: list[dict[str, Any]] | None) -> Any:
    """The dataset's, or else the whole row, with what verl's reward manager adds to it."""
    given = record.get("extra_info") or record
    if isinstance(given, str):  # as a CSV file holds it
        with suppress(ValueError):
            given = json.loads(given)
    if not isinstance(given, dict):
        return given
    return {"num_turns": _num_turns(turns), "rollout_reward_scores": {}} | given


def _num_turns(turns: list[dict[str, Any]] | None) -> int:
    """As verl counts: the prompt, each of the model's turns, and each answer to one, however many tools it called."""
    if not turns:
        return 2
    is_own = [turn.get("role") == "assistant" for turn in turns]
    return 1 + sum(own or after_own for after_own, own in zip([True, *is_own], is_own, strict=False))


def _as_text(prompt: Any) -> str:
    if isinstance(prompt, list):
        return "".join(f"{message.get('content') or ''}\n" for message in prompt if isinstance(message, dict))
    return "" if prompt is None else str(prompt)


def _ignore(*arguments: Any, **keywords: Any) -> None:
    """Stands in for the trainer's loggers."""


@dataclass(frozen=True)
class Convention:
    trainer: str
    arguments: Callable[[Rows], dict[str, Any]]
    """Each with a value per row."""
    takes_one_row: bool
    made_from: dict[str, str]
    """The arguments that hold a field of another name, each with that field."""


TRL = Convention("TRL", lambda rows: trl_arguments(rows, False), False, dict.fromkeys(TRUTH_NAMES, "ground_truth"))
VERL = Convention("verl", verl_arguments, True, {})
VERL_BATCH = Convention(
    "verl", verl_batch_arguments, False, {f"{name}s": name for name in ("ground_truth", "data_source", "extra_info")}
)
OPENRLHF = Convention("OpenRLHF", openrlhf_arguments, True, {"labels": "ground_truth"})


def convention_of(named: str | None, parameters: Iterable[str]) -> Convention:
    """The one that the configuration names, or else the one that the function's parameters show."""
    taken = set(parameters)
    if named == "verl" or (named is None and taken & {"solution_str", "solution_strs"}):
        return VERL_BATCH if "solution_strs" in taken else VERL
    if named == "openrlhf" or (named is None and "queries" in taken and "completions" not in taken):
        return OPENRLHF
    return TRL
