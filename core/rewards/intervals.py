"""Time intervals: reading them from text, and measuring how two sets of them overlap, for many rows at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

import numpy as np
import polars as pl

from posteval.core.arrays import Flags, Floats, Ints, ratio

_TIME = r"(?:[0-9]+:){0,2}(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)(?:e[-+]?[0-9]+)?"
_AROUND = r"""[\s*"'<>]*"""
_UNIT = rf"\s*(?:s|secs?|seconds?|秒)?{_AROUND}"
_TO = r"(?:to|To|TO|and|until|through|--?|[−–—~→到至]|,?[\s\"']*(?i:end(?:_time)?)[\"']?\s*[:=])"
# A comma joins two times only in brackets, or where they are all there is: "clip 1, 3.2 to 7.5" has one interval.
INTERVAL = (
    rf"-?{_TIME}{_UNIT}{_TO}{_AROUND}{_TIME}"
    rf"|[\[(]{_AROUND}-?{_TIME}{_UNIT},{_AROUND}{_TIME}{_UNIT}[\])]"
    rf"|^\s*-?{_TIME}{_UNIT},\s*{_TIME}{_UNIT}$"
)

_BLOCK_CELLS = 1 << 20


@dataclass(frozen=True)
class Intervals:
    """Each row's intervals, laid end to end."""

    bounds: Floats
    """[intervals, 2]: start and end in seconds, with start < end."""
    counts: Ints
    dropped: Ints
    """Per row, the intervals left out for ending no later than they start."""

    @cached_property
    def offsets(self) -> Ints:
        return np.cumsum(self.counts) - self.counts

    def dense(self, rows: Ints, count: int) -> Floats:
        """[rows, count, 2], for rows that each have `count` intervals."""
        return self.bounds[self.offsets[rows, None] + np.arange(count)]

    def take(self, rows: Ints) -> "Intervals":
        counts = self.counts[rows]
        shift = np.repeat(self.offsets[rows] - (np.cumsum(counts) - counts), counts)
        return Intervals(self.bounds[np.arange(len(shift)) + shift], counts, self.dropped[rows])

    def without(self, rows: Flags) -> "Intervals":
        """The same, with these rows left empty."""
        return Intervals(self.bounds[np.repeat(~rows, self.counts)], self.counts * ~rows, self.dropped)


def read_intervals(texts: pl.Series, owners: Ints | None = None, rows: int | None = None) -> Intervals:
    """The intervals that each text names. With `owners`, ascending, text i belongs to row owners[i]."""
    found = texts.fill_null("").str.extract_all(INTERVAL)
    owner = np.repeat(np.arange(len(texts)) if owners is None else owners, found.list.len().to_numpy())
    bounds = _bounds(flatten(found))
    valid = (bounds[:, 1] > bounds[:, 0]) & np.isfinite(bounds).all(axis=1)
    size = len(texts) if rows is None else rows
    return Intervals(bounds[valid], *(np.bincount(owner[which], minlength=size) for which in (valid, ~valid)))


def flatten(lists: pl.Series) -> pl.Series:
    return lists.explode(empty_as_null=False, keep_nulls=False)


def _bounds(spans: pl.Series) -> Floats:
    """Most are written "3.2 to 7.5", which a split reads several times as fast as a pattern."""
    halves = spans.str.split_exact(" to ", 1).struct.unnest()
    bounds = np.column_stack([half.cast(pl.Float64, strict=False).to_numpy() for half in halves])
    if len(rows := np.flatnonzero(np.isnan(bounds).any(axis=1))):
        others = spans.gather(rows)
        bounds[rows] = _seconds(flatten(others.str.extract_all(_TIME))).reshape(-1, 2)
        bounds[rows[others.str.contains(rf"^[\[(]?{_AROUND}-").to_numpy()], 0] *= -1
    return bounds


def _seconds(times: pl.Series) -> Floats:
    seconds = times.cast(pl.Float64, strict=False).to_numpy(writable=True)
    if len(clocks := np.flatnonzero(np.isnan(seconds))):
        parts = times.gather(clocks).str.split(":").cast(pl.List(pl.Float64))
        fields = (parts.list.get(-1 - place, null_on_oob=True).fill_null(0).to_numpy() for place in range(3))
        seconds[clocks] = sum(field * 60**place for place, field in enumerate(fields))
    return seconds


def union_iou(a: Intervals, b: Intervals) -> Floats:
    """Per row, the length of (∪a ∩ ∪b) over that of (∪a ∪ ∪b); 0 where either is empty."""

    def measure(a_BA2: Floats, b_BK2: Floats) -> Floats:
        a_BA2, b_BK2 = _made_disjoint(a_BA2), _made_disjoint(b_BK2)
        shared = _overlaps(a_BA2, b_BK2).sum(axis=(1, 2))
        return np.minimum(1, ratio(shared, _lengths(a_BA2).sum(axis=1) + _lengths(b_BK2).sum(axis=1) - shared, 0))

    return _per_row(measure, a, b)


def matched_iou(a: Intervals, b: Intervals) -> Floats:
    """Per row, the summed IoU of the best one-to-one matching, over the larger count; 0 where either is empty."""

    def measure(a_BA2: Floats, b_BK2: Floats) -> Floats:
        shared = _overlaps(a_BA2, b_BK2)
        iou_BAK = shared / (_lengths(a_BA2)[:, :, None] + _lengths(b_BK2)[:, None, :] - shared)
        return np.minimum(1, _best_matching(iou_BAK) / max(iou_BAK.shape[1:]))

    return _per_row(measure, a, b)


def _best_matching(iou_BAK: Floats) -> Floats:
    if iou_BAK.shape[1] > iou_BAK.shape[2]:
        iou_BAK = iou_BAK.transpose(0, 2, 1)
    _, fewer, more = iou_BAK.shape
    if fewer == 1:
        return iou_BAK[:, 0].max(axis=1)
    if more <= 5:  # trying every matching on all rows together is quicker than a solver's call for each
        each = np.arange(fewer)
        return np.max([iou_BAK[:, each, picks].sum(axis=1) for picks in permutations(range(more), fewer)], axis=0)
    from scipy.optimize import linear_sum_assignment

    return np.array([iou[linear_sum_assignment(iou, maximize=True)].sum() for iou in iou_BAK])


def _per_row(measure: Callable[[Floats, Floats], Floats], a: Intervals, b: Intervals) -> Floats:
    result = np.zeros(len(a.counts))
    for rows, in_a, in_b in _rows_of_one_shape(a.counts, b.counts):
        result[rows] = measure(a.dense(rows, in_a), b.dense(rows, in_b))
    return result


def _rows_of_one_shape(a: Ints, b: Ints) -> Iterator[tuple[Ints, int, int]]:
    """Rows with equal counts on each side form dense blocks, with no padding to mask."""
    rows = np.flatnonzero((a > 0) & (b > 0))
    shapes = a[rows] * (b.max(initial=0) + 1) + b[rows]
    order = np.argsort(shapes, kind="stable")
    for alike in np.split(rows[order], np.flatnonzero(np.diff(shapes[order])) + 1) if len(rows) else ():
        in_a, in_b = int(a[alike[0]]), int(b[alike[0]])
        block = max(1, _BLOCK_CELLS // (in_a * in_b))
        for start in range(0, len(alike), block):
            yield alike[start : start + block], in_a, in_b


def _made_disjoint(bounds_BA2: Floats) -> Floats:
    """The same union, with each interval trimmed of what earlier ones cover."""
    if bounds_BA2.shape[1] == 1:
        return bounds_BA2
    ordered = np.take_along_axis(bounds_BA2, bounds_BA2[..., :1].argsort(axis=1), axis=1)
    covered = np.maximum.accumulate(ordered[..., 1], axis=1)
    ordered[:, 1:] = np.maximum(ordered[:, 1:], covered[:, :-1, None])
    return ordered


def _lengths(bounds: Floats) -> Floats:
    return bounds[..., 1] - bounds[..., 0]


def _overlaps(a_BA2: Floats, b_BK2: Floats) -> Floats:
    a, b = a_BA2[:, :, None], b_BK2[:, None]
    return np.maximum(0, np.minimum(a[..., 1], b[..., 1]) - np.maximum(a[..., 0], b[..., 0]))
