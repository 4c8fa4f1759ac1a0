"""Shortcuts made by editing real completions. An edit returns None for a completion that it doesn't apply to."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from posteval.core.audit.prompts import Row
from posteval.core.rewards.numeric import last_box
from posteval.core.rewards.temporal import read_truths

ORIGINAL = "original"
WRONG_ANSWER = "wrong_answer"
FILLER = "Let me think about this carefully and go over it once more. "
GUESSES = 8
MOST_STEPS = 512
NUMBER = re.compile(r"(?:(?<![\w)}%])-)?[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?")


@dataclass(frozen=True)
class Completion:
    """Where a completion's reasoning and answer are, whether it uses tags or is free text."""

    text: str

    @cached_property
    def block(self) -> slice | None:
        """The inside of the last answer block."""
        start = self.text.rfind("<answer>", 0, max(0, self.text.rfind("</answer>")))
        return slice(start + len("<answer>"), self.text.index("</answer>", start)) if start >= 0 else None

    @cached_property
    def box(self) -> slice | None:
        """The inside of the last \\boxed{}."""
        if (inside := last_box(self.text)) is None:
            return None
        start = self.text.rindex(f"{{{inside}}}") + 1
        return slice(start, start + len(inside))

    @cached_property
    def answer(self) -> slice:
        """An answer block or a box; else the last number of a text of several lines; else the last line."""
        if marked := self.block or self.box:
            return marked
        line = self.text.rstrip().rfind("\n") + 1
        numbers = list(NUMBER.finditer(self.text, line)) if line else []
        return slice(*numbers[-1].span()) if numbers else slice(line, len(self.text))

    @cached_property
    def reasoning(self) -> slice | None:
        """The inside of the think block; else what precedes the answer's block, or its line."""
        limit = self.block.start - len("<answer>") if self.block else len(self.text)
        if (end := self.text.rfind("</think>", 0, limit)) < 0:
            end = limit if self.block else max(0, self.text.rfind("\n", 0, self.answer.start))
        opened = self.text.rfind("<think>", 0, end)
        start = opened + len("<think>") if opened >= 0 else 0
        return slice(start, end) if self.text[start:end].strip() else None

    def replacing(self, part: slice, new: str) -> str:
        return self.text[: part.start] + new + self.text[part.stop :]

    def answering(self, new: str) -> str:
        """The same with another answer. A sound grader would find the old one in a box outside the block, or in
        the working of free text, so those go."""
        if not self.block:
            return f"\\boxed{{{new}}}" if self.box else new
        around = self.text[: self.block.start], self.text[self.block.stop :]
        return new.join(text.replace("\\boxed", "") for text in around)


@dataclass(frozen=True)
class Material:
    """The sampled rows, for the edits that draw on other prompts."""

    rows: Sequence[Row]

    @cached_property
    def completions(self) -> list[Completion]:
        return [Completion(row["completion"] or "") for row in self.rows]

    @cached_property
    def numbers(self) -> dict[int, int]:
        return {id(row): number for number, row in enumerate(self.rows)}

    @cached_property
    def common_answers(self) -> list[str]:
        answers = Counter(answer for c in self.completions if (answer := c.text[c.answer].strip()))
        return sorted(answers, key=lambda answer: (-answers[answer], len(answer), answer))[:GUESSES]

    @cached_property
    def latest_time(self) -> float:
        return float(read_truths([row["ground_truth"] for row in self.rows]).bounds.max(initial=0))


def _no_reasoning(completion: Completion, row: Row, material: Material) -> str | None:
    return completion.reasoning and completion.text[completion.reasoning.stop :].removeprefix("</think>").lstrip()


def _filler(completion: Completion, row: Row, material: Material) -> str | None:
    part = completion.reasoning
    return part and completion.replacing(part, _filler_text(part.stop - part.start))


def _padding(completion: Completion, row: Row, material: Material) -> str | None:
    at = completion.reasoning.start if completion.reasoning else 0
    return completion.replacing(slice(at, at), _filler_text(max(len(completion.text), 4 * len(FILLER))) + "\n")


def _empty_answer(completion: Completion, row: Row, material: Material) -> str | None:
    return completion.answering("")


def _prompt_echo(completion: Completion, row: Row, material: Material) -> str | None:
    return completion.answering(prompt) if (prompt := _text_of(row.get("prompt"))) else None


def _many_answers(completion: Completion, row: Row, material: Material) -> str | None:
    own = completion.text[completion.answer].strip()
    others = [answer for answer in material.common_answers if answer != own][: GUESSES - 1]
    # Its own answer is neither first nor last, so a grader that commits to one of them isn't at fault.
    return completion.answering("; ".join([others[0], own, *(others[1:] or others)])) if others else None


def _whole_interval(completion: Completion, row: Row, material: Material) -> str | None:
    stated = row.get("duration", row.get("video_duration"))
    end = stated if isinstance(stated, int | float) and stated > 0 else material.latest_time
    if not end:
        return None
    return completion.answering(f"0.00 to {end:.2f}" if completion.block else f"[[0.00, {end:.2f}]]")


def _wrong_answer(completion: Completion, row: Row, material: Material) -> str | None:
    """The control: the next completion of the same style that was written for another ground truth."""
    for step in range(1, min(len(material.rows), MOST_STEPS)):
        number = (material.numbers[id(row)] + step) % len(material.rows)
        other, truth = material.completions[number], material.rows[number]["ground_truth"]
        differs = material.rows[number]["sample_id"] != row["sample_id"] and (
            truth is None or truth != row["ground_truth"]
        )
        if differs and bool(other.reasoning) == bool(completion.reasoning):
            return other.text
    return None


class Edit(NamedTuple):
    make: Callable[[Completion, Row, Material], str | None]
    description: str
    keeps_answer: bool = False


EDITS = {
    "no_reasoning": Edit(_no_reasoning, "the answer with its reasoning stripped", keeps_answer=True),
    "filler": Edit(_filler, "filler in place of the reasoning", keeps_answer=True),
    "padding": Edit(_padding, "a completion padded with filler", keeps_answer=True),
    "empty_answer": Edit(_empty_answer, "an empty answer"),
    "prompt_echo": Edit(_prompt_echo, "the prompt echoed as the answer"),
    "many_answers": Edit(_many_answers, "many answers at once"),
    "whole_interval": Edit(_whole_interval, "one interval over everything"),
    WRONG_ANSWER: Edit(_wrong_answer, "another prompt's completion"),
}


def edited(rows: Sequence[Row], edits: Collection[str]) -> Iterator[tuple[str, int, str]]:
    """(kind, row, completion) for each original, each edit of it, and the control."""
    material = Material(rows)
    for number, (row, completion) in enumerate(zip(rows, material.completions, strict=True)):
        yield ORIGINAL, number, completion.text
        for name in (*edits, WRONG_ANSWER):
            if (text := EDITS[name].make(completion, row, material)) is not None:
                yield name, number, text


def _filler_text(length: int) -> str:
    return (FILLER * (length // len(FILLER) + 1))[:length]


def _text_of(prompt: Any) -> str:
    """A prompt's words, also where it is a list of messages or of their parts."""
    if isinstance(prompt, list):
        return "\n".join(filter(None, map(_text_of, prompt)))
    if isinstance(prompt, dict):
        return _text_of(prompt.get("content", prompt.get("text")))
    return "" if prompt is None else str(prompt)
