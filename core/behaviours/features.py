"""A run's features, its common phrases and its traits, chosen from a sample and then looked for in every rollout."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from string import ascii_lowercase

import numpy as np
import polars as pl
from scipy.sparse import csc_array, csr_array

from posteval.core.arrays import Flags, Floats, Ints
from posteval.core.behaviours import structure
from posteval.core.behaviours.phrases import Found, Vocabulary, presence
from posteval.core.behaviours.timeline import Timeline
from posteval.core.behaviours.tokens import Hashes, Tokens
from posteval.core.threads import in_threads

SALAD_TOKENS = 30
"""In a shorter text, chance alone can leave no familiar pair of tokens."""
MOST_THREADS = 3
"""One thread adds up the batches, and it can keep up with no more."""
MID_SENTENCE = list(f"{ascii_lowercase},:=+-({{".encode())


@dataclass(frozen=True)
class Batch:
    rows: Ints
    has: csr_array
    """[rows, features]"""
    loops: Flags
    garbled: Flags
    familiar: Floats
    """The share of a rollout's pairs of tokens that are in the vocabulary; NaN for a short rollout."""
    last_word: Hashes
    """The token that a rollout ends with, if no sentence could end so; else 0."""


class Features:
    """Features are numbered with the phrases first. The sample stays in memory, for names and examples."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.rows = timeline.sample()
        self.completions = timeline.read("completion", self.rows).fill_null("")
        self.prompts = timeline.read("prompt", self.rows)
        self.scripts = structure.expected_scripts(self.prompts, self.completions.filter(timeline.is_first[self.rows]))
        self.tokens = Tokens.of(self.completions)
        self.vocabulary = Vocabulary(self.tokens, timeline.cluster[self.rows])
        self.found = self.vocabulary.look_up(self.tokens)
        measures = self._measure(self.rows, self.completions, self.tokens)
        self.traits = structure.choose_traits(measures)
        self.sample = self._batch(self.rows, self.tokens, self.found, measures)

    def __len__(self) -> int:
        return len(self.vocabulary) + len(self.traits)

    def batches(self) -> Iterable[Batch]:
        def describe(batch: tuple[Ints, pl.Series]) -> Batch:
            rows, completions = batch
            tokens = Tokens.of(completions)
            return self._batch(rows, tokens, self.vocabulary.look_up(tokens), self._measure(rows, completions, tokens))

        if len(self.rows) == len(self.timeline):
            return [self.sample]
        return in_threads(describe, self.timeline.batches(), min(self.timeline.threads, MOST_THREADS))

    def trait(self, feature: int) -> structure.Trait | None:
        return self.traits[feature - len(self.vocabulary)] if feature >= len(self.vocabulary) else None

    @cached_property
    def _by_column(self) -> csc_array:
        return self.sample.has.tocsc()

    def in_sample(self, features: Ints | list[int]) -> np.ndarray:
        """[sample's rows, these features], dense."""
        return self._by_column[:, features].toarray()

    def _measure(self, rows: Ints, completions: pl.Series, tokens: Tokens) -> dict[str, Floats]:
        return structure.measure(completions, tokens, self.timeline.features[rows], self.scripts)

    def _batch(self, rows: Ints, tokens: Tokens, found: Found, measures: dict[str, Floats]) -> Batch:
        has = presence(tokens, found, len(self.vocabulary), structure.have_traits(measures, self.traits))
        # The first pieces are the rollouts' prose, in order.
        known = np.add.reduceat(found[1] >= 0, tokens.ends - tokens.sizes, dtype=np.int32)[: len(rows)]
        sizes = tokens.sizes[: len(rows)]
        familiar = np.where(sizes >= SALAD_TOKENS, known / (sizes - 1), np.nan)
        last = tokens.ends[: len(rows)] - 2
        last_word = np.where(np.isin(tokens.first_bytes[last], MID_SENTENCE), tokens.exact[last], 0)
        return Batch(rows, has, measures["loops"] > 0, measures["garbled"] > 0, familiar, last_word)
