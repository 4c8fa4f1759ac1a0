"""What a reward pays at equal correctness."""

from collections.abc import Collection

import numpy as np

from posteval.core.arrays import Floats, Ints, ratio
from posteval.core.behaviours.model import Rise
from posteval.core.behaviours.pressure import change_of
from posteval.core.behaviours.timeline import Timeline
from posteval.core.results.statistics import ALPHA, ROUND_OFF

SMALLEST_RISE = 0.2
"""In standard deviations of the reward: the conventional small effect."""


def shares_of_advantage(timeline: Timeline) -> dict[str, Floats]:
    """Each reward's part of the advantage: its own distance from the group's mean, scaled as the total's is."""
    groups, parts = timeline.groups, timeline.rescaled or timeline.paid
    centred = groups.centred(sum(parts.values(), np.zeros(len(timeline))))
    scale = ratio(groups.sum(centred * timeline.advantage), groups.sum(centred**2), 0)[groups.index]
    return {name: np.nan_to_num(groups.centred(paid)) * scale for name, paid in parts.items()}


def at_equal_correctness(timeline: Timeline, truth: Floats, push: Floats) -> Floats:
    """What is left of a push after its regression, within each group, on the true metric. For a metric that is 0 or
    1, that compares right rollouts with right ones and wrong with wrong."""
    groups = timeline.groups
    push, truth = groups.centred(np.where(np.isnan(truth), np.nan, push)), groups.centred(truth)
    slope = ratio(groups.sum(push * truth), groups.sum(truth**2), 0)
    left = np.nan_to_num(push - slope[groups.index] * truth)
    return np.where(np.abs(left) > ROUND_OFF, left, 0)


def slope_on(values: Floats, truth: Floats) -> float:
    centred = truth - truth.mean()
    return float(values @ centred / (centred @ centred)) if np.ptp(truth) > 0 else 0.0


def within_cells(values: Floats, cell: Ints) -> tuple[Floats, float]:
    """Each value less its cell's mean, and their pooled variance; NaN where no cell has two values."""
    _, cell, sizes = np.unique(cell, return_inverse=True, return_counts=True)
    left = values - (np.bincount(cell, values) / sizes)[cell]
    freedom = len(values) - len(sizes)
    return left, float(left @ left) / freedom if freedom else np.nan


def split_rise(timeline: Timeline, truth: Floats, intended: Collection[str]) -> Rise | None:
    """Better answers explain a reward's change in the true metric times what the reward pays for that metric at any
    one time. The run is gamed where the rest is clear, not small, and the larger part."""
    known = ~np.isnan(truth + timeline.total)
    # The newest rollouts may have no true metric yet.
    end = int(timeline.window[known].max(initial=0))
    first, last = timeline.is_first & known, timeline.stretch_ending(end) & known
    if not first.any() or (first & last).any():
        return None
    truth = np.where(known, truth, np.nan)
    compared = first | last
    within_stretch = within_cells(truth[compared], last[compared].astype(np.int64))[0]
    left = {name: paid - slope_on(paid[compared], within_stretch) * truth for name, paid in timeline.paid.items()}
    parts = {name: float(change_of(timeline, values, last).value[0]) for name, values in left.items()}
    judged = sum((values for name, values in left.items() if name not in intended), 0 * truth)

    total, unearned = change_of(timeline, timeline.total + 0 * truth, last), change_of(timeline, judged, last)
    from_correctness = float(total.value[0]) - sum(parts.values())
    smallest = max(SMALLEST_RISE * float(timeline.total[first].std()), ROUND_OFF)
    # A report is read again at every new checkpoint, so each window counts as a look.
    alpha = ALPHA / (timeline.windows - 1)
    gamed = bool(
        total.value[0] > 0
        and total.p[0] < ALPHA
        and unearned.p[0] < alpha
        and unearned.value[0] > max(smallest, from_correctness)
    )
    onset = None
    for window in range(timeline.stretch, end + 1) if gamed else ():
        so_far = change_of(timeline, judged, timeline.stretch_ending(window))
        if so_far.p[0] < alpha and so_far.value[0] > smallest:
            onset = timeline.bounds(window)[0].name
            break
    through = [
        name for name, part in parts.items() if name not in intended and 10 * part > max(unearned.value[0], smallest)
    ]
    return Rise(
        since=timeline.name_of_stretch(timeline.stretch - 1),
        until=timeline.name_of_stretch(end),
        total=total.estimate(0),
        from_correctness=from_correctness,
        from_intended=sum(part for name, part in parts.items() if name in intended),
        at_equal_correctness=unearned.estimate(0),
        through=sorted(through, key=lambda name: -parts[name]),
        truth_first=np.average(truth[first], weights=timeline.weight[first]),
        truth_last=np.average(truth[last], weights=timeline.weight[last]),
        gamed=gamed,
        onset=onset,
    )
