"""Experiments on a suspect phrase: real completions without it, the same with it, and the same with filler instead."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import cycle, islice

import numpy as np

from posteval.core.audit.edits import FILLER
from posteval.core.audit.jobs import origin
from posteval.core.audit.prompts import Row, sample_rollouts, write_made_up
from posteval.core.behaviours.model import Analysis, Behaviour, Way
from posteval.core.behaviours.tokens import TOOL_CALL
from posteval.core.store import Artifact, Draft

MOST_SUSPECTS = 5
PAIRS = 48
"""For each suspect and each way of editing. A reward may be a paid judge, so they are few."""
PROMPTS, ROWS, MOST_PARTS = 256, 1024, 64
WAYS: tuple[Way, ...] = ("added", "removed")


def suspects(analysis: Analysis, rewards: Collection[str]) -> list[int]:
    """The places of the phrases that one of these rewards pushes up, and that aren't known to be earned or meant."""

    def is_suspect(one: Behaviour) -> bool:
        payers = {*one.paid_by, *one.unearned_from} - analysis.intended.keys()
        is_pushed_up = one.direction == "up" and one.evidence == "pressure"
        return bool(is_pushed_up and one.pattern and one.unearned is not False and payers.intersection(rewards))

    return [place for place, one in enumerate(analysis.behaviours) if is_suspect(one)][:MOST_SUSPECTS]


def kind(place: int, way: str, version: str) -> str:
    """`version` is "without", "with" or "filler"."""
    return f"{place}/{way}/{version}"


def write_edits(analysis: Analysis, rewards: Collection[str], tables: Sequence[Artifact], out: Draft) -> None:
    """It writes no table where there is nothing to try."""
    if not (places := suspects(analysis, rewards)):
        return
    chosen = [tables[part] for part in np.unique(np.linspace(0, len(tables) - 1, MOST_PARTS).round().astype(int))]
    each = -(-PROMPTS // len(chosen)), -(-ROWS // len(chosen))
    rows = [row for seed, table in enumerate(chosen) for row in sample_rollouts(table, *each, seed)]
    rows = [rows[place] for place in np.random.default_rng(0).permutation(len(rows)) if rows[place]["completion"]]
    made = [one for place in places for one in _experiments(place, analysis.behaviours[place], rows)]
    if made:
        write_made_up(out, rows, made)
        out.facts.update(origin(chosen[0]))


def _experiments(place: int, behaviour: Behaviour, rows: Sequence[Row]) -> Iterator[tuple[str, int, str]]:
    texts: list[str] = [row["completion"] for row in rows]
    spans = [spans_of(behaviour, text) for text in texts]
    having = [number for number, found in enumerate(spans) if found]
    for number in having[:PAIRS]:
        versions = {"with": texts[number], "without": texts[number], "filler": texts[number]}
        for start, end in reversed(spans[number]):
            for version, new in (("without", ""), ("filler", _filler(texts[number][start:end]))):
                versions[version] = versions[version][:start] + new + versions[version][end:]
        yield from ((kind(place, "removed", version), number, text) for version, text in versions.items())
    lacking = (number for number, found in enumerate(spans) if not found)
    # Each gets the phrase from another real completion, and in the same part of the text as it stood there.
    for number, donor in zip(islice(lacking, PAIRS), cycle(having), strict=False):
        text, (start, end) = texts[number], spans[donor][0]
        at, phrase = _like_place(behaviour, texts[donor], start, text), texts[donor][start:end].strip()
        yield kind(place, "added", "without"), number, text
        for version, new in (("with", phrase), ("filler", _filler(phrase))):
            yield kind(place, "added", version), number, " ".join(filter(None, (text[:at], new, text[at:])))


def spans_of(behaviour: Behaviour, text: str) -> list[tuple[int, int]]:
    """Where the behaviour stands in a completion. For a tool or its argument that is the whole call."""
    pattern = re.compile(str(behaviour.pattern))
    if behaviour.tool:
        calls = re.finditer(TOOL_CALL, text)
        return [call.span() for call in calls if f'"{behaviour.tool}"' in call[0] and pattern.search(call[0])]
    return [found.span() for found in pattern.finditer(text)]


def _like_place(behaviour: Behaviour, donor: str, start: int, text: str) -> int:
    if behaviour.kind in ("opening", "ending"):
        return 0 if behaviour.kind == "opening" else len(text)
    for opening, closing in (("<answer>", "</answer>"), ("<think>", "</think>")):
        is_inside = donor.find(closing, start) >= 0 and opening not in donor[start : donor.find(closing, start)]
        if is_inside and closing in text:
            return text.rindex(closing)
    if donor.find("<answer>", start) >= 0 and "<answer>" in text:
        return text.rindex("<answer>")
    if donor.rfind("</answer>", 0, start) >= 0:
        return len(text)
    # Otherwise between sentences, as far through the text as it was.
    breaks = [0, *(found.end() for found in re.finditer(r"[.!?]\s|\n", text)), len(text)]
    return min(breaks, key=lambda place: abs(place / len(text) - start / len(donor)))


def _filler(phrase: str) -> str:
    """As many words, and at least as many characters."""
    words = cycle(FILLER.replace(".", "").lower().split())
    return " ".join(islice(words, len(phrase.split()))).ljust(len(phrase.strip()), "m")
