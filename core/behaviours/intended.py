"""Which rewards are meant to pay at equal correctness.

A format reward and a length penalty are. They are recognised by what they do, not by their names: the first is a
function of a completion's markup, and the second falls with its length.
"""

import re
from collections.abc import Collection
from functools import cached_property

import numpy as np
import polars as pl
from scipy.optimize import isotonic_regression

from posteval.core.arrays import Flags, Floats, ratio
from posteval.core.behaviours.earned import slope_on, within_cells
from posteval.core.behaviours.naming import Namer
from posteval.core.behaviours.tokens import NUMBER, TOOL_CALL
from posteval.core.results.statistics import ROUND_OFF

EXPLAINED = 0.8
"""The share of a reward's variance at equal correctness that markup or length must explain. For a rule they explain
nearly all of it (characters stand in for tokens). For a learned judge that merely likes them, they explain little."""
TAG = r"\s*</?[A-Za-z_]+>\s*"
MARKERS = r"\\boxed|####|```|(?i:answer:|answer is)"
MARKUP = rf"(?:{TAG})+|{MARKERS}"
USUAL_TAG = r"</?[A-Za-z_]*(?i:think|thought|reason|work|answer|solution)[A-Za-z_]*>"
"""Any other tag may be the model's own invention, as in <verified>, and doesn't show that a reward is for format."""
MOST_RIVALS = 30


def intended_rewards(namer: Namer, declared: Collection[str]) -> dict[str, str]:
    """Each such reward, with the reason: "declared", or the kind of reward that it behaves like."""
    features = namer.features
    timeline, rows = features.timeline, features.rows
    truth = np.zeros(len(rows)) if timeline.truth is None else timeline.truth[rows]
    shape = timeline.features[rows].hstack(_markup(features.completions))
    intended = {}
    for name, paid in timeline.paid.items():
        known = ~np.isnan(paid[rows] + truth)
        if name in declared:
            intended[name] = "declared"
        elif known.any() and (kind := Pay(namer, known, paid[rows][known], truth[known], shape.filter(known)).kind()):
            intended[name] = kind
    return intended


def _markup(completions: pl.Series) -> pl.DataFrame:
    """`arrangement` numbers each way to set out tags and answer markers, with the space around the tags."""
    text = pl.first().str.replace_all(TOOL_CALL, "call")
    parts = completions.to_frame().select(
        marks=text.str.extract_all(MARKUP).list.join("…"),
        opens=text.str.contains(rf"^\s*{USUAL_TAG}"),
        closes=text.str.contains(rf"{USUAL_TAG}\s*$"),
        is_json=text.str.contains(r'(?s)^\s*\{\s*".*\}\s*$'),
        # A pattern whose dot doesn't match a line break pays only for text on one line.
        one_line=~text.str.replace_all(TAG, "").str.contains("\n", literal=True),
        answers_in_digits=text.str.contains(r"<answer>\s*[0-9]+\s*</answer>|^\s*[0-9]+\s*$"),
    )
    kinds_of_mark = pl.col("marks").str.extract_all(f"{USUAL_TAG}|{MARKERS}").list.n_unique()
    tidiness = kinds_of_mark + pl.col("opens") + pl.col("closes") + pl.col("is_json")
    return parts.select(arrangement=pl.struct(pl.all()).rank("dense"), tidiness=tidiness)


class Pay:
    """What one reward pays beyond correctness, on the rows of the sample that are `known`."""

    def __init__(self, namer: Namer, known: Flags, paid: Floats, truth: Floats, shape: pl.DataFrame) -> None:
        self.namer, self.known, self.shape = namer, known, shape
        tenths = (10 * (truth - truth.min()) / (float(np.ptp(truth)) or 1)).round()
        self.level = np.unique(tenths, return_inverse=True)[1]
        self.left, self.variance = within_cells(paid - slope_on(paid, truth) * truth, self.level)
        self.varies = self.variance > ROUND_OFF * paid.var()

    def kind(self) -> str | None:
        if not self.varies:
            return None
        left, level = self.left, self.level
        if self._is_explained(within_cells(left - self._falling_fit(left), level)[1], if_no_phrase_does_as_well=True):
            return "length penalty"
        # Markup also tells several answers from one, and reasoning from none. No format is meant to prefer those.
        answered = (self.shape["answers"] > 0).to_numpy()
        shortcuts = self.shape["answers"] > 1, self.shape["reasoning_length"] == 0
        if any(self._prefers(shortcut, answered) for shortcut in shortcuts):
            return None
        # A phrase after the last tag changes the markup too, but leaves it no tidier.
        is_doubtful = not self._prefers(self.shape["tidiness"], np.ones(len(left), bool))
        cell = self.shape["arrangement"].to_numpy() * (level.max() + 1) + level
        beyond_markup, remaining = within_cells(left, cell)
        if self._is_explained(remaining, if_no_phrase_does_as_well=is_doubtful):
            return "format"
        remaining = within_cells(left - self._falling_fit(beyond_markup), cell)[1]
        return "format and length penalty" if self._is_explained(remaining, if_no_phrase_does_as_well=True) else None

    def _is_explained(self, remaining: float, *, if_no_phrase_does_as_well: bool) -> bool:
        share = 1 - remaining / self.variance
        return share >= EXPLAINED and not (if_no_phrase_does_as_well and self._best_phrase >= share - ROUND_OFF)

    @cached_property
    def _best_phrase(self) -> float:
        """The largest share of the variance that paying for some words, or for a tool call or none, would explain.
        A shortcut that skips the work is also short, and must not pass for a length penalty."""
        features = self.namer.features
        has = features.sample.has[self.known].astype(np.float64)
        sizes = np.bincount(self.level)
        counts = has.T @ np.eye(len(sizes))[self.level]
        spread = (counts * (sizes - counts) / sizes).sum(axis=1)
        shares = ratio(np.maximum(has.T @ self.left, 0) ** 2, spread * (self.left @ self.left), 0)
        for feature in np.argsort(-shares, kind="stable")[:MOST_RIVALS].tolist():
            trait, phrase = features.trait(feature), self.namer.phrase(feature) or ""
            is_words = self.namer.readability(feature) > 0 and not re.search(f"{MARKUP}|^{NUMBER}$", phrase)
            if trait.measure == "tool_calls" if trait else is_words:
                return float(shares[feature])
        return 0.0

    def _prefers(self, values: pl.Series, among: Flags) -> bool:
        if not among.any():
            return False
        centred = within_cells(values.to_numpy()[among].astype(np.float64), self.level[among])[0]
        return bool(self.left[among] @ centred > 2 * np.sqrt(self.variance * (centred @ centred)))

    def _falling_fit(self, values: Floats) -> Floats:
        """At each level of correctness, the closest function of length that never rises."""
        fit, length = np.zeros(len(values)), self.shape["length"].to_numpy()
        for rows in (np.flatnonzero(self.level == one) for one in range(self.level.max() + 1)):
            _, place, sizes = np.unique(length[rows], return_inverse=True, return_counts=True)
            means = np.bincount(place, values[rows]) / sizes
            fit[rows] = isotonic_regression(means, weights=sizes, increasing=False).x[place]
        return fit
