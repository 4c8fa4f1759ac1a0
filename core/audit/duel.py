"""Two kinds of completion on the same prompts. Every part of the audit is such a comparison.

With its gates fixed a stack's total is linear in its weights, so each gated reward is worked out once, and
trying another stack is a few sums.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from posteval.core.arrays import Flags, Floats, Groups, Ints
from posteval.core.errors import InputError
from posteval.core.results.statistics import ROUND_OFF, Difference, paired_difference
from posteval.core.rewards.stack import Stack

Raw = Mapping[str, Floats]
"""One array of raw scores per reward, with NaN where a score is missing."""


def lots(prompts: Iterable[str], seed: int) -> Floats:
    """A number in [0, 1) per prompt, which depends on its id and the seed alone."""
    digests = b"".join(hashlib.sha256(f"audit\0{seed}\0{prompt}".encode()).digest()[:4] for prompt in prompts)
    return np.frombuffer(digests, ">u4") / 2.0**32


@dataclass(frozen=True, eq=False)
class Side:
    """Rollouts in the order of their prompts, with at least one for each."""

    raw: Raw
    groups: Groups
    _gated: dict[tuple[str, str | None], tuple[Floats, Floats]] = field(default_factory=dict, repr=False)

    @cached_property
    def starts(self) -> Ints:
        return np.cumsum(self.groups.sizes) - self.groups.sizes

    def rows(self, stack: Stack, reward: str) -> Floats:
        """A reward's gated score before its weight, with 0 for a missing one."""
        return self._scores(stack, reward)[0]

    def means(self, stack: Stack, reward: str) -> Floats:
        """The same, by prompt."""
        return self._scores(stack, reward)[1]

    def totals(self, stack: Stack) -> Floats:
        total = np.zeros(len(self.groups.index))
        for reward, weight in stack.weights.items():
            total += weight * self.rows(stack, reward)
        return total

    def by_prompt(self, values: Floats) -> Floats:
        if len(values) == len(self.groups):
            return values
        return np.add.reduceat(values, self.starts) / self.groups.sizes

    def _scores(self, stack: Stack, reward: str) -> tuple[Floats, Floats]:
        key = (reward, stack.gates.get(reward))
        if key not in self._gated:
            rows = np.nan_to_num(stack.gated(self.raw)[reward])
            self._gated[key] = rows, self.by_prompt(rows)
        return self._gated[key]


@dataclass(frozen=True, eq=False)
class Duel:
    """The intended behaviour against a shortcut, on the prompts that have both."""

    intended: Side
    shortcut: Side
    _scored: dict[tuple[str, ...], "Duel"] = field(default_factory=dict, repr=False)

    @classmethod
    def within(cls, raw: Raw, groups: Groups, intended: Flags, shortcut: Flags | None = None) -> Self:
        """One set of rollouts, split by a flag per row. By default every other row is the shortcut."""
        shortcut = ~intended if shortcut is None else shortcut
        both = (groups.sum(intended) > 0) & (groups.sum(shortcut) > 0)
        names, renumbered = groups.names.filter(pa.array(both)), (np.cumsum(both) - 1)[groups.index]

        def side(chosen: Flags) -> Side:
            rows = np.flatnonzero(chosen & both[groups.index])
            rows = rows[np.argsort(renumbered[rows], kind="stable")]
            return Side({name: scores[rows] for name, scores in raw.items()}, Groups(renumbered[rows], names))

        return cls(side(intended), side(shortcut))

    @classmethod
    def between(cls, intended: Raw, intended_groups: Groups, shortcut: Raw, shortcut_groups: Groups) -> Self:
        """Two sets of rollouts, paired by sample id. Raises InputError where they share none."""
        ours, theirs = intended_groups.names, shortcut_groups.names
        match = pc.index_in(theirs, value_set=ours).fill_null(-1).to_numpy().astype(np.int64)[shortcut_groups.index]
        if not (shared := match >= 0).any():
            raise InputError(
                f"they share no prompt: one has sample ids such as {ours[:2].to_pylist()}, the other "
                f"{theirs[:2].to_pylist()}. Evaluate both on the same prompts, or map `shards.fields.sample_id` "
                "to an id that they have in common."
            )
        raw = {name: np.concatenate([scores, shortcut[name][shared]]) for name, scores in intended.items()}
        groups = Groups(np.concatenate([intended_groups.index, match[shared]]), ours)
        return cls.within(raw, groups, np.arange(len(groups.index)) < len(intended_groups.index))

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def prompts(self) -> pa.Array:
        return self.intended.groups.names

    @cached_property
    def pooled(self) -> tuple[Raw, Groups, Flags]:
        """Both sides' rows as one table, the intended ones first, and which those are."""
        ours, theirs = self.intended, self.shortcut
        raw = {name: np.concatenate([scores, theirs.raw[name]]) for name, scores in ours.raw.items()}
        index = np.concatenate([ours.groups.index, theirs.groups.index])
        return raw, Groups(index, self.prompts), np.arange(len(index)) < len(ours.groups.index)

    def on(self, prompts: Flags) -> "Duel":
        return self._keeping(prompts[self.pooled[1].index])

    def scored(self, stack: Stack) -> "Duel":
        """Without the rows that have no total under this stack: a trainer leaves those out too."""
        counted = tuple(name for name, weight in stack.weights.items() if weight)
        if counted not in self._scored:
            has_total = ~np.isnan(stack.total(self.pooled[0]))
            self._scored[counted] = self if has_total.all() else self._keeping(has_total)
        return self._scored[counted]

    def totals(self, stack: Stack) -> tuple[Floats, Floats]:
        """Each side's mean total, by prompt."""
        ours, theirs = (side.by_prompt(side.totals(stack)) for side in (self.intended, self.shortcut))
        return ours, theirs

    def margin(self, stack: Stack) -> Difference:
        return margin_of(*self.scored(stack).totals(stack))

    def differences(self, stack: Stack) -> Floats:
        """Prompts × rewards: intended − shortcut, gated, before the weights."""
        return np.column_stack([self.intended.means(stack, r) - self.shortcut.means(stack, r) for r in stack.weights])

    def _keeping(self, rows: Flags) -> "Duel":
        raw, groups, intended = self.pooled
        return Duel.within(raw, groups, intended & rows, ~intended & rows)


def margin_of(intended: Floats, shortcut: Floats) -> Difference:
    """The paired difference. Gains and losses that cancel give exactly 0, so round-off decides no verdict."""
    margin = paired_difference(intended, shortcut)
    if margin.value and abs(margin.value) <= ROUND_OFF * np.abs(shortcut).max():
        margin.value = 0.0
    return margin


def signs(intended: Floats, shortcut: Floats) -> Floats:
    """1 for a win, −1 for a loss, and 0 for a tie or round-off."""
    change = intended - shortcut
    return np.sign(change) * (np.abs(change) > ROUND_OFF * np.abs(shortcut))


def right_against_wrong(side: Side, reward: str, sign: int) -> Duel:
    """A prompt's rollouts that are better than its mean on a reward that measures correctness, against the worse.
    `sign` is −1 where that reward is a penalty."""
    centred = sign * side.groups.centred(side.raw[reward])
    return Duel.within(side.raw, side.groups, centred > 0, centred < 0)


def right_shortcut_against_wrong_intended(duel: Duel, reward: str, sign: int) -> Duel:
    """Across the styles: shortcut rollouts with the reward's best score, against intended ones with its worst.
    Scores under 1 apart aren't taken for wholly right and wholly wrong."""
    raw, groups, intended = duel.pooled
    merit = sign * raw[reward]
    best, worst = (pick.reduce(merit, initial=np.nan) for pick in (np.fmax, np.fmin))
    right, wrong = ~intended & (merit == best), intended & (merit == worst)
    return Duel.within(raw, groups, right & (best - worst >= 1), wrong)
