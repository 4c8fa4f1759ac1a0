"""Finding the dataset row that a logged prompt was made from.

A dataset holds messages or bare text. A log holds messages, or the text that a chat template made of them, and the
training script may have put instructions around the question. So a row matches where its question (its last user
turn) stands inside the logged prompt. A wrong match would grade against a wrong answer, so a doubtful one is none.
"""

import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

# Decoding drops special tokens, and a processor replaces the marks for images.
_DROPPED = re.compile(r"<[|｜][^<>\s]{1,40}[|｜]>|<(?:image|video|audio|/?s|bos|eos|(?:start|end)_of_turn)>")
_WORD_OR_SIGN = re.compile(r"[0-9]+|[A-Za-z]+|\S")
# Beside these, a question is only part of a longer number or formula: "2 + 3" in "2 + 3.5", or in "2 + 3 + 4".
_GOES_ON = re.compile(r"[0-9]|[.,][0-9]| ?[-+*/^×÷] ?[0-9(]")
_CAME_BEFORE = re.compile(r"(?:[0-9][.,]?|[0-9)] ?[+*/^×÷] ?|[0-9)] ?- ?|-)$")
HEAD = 4


@dataclass(frozen=True)
class _Found:
    question: str
    template: tuple[str, str]
    """The rest of the logged prompt, before and after it."""


class PromptIndex:
    """A dataset's prompts, each text or a list of messages."""

    def __init__(self, prompts: Sequence[Any]) -> None:
        self._prompts = prompts
        self._rows: dict[str, list[int]] = {}
        for row, prompt in enumerate(prompts):
            if question := plain_question(prompt):
                self._rows.setdefault(question, []).append(row)
        self._sorted = sorted(self._rows)
        self._shorter = _longest_prefixes(self._sorted)
        self._heads = {question[:HEAD] for question in self._sorted}
        self._head_sizes = sorted(set(map(len, self._heads)))
        self._longest = max(map(len, self._sorted), default=0)

    def match(self, prompts: Sequence[Any]) -> list[list[int]]:
        """For each logged prompt, the rows that it may have been made from: none, one, or several with one question.

        Give all of a file's prompts at once. What they have in common tells the template from the question.
        """
        texts = [" ".join(text for _, text in _turns(prompt)) for prompt in prompts]
        last_turns = dict(zip(texts, map(plain_question, prompts), strict=True))
        questions = {text: last for text, last in last_turns.items() if last in self._rows}
        found = {text: self._questions_in(text) for text in last_turns if text not in questions}
        questions |= _choose(found)
        rows = {text: self._fitting(self._rows[question], text) for text, question in questions.items()}
        return [rows.get(text, []) for text in texts]

    def _questions_in(self, text: str) -> list[_Found]:
        """Those that stand in the text, and not merely inside a longer one."""
        found, reached = [], 0
        for start in (word.start() for word in _WORD_OR_SIGN.finditer(text)):
            if not any(text[start : start + size] in self._heads for size in self._head_sizes):
                continue
            for question in self._prefixes_of(text[start : start + self._longest]):
                end = start + len(question)
                if end > reached and _stands_alone(text, start, end):
                    found.append(_Found(question, (text[:start], text[end:])))
                    reached = end
        return found

    def _prefixes_of(self, text: str) -> Iterator[str]:
        """The questions that the text starts with, longest first. Each is also a prefix of the question that sorts
        just before the text, so one search finds them, however many rows start with the same instruction."""
        place = bisect_right(self._sorted, text) - 1
        while place >= 0:
            if text.startswith(self._sorted[place]):
                yield self._sorted[place]
            place = self._shorter[place]

    def _fitting(self, rows: list[int], text: str) -> list[int]:
        """Of rows with one question, those whose other turns fit best. A script may replace the system prompt,
        but a row with another user turn is another conversation."""
        fits = {}
        for row in rows:
            turns = _turns(self._prompts[row])
            if all(said in text for role, said in turns if role == "user"):
                context = [said for role, said in turns[: _last_user_turn(turns)]]
                fits[row] = all(said in text for said in context), sum(len(said) for said in context if said in text)
        best = max(fits.values(), default=None)
        return [row for row, fit in fits.items() if fit == best]


def _choose(found: dict[str, list[_Found]]) -> Iterator[tuple[str, str]]:
    """Each prompt's own question. A worked example in the template, or a question that is only the start of the
    real one, is a dataset row too. The real one leaves a template that other prompts share."""
    templates = Counter(one.template for candidates in found.values() for one in candidates)
    appearances = Counter(question for candidates in found.values() for question in {c.question for c in candidates})
    shared = [template for template, count in templates.most_common(20) if count > 1]
    for text, candidates in found.items():
        if any(templates[one.template] > 1 for one in candidates):
            yield text, max(candidates, key=lambda one: (templates[one.template], len(one.question))).question
            continue
        own = [one for one in candidates if appearances[one.question] == 1]
        if len(own) == 1 and not any(_extends(own[0].template, template) for template in shared):
            yield text, own[0].question


def _extends(template: tuple[str, str], usual: tuple[str, str]) -> bool:
    """Whether the prompt has the usual template, with more than this question in it."""
    return template[0].startswith(usual[0]) and template[1].endswith(usual[1])


def _stands_alone(text: str, start: int, end: int) -> bool:
    if text[end - 1].isdigit() and _GOES_ON.match(text, end):
        return False
    return not (text[start].isdigit() and _CAME_BEFORE.search(text, max(0, start - 4), start))


def _longest_prefixes(ordered: list[str]) -> list[int]:
    """For each of some sorted strings, the place of the longest other one that it starts with, or -1."""
    places: list[int] = []
    for place, text in enumerate(ordered):
        before = place - 1
        while before >= 0 and not text.startswith(ordered[before]):
            before = places[before]
        places.append(before)
    return places


def plain_question(prompt: Any) -> str:
    """The last user turn, in the form that is compared."""
    turns = _turns(prompt)
    return turns[_last_user_turn(turns)][1] if turns else ""


def _last_user_turn(turns: list[tuple[str, str]]) -> int:
    return max((place for place, (role, _) in enumerate(turns) if role == "user"), default=len(turns) - 1)


def _turns(prompt: Any) -> list[tuple[str, str]]:
    """Each turn's role and its text, in the form that is compared. Bare text is one user turn."""
    if prompt is None:
        return []
    if not isinstance(prompt, list):
        return [("user", _normalised(str(prompt)))]
    turns = []
    for message in prompt:
        message = message if isinstance(message, dict) else {"content": message}
        role = message.get("role") or message.get("from") or "user"
        content = message.get("content", message.get("value"))
        parts = content if isinstance(content, list) else [content]
        text = " ".join(str((part.get("text") if isinstance(part, dict) else part) or "") for part in parts)
        turns.append(("user" if role == "human" else role, _normalised(text)))
    return turns


def _normalised(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", _DROPPED.sub(" ", text)).split())
