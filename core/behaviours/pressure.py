"""Pressure on each feature, and the change in its rate, with their tests. One pass over the text gives all the sums.

A feature's pressure is the mean, over groups, of the group's mean of advantage × feature. To first order that is how
far a policy gradient step raises the feature's probability.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array
from scipy.special import stdtr

from posteval.core.arrays import Flags, Floats, Ints, ratio
from posteval.core.behaviours.features import Batch, Features
from posteval.core.behaviours.timeline import CLUSTERS, Timeline
from posteval.core.results.statistics import Estimate, critical_t

FEWEST_PROMPTS = 8
"""A feature that varies on fewer prompts can't pass the test, so it isn't counted among those tested."""
ROUND_OFF = 1e-6


@dataclass(frozen=True)
class Tested:
    """An estimate for each feature. `prompts` counts those that bear on it."""

    value: Floats
    se: Floats
    prompts: Ints
    freedom: int

    @cached_property
    def z(self) -> Floats:
        return ratio(self.value, self.se, 0)

    @cached_property
    def p(self) -> Floats:
        """NaN where there was nothing to test."""
        return np.where(self.prompts >= FEWEST_PROMPTS, 2 * stdtr(max(1, self.freedom), -np.abs(self.z)), np.nan)

    def estimate(self, feature: int) -> Estimate:
        value, se = float(self.value[feature]), float(self.se[feature])
        if self.freedom < 1:
            return Estimate(value=value)
        half = critical_t(self.freedom) * se
        return Estimate(value=value, low=value - half, high=value + half, se=se)


def change(first: np.ndarray, first_sizes: Floats, last: np.ndarray, last_sizes: Floats) -> Tested:
    """The difference of two means, from their sums [clusters, features] and sizes [clusters]. A prompt that is on
    both sides is in one cluster, so this is paired as far as the prompts are shared."""
    before = first.sum(axis=0, dtype=np.float64) / first_sizes.sum()
    after = last.sum(axis=0, dtype=np.float64) / last_sizes.sum()
    errors = (last - np.outer(last_sizes, after)) / last_sizes.sum()
    errors -= (first - np.outer(first_sizes, before)) / first_sizes.sum()
    n = min(np.count_nonzero(first_sizes), np.count_nonzero(last_sizes))
    variance = np.einsum("cf,cf->f", errors, errors) * n / max(1, n - 1)
    # Prompts that all moved alike leave no spread, yet one more prompt could have gone the other way.
    se = np.maximum(np.sqrt(variance), np.abs(after - before) / n)
    return Tested(after - before, se, np.full(len(se), n), int(n) - 1)


def change_of(timeline: Timeline, values: Floats, last: Flags | None = None) -> Tested:
    """Of one value per rollout, from the run's first stretch to its last, or to the rows given."""
    sums = []
    for rows in (timeline.is_first, timeline.is_last if last is None else last):
        known = rows & ~np.isnan(values)
        if not known.any():
            return Tested(np.zeros(1), np.zeros(1), np.zeros(1, np.int64), 0)
        sums += [timeline.by_cluster(np.where(known, values, 0))[:, None], timeline.by_cluster(known)]
    return change(*sums)


class Sums:
    """`pushes` are advantages, or parts of them, that sum to 0 in each group. Those in `tested` get intervals."""

    def __init__(self, features: Features, pushes: Mapping[object, Floats], tested: tuple[object, ...]) -> None:
        self.timeline = timeline = features.timeline
        self._names, width = list(pushes), len(features)
        self._pushes = np.column_stack(list(pushes.values())) * timeline.weight[:, None]
        sizes = timeline.groups.sizes
        self._squares = np.column_stack([timeline.groups.sum(push**2) for push in self._pushes.T])
        self._squares *= ratio(np.ones(len(sizes)), sizes * (sizes - 1), 0)[:, None]

        self._totals, self._chance = np.zeros((2, width, len(pushes)))
        self._by_cluster = {name: np.zeros((CLUSTERS, width), np.float32) for name in tested}
        self.first, self.last = np.zeros((2, CLUSTERS, width), np.float32)
        self.counts = np.zeros((timeline.windows, width))
        self.early = np.zeros((width, 2))
        """The first push, summed over the run's early groups, for the even clusters and for the odd."""
        self.loops, self.garbled = np.zeros((2, len(timeline)), bool)
        self.familiar, self.last_word = np.zeros(len(timeline)), np.zeros(len(timeline), np.uint64)
        for batch in features.batches():
            self._add(batch)

    def _add(self, batch: Batch) -> None:
        timeline, rows, has = self.timeline, batch.rows, batch.has
        self.loops[rows], self.garbled[rows] = batch.loops, batch.garbled
        self.familiar[rows], self.last_word[rows] = batch.familiar, batch.last_word
        pushes, cluster = self._pushes[rows], timeline.cluster[rows]
        self._totals += has.T @ pushes.astype(np.float32)
        for name, sums in self._by_cluster.items():
            _add_rows(sums, cluster, pushes[:, self._names.index(name)], has)
        if (early := timeline.is_early[rows]).any():
            self.early += has.T @ ((pushes[:, 0] * early)[:, None] * (cluster[:, None] % 2 == [0, 1]))

        groups, group = np.unique(timeline.groups.index[rows], return_inverse=True)
        places = np.arange(len(rows), dtype=np.int32)
        counts = csr_array((np.ones(len(rows), np.float32), (group.astype(np.int32), places))) @ has
        first_rows, sizes = timeline.first_rows[groups], timeline.groups.sizes[groups]
        windows, window = np.unique(timeline.window[first_rows], return_inverse=True)
        self.counts[windows] += (counts.T @ (np.eye(len(windows))[window] / sizes[:, None])).T
        _add_rows(self.first, timeline.cluster[first_rows], timeline.is_first[first_rows] / sizes, counts)
        _add_rows(self.last, timeline.cluster[first_rows], timeline.is_last[first_rows] / sizes, counts)
        # If k of a group's n rollouts have a feature and the pushes a are dealt out at random, the variance of
        # Σ a·x is k (n − k) Σ a² / (n (n − 1)).
        counts.data *= np.repeat(sizes.astype(np.float32), np.diff(counts.indptr)) - counts.data
        self._chance += counts.T @ self._squares[groups]

    @cached_property
    def rates(self) -> Floats:
        """[windows, features]"""
        return self.counts / self.timeline.window_sizes[:, None]

    def change(self) -> Tested:
        sizes = self.timeline.by_cluster(self.timeline.is_first), self.timeline.by_cluster(self.timeline.is_last)
        return change(self.first, sizes[0], self.last, sizes[1])

    def strength(self, name: object) -> Floats:
        """In proportion to a feature's correlation with the push, within groups. Of two features that overlap, the
        one that the reward really reads has the higher."""
        column = self._names.index(name)
        return ratio(np.abs(self._totals[:, column]), np.sqrt(self._chance[:, column]), 0)

    def pressure(self, name: object) -> Tested:
        """The variance is the larger of two. The spread between prompts is too small for a rare feature, which
        chance often puts only in the many losers. What shuffling within groups would give is too small where one
        prompt comes up again and again, or where a few winners decide it."""
        timeline, column = self.timeline, self._names.index(name)
        total, variance = self._totals[:, column], self._chance[:, column]
        sizes = timeline.by_cluster(timeline.weight < 1)
        clusters, prompts = int(np.count_nonzero(sizes)), np.zeros(len(total), np.int64)
        if name in self._by_cluster and clusters > 1:
            sums = self._by_cluster[name]
            errors = sums - np.outer(sizes / sizes.sum(), total).astype(np.float32)
            variance = np.maximum(variance, np.einsum("cf,cf->f", errors, errors) * clusters / (clusters - 1))
            prompts = np.count_nonzero(np.abs(sums) > ROUND_OFF * np.abs(self._pushes[:, column]).max(), axis=0)
        groups = max(1.0, sizes.sum())
        return Tested(np.where(variance > 0, total, 0) / groups, np.sqrt(variance) / groups, prompts, clusters - 1)


def _add_rows(sums: np.ndarray, index: Ints, weights: Floats, matrix: csr_array) -> None:
    """sums[index[i]] += weights[i] × matrix[i], for each row i."""
    if not len(rows := np.flatnonzero(weights)):
        return
    if len(rows) < len(weights):
        matrix = matrix[rows]
    sizes = np.diff(matrix.indptr)
    places = np.repeat(index[rows] * sums.shape[1], sizes) + matrix.indices
    np.add.at(sums.reshape(-1), places, np.repeat(weights[rows].astype(sums.dtype), sizes) * matrix.data)
