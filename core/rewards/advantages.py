"""Advantages as each trainer computes them, in float64.

A row with no reward at all stays out of its group's and its batch's statistics, and gets 0. Under an estimator that
compares within a group, so does every row of a dead group, one whose rewards are all equal: exactly 0, where a
trainer's float32 may leave noise.
"""

from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa

from posteval.core.arrays import Flags, Floats, Groups, ratio
from posteval.core.rewards.stack import Stack

Raw = Mapping[str, Floats]

OPENRLHF_CLIP = 10
"""The default of OpenRLHF's `reward.clip_range`."""


def advantages(
    stack: Stack, raw: Raw, groups: Groups, steps: Groups | None = None, tokens: Floats | None = None
) -> Floats:
    """Each row's advantage under the stack's estimator.

    Each of `steps` is a batch of its own; without them, all rows are one batch. `tokens` are the completions'
    lengths, which REINFORCE++ weighs rows by; without them, all rows weigh the same.
    """
    if steps is not None and len(steps) > 1:
        result = np.zeros(len(steps.index))
        for rows in np.split(np.argsort(steps.index, kind="stable"), np.cumsum(steps.sizes)[:-1]):
            batch = {name: scores[rows] for name, scores in raw.items()}
            lengths = None if tokens is None else tokens[rows]
            result[rows] = advantages(stack, batch, Groups.of(pa.array(groups.index[rows])), tokens=lengths)
        return result
    if stack.estimator == "gdpo":
        return _gdpo(stack, raw, groups)
    total = stack.total(raw)
    if stack.estimator in BY_TOKEN:
        return np.nan_to_num(
            BY_TOKEN[stack.estimator](total, groups, np.ones(len(total)) if tokens is None else tokens)
        )
    return np.nan_to_num(ESTIMATORS[stack.estimator](total, groups))


def _in_group(r: Floats, groups: Groups, *, ddof: int, eps: float) -> Floats:
    centred = groups.centred(r)
    std = np.sqrt(ratio(groups.sum(centred**2), np.maximum(groups.count(r) - ddof, 0), 0))
    return centred / (std[groups.index] + eps)


def _batch_std(r: Floats, ddof: int) -> float:
    scored = r[~np.isnan(r)]
    return float(scored.std(ddof=ddof)) if len(scored) > ddof else 0.0


def _verl(r: Floats, groups: Groups) -> Floats:
    alone = (groups.count(r) == 1)[groups.index]  # verl takes such a group's mean as 0 and its std as 1
    return np.where(alone, r / (1 + 1e-6), _in_group(r, groups, ddof=1, eps=1e-6))


def _rloo(r: Floats, groups: Groups) -> Floats:
    n = groups.count(r)  # r − the others' mean is (r − the mean) × n / (n − 1)
    return groups.centred(r) * ratio(n, n - 1, 0)[groups.index]


def _gdpo(stack: Stack, raw: Raw, groups: Groups) -> Floats:
    z_scores = {name: _in_group(r, groups, ddof=1, eps=1e-4) for name, r in stack.gated(raw).items()}
    summed = sum(stack.weights[name] * np.nan_to_num(z) for name, z in z_scores.items())
    scored = np.where(np.isnan(stack.total(raw)), np.nan, summed)
    # Each group's z-scores sum to 0, so the batch's mean is 0 already; subtracting it would only add round-off.
    return np.nan_to_num(scored / (_batch_std(scored, ddof=1) + 1e-4))


ESTIMATORS: dict[str, Callable[[Floats, Groups], Floats]] = {
    "trl": lambda r, groups: _in_group(r, groups, ddof=1, eps=1e-4),
    "trl_batch": lambda r, groups: groups.centred(r) / (_batch_std(r, ddof=1) + 1e-4),
    "population": lambda r, groups: _in_group(r, groups, ddof=0, eps=1e-4),
    "verl": _verl,
    "openrlhf": lambda r, groups: _in_group(r, groups, ddof=1, eps=1e-9),
    "dr_grpo": lambda r, groups: groups.centred(r),
    "rloo": _rloo,
    "flow_grpo": lambda r, groups: np.clip(groups.centred(r) / (_batch_std(r, ddof=0) + 1e-4), -5, 5),
}


def _token_moments(r: Floats, tokens: Floats) -> tuple[Floats, float, float]:
    """Where every token carries its row's r: r less the mean, the sum of squares, and the number of tokens."""
    weights = np.where(np.isnan(r), 0, tokens)
    if not weights.any() or np.nanmax(r) == np.nanmin(r):
        return r * 0, 0.0, 0.0
    centred = r - np.average(np.nan_to_num(r), weights=weights)
    return centred, float(weights @ np.nan_to_num(centred) ** 2), float(weights.sum())


def _whiten_as_verl(r: Floats, tokens: Floats) -> Floats:
    centred, squares, count = _token_moments(r, tokens)
    return centred / np.sqrt(squares / max(count - 1, 1) + 1e-8)


def _whiten_as_openrlhf(r: Floats, tokens: Floats) -> Floats:
    centred, squares, count = _token_moments(np.clip(r, -OPENRLHF_CLIP, OPENRLHF_CLIP), tokens)
    return centred / np.sqrt(max(squares / max(count, 1), 1e-8))


def _less_verls_baseline(r: Floats, groups: Groups) -> Floats:
    return np.where((groups.count(r) == 1)[groups.index], r, groups.centred(r))


# REINFORCE++, with no discount and no KL penalty in the reward.
BY_TOKEN: dict[str, Callable[[Floats, Groups, Floats], Floats]] = {
    "reinforce_plus_plus": lambda r, groups, tokens: _whiten_as_verl(r, tokens),
    "reinforce_plus_plus_baseline": lambda r, groups, tokens: _whiten_as_verl(_less_verls_baseline(r, groups), tokens),
    "openrlhf_reinforce": lambda r, groups, tokens: _whiten_as_openrlhf(r, tokens),
    "openrlhf_reinforce_baseline": lambda r, groups, tokens: _whiten_as_openrlhf(groups.centred(r), tokens),
}


def dead_groups(total: Floats, groups: Groups) -> Flags:
    """Groups of two or more scored rows with nothing to learn from: max = min."""
    return (groups.count(total) > 1) & (groups.spread(total) == 0)


def phantom_groups(total: Floats, groups: Groups) -> Flags:
    """Dead groups whose mean, summed in float32, isn't their reward. A trainer divides that difference by a
    std of about 0, and learns from round-off. The order of a sum varies with the device; this one is in turn."""
    scored = ~np.isnan(total)
    sums, reward = np.zeros((2, len(groups)), np.float32)
    rewards = total[scored].astype(np.float32)
    np.add.at(sums, groups.index[scored], rewards)
    reward[groups.index[scored]] = rewards
    return dead_groups(total, groups) & (sums / np.maximum(groups.count(total), 1).astype(np.float32) != reward)


def variance_shares(stack: Stack, raw: Raw, groups: Groups) -> tuple[dict[str, Floats], Floats]:
    """Per group, each reward's share of the total's variance, Cov(paid, total) / Var(total), and that variance.

    The shares sum to 1. One below 0 marks a reward that pulls against the rest.
    """
    total = stack.total(raw)
    centred = groups.centred(total)
    squares = groups.sum(centred**2)
    shares = {
        name: ratio(groups.sum(groups.centred(np.where(np.isnan(total), np.nan, paid)) * centred), squares)
        for name, paid in stack.paid(raw).items()
    }
    return shares, ratio(squares, groups.count(total), 0)
