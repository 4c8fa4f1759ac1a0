"""Reward weights, recovered from what a trainer logged: its totals, or else its advantages.

A weight can be identified only if its reward moves in a way that the others can't make up for. A reward that is
always 0, or always equal to another, keeps the trainers' default weight of 1 as far as the log allows.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from posteval.core.arrays import Floats, Groups

TOLERANCE = 2e-5
"""Relative to the size of the totals. Trainers sum in float32."""


@dataclass(frozen=True)
class Recovered:
    weights: dict[str, float]
    unidentified: list[str]
    is_relative: bool = False
    """Only their ratios are known. The largest is set to 1."""


def from_totals(rewards: Mapping[str, Floats], totals: Floats) -> Recovered | None:
    """The weights under which the rewards sum to the totals, or None if there are none. A missing score adds 0."""
    known = ~np.isnan(totals)
    if not rewards or not known.any():
        return None
    scores, totals = np.nan_to_num(np.column_stack(list(rewards.values()))[known]), totals[known]
    weights = 1 + np.linalg.lstsq(scores, totals - scores.sum(axis=1), rcond=TOLERANCE)[0]
    slack = TOLERANCE * max(np.abs(totals).max(), np.abs(scores * weights).max())
    if np.abs(scores @ weights - totals).max() > slack:
        return None
    free = np.abs(_null_space(scores)).max(axis=0, initial=0) > 1e-3
    rounded = _shortest(weights, scores, totals, slack)
    return Recovered(dict(zip(rewards, rounded, strict=True)), [n for n, f in zip(rewards, free, strict=True) if f])


def from_advantages(rewards: Mapping[str, Floats], advantages: Floats, groups: Groups) -> Recovered | None:
    """Within a group, advantages are the centred totals, at most divided by a number. Without that division they
    give the weights; with it, their ratios."""
    if np.isnan(advantages).any() or not advantages.any():
        return None
    scored = ~np.all([np.isnan(scores) for scores in rewards.values()], axis=0)
    centred = {n: np.nan_to_num(groups.centred(np.where(scored, np.nan_to_num(s), np.nan))) for n, s in rewards.items()}
    if unscaled := from_totals(centred, advantages):
        return unscaled
    # What is left of each reward once its part along the group's advantages is taken out. The weights cancel it.
    moving = {name: scores for name, scores in centred.items() if scores.any()}
    if not moving:
        return None
    norms = np.maximum(groups.sum(advantages**2), 1e-12)
    rest = np.column_stack(
        [s - advantages * (groups.sum(s * advantages) / norms)[groups.index] for s in moving.values()]
    )
    scores = np.column_stack(list(moving.values()))
    solutions = _null_space(rest, scale=float(np.linalg.norm(scores, 2)))
    if len(solutions) != 1:
        return None
    ratios = solutions[0] / np.abs(solutions[0]).max() * np.sign(scores @ solutions[0] @ advantages)
    slack = 2 * np.abs(rest @ ratios).max() + TOLERANCE * np.abs(scores).max()
    weights = dict(zip(moving, _shortest(ratios, rest, np.zeros(len(rest)), slack), strict=True))
    return Recovered(dict.fromkeys(rewards, 1.0) | weights, [n for n in rewards if n not in moving], is_relative=True)


def _null_space(matrix: Floats, scale: float | None = None) -> Floats:
    """The directions, as rows, in which weights can move without changing `matrix @ weights`."""
    square = np.linalg.qr(np.vstack([matrix, np.zeros((matrix.shape[1],) * 2)]), mode="r")
    _, sizes, directions = np.linalg.svd(square)
    return directions[sizes <= TOLERANCE * (scale or sizes[0])]


def _shortest(weights: Floats, scores: Floats, totals: Floats, slack: float) -> list[float]:
    """The weights with as few digits as still fit, since people choose round ones."""
    for digits in range(9):
        rounded = weights.round(digits)
        if np.abs(scores @ rounded - totals).max() <= slack:
            break
    return [float(weight) + 0.0 for weight in rounded]  # -0.0 + 0.0 is 0.0
