"""From a feature's number back to words: the phrase as the model wrote it, with the context that it always has."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from posteval.core.arrays import Ints
from posteval.core.behaviours.features import Features
from posteval.core.behaviours.model import Definition, Kind
from posteval.core.behaviours.tokens import END, LONG_NUMBER, NUMBER, START

ALWAYS = 0.98
"""A phrase is lengthened while this share of the rollouts that have it have the longer one, so its rates still hold."""
LONGEST = 12
SIZES = ("length", "reasoning_length", "lines")


@dataclass(frozen=True)
class Wording:
    name: str
    kind: Kind
    phrase: str | None = None
    pattern: str | None = None
    tool: str | None = None


@dataclass(frozen=True)
class Word:
    text: str
    varies: bool
    """It is a number, and other rollouts have another in its place."""

    @property
    def shown(self) -> str:
        if not self.varies:
            return self.text
        return "‹long number›" if len(self.text) >= LONG_NUMBER else "‹n›"


class Namer:
    def __init__(self, features: Features) -> None:
        self.features, self.tokens = features, features.tokens
        # One place where each phrase occurs. Those that aren't in the vocabulary all go to the spare last entry.
        self._places = np.zeros(len(features.vocabulary) + 1, np.int64)
        self._places[features.found.ravel()] = np.arange(features.found.size)

    def _occurrence(self, feature: int) -> tuple[int, int]:
        """Its first token, and how many it has."""
        size, start = divmod(int(self._places[feature]), len(self.tokens))
        return start, size + 1

    def parts(self, feature: int) -> set[int | str]:
        """A phrase's tokens, or what a trait measures."""
        if trait := self.features.trait(feature):
            return {"size" if trait.measure in SIZES and trait.above else trait.measure}
        start, size = self._occurrence(feature)
        return set(self.tokens.folded[start : start + size].tolist())

    def readability(self, feature: int) -> float:
        """About its number of letters and numbers, and a little more where it has a place in the text."""
        if self.features.trait(feature):
            return 8
        words = self.tokens.words(*self._occurrence(feature))
        if words == [START]:
            return 100  # that a tool was called, rather than the arguments that it always gets
        letters = [sum(map(str.isalpha, word)) or int(word[0].isdigit()) for word in words if word not in (START, END)]
        if not any(letters):
            return 0
        return sum(letters) - letters.count(0) / 4 + (3 if len(letters) < len(words) else 0)

    def phrase(self, feature: int) -> str | None:
        """One instance, with no context."""
        if self.features.trait(feature):
            return None
        return self.tokens.text(*self._occurrence(feature)).strip(START + END).strip() or None

    def definition(self, feature: int) -> Definition:
        if trait := self.features.trait(feature):
            scripts = self.features.scripts
            return Definition(measure=trait.measure, limit=trait.limit, above=trait.above, scripts=scripts)
        start, size = self._occurrence(feature)
        return Definition(tokens=self.tokens.words(start, size), tool=self.tokens.tool_at(start))

    def wording(self, feature: int) -> Wording:
        if trait := self.features.trait(feature):
            return Wording(trait.name, "structure")
        start, size = self._occurrence(feature)
        tool = self.tokens.tool_at(start)
        if tool and self.tokens.words(start, size) == [START]:
            return Wording(f"calls {tool}", "tool", tool, f'(?<="name": "){re.escape(tool)}(?=")', tool)

        starts, size = self._lengthened(np.flatnonzero(self.features.found[size - 1] == feature), size)
        instances = {start: self.tokens.text(start, size) for start in starts[:: max(1, len(starts) // 30)].tolist()}
        usual = Counter(instances.values()).most_common(1)[0][0]
        start = next(start for start, text in instances.items() if text == usual)
        if not (phrase := usual.strip(START + END).strip()):
            return Wording(f"calls {tool} with no arguments" if tool else "no text", "structure")
        exact = self.tokens.exact[starts[:, None] + np.arange(size)]
        # Only numbers can vary. One that never does stays in the name, since it may be the very feature.
        tokens = zip(self.tokens.words(start, size), (exact != exact[0]).any(axis=0).tolist(), strict=True)
        words = [Word(text, varies) for text, varies in tokens if text not in (START, END)]
        pattern, shown = _pattern(words, in_json=tool is not None), _shown(phrase, words)
        if tool:
            return Wording(f"calls {tool} with “{shown}”", "argument", phrase, pattern, tool)
        if usual.startswith(START) and usual.endswith(END):
            return Wording(f"says only “{shown}”", "opening", phrase, rf"^\s*{pattern}\s*$")
        if usual.startswith(START):
            return Wording(f"opens with “{shown}”", "opening", phrase, rf"^\s*{pattern}")
        if usual.endswith(END):
            return Wording(f"ends with “{shown}”", "ending", phrase, rf"{pattern}\s*$")
        return Wording(f"“{shown}”", "phrase", phrase, pattern)

    def _lengthened(self, starts: Ints, size: int) -> tuple[Ints, int]:
        def rollouts(places: Ints) -> int:
            return int(np.count_nonzero(np.bincount(self.tokens.row[places])))

        needed = ALWAYS * rollouts(starts)
        for mark in (END, START):
            while size < LONGEST and mark not in self.tokens.text(starts[0], size):
                neighbours = self.tokens.folded[starts + size if mark == END else starts - 1]
                values, counts = np.unique(neighbours, return_counts=True)
                kept = starts[neighbours == values[counts.argmax()]]
                if rollouts(kept) < needed:
                    break
                starts, size = (kept if mark == END else kept - 1), size + 1
        return starts, size


def _shown(phrase: str, words: list[Word]) -> str:
    """On one line, with a placeholder for each number that varies."""
    numbers = (word.shown for word in words if re.fullmatch(NUMBER, word.text))
    return " ".join(re.sub(NUMBER, lambda _: next(numbers), phrase).split())


def _pattern(words: list[Word], *, in_json: bool) -> str:
    parts = [NUMBER if word.varies else re.escape(word.text) for word in words]
    if in_json:
        return r"(?:\s|\\[nrt])*".join(parts)
    return _edge(words[0].text[0], "(?<!{})") + r"\s*".join(parts) + _edge(words[-1].text[-1], "(?!{})")


def _edge(character: str, lookaround: str) -> str:
    """Keeps a word from matching inside a longer one."""
    if not character.isascii() or not character.isalnum():
        return ""
    return lookaround.format("[0-9]" if character.isdigit() else "[A-Za-z_]")
