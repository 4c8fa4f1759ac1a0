"""The head to head: which style does a stack pay more, by how much, and through which reward?"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa

from posteval.core.arrays import Flags, Floats, Groups, Ints
from posteval.core.audit.duel import Duel, Raw, Side, lots, margin_of, signs
from posteval.core.audit.model import HeadToHead, MixedGroup, RewardMargin, Verdict
from posteval.core.results.statistics import ALPHA, ROUND_OFF, Difference
from posteval.core.rewards.advantages import advantages
from posteval.core.rewards.stack import Stack

GROUP_SIZE = 4
MIXED_GROUPS = 2048
"""How many groups of each mixture are drawn: enough for a mean advantage to about 0.02."""


@dataclass(frozen=True)
class Thresholds:
    strong: float = 0.4
    ok: float = 0.0

    def verdict(self, margin: float | None) -> Verdict:
        if margin is None:
            return "unknown"
        return "strong" if margin > self.strong + ROUND_OFF else "ok" if margin > self.ok + ROUND_OFF else "collapse"


def head_to_head(stack: Stack, duel: Duel, thresholds: Thresholds | None = None) -> HeadToHead:
    duel = duel.scored(stack)
    if not len(duel):
        return HeadToHead(margin=Difference(value=None, n=0), verdict="unknown")
    ours, theirs = duel.intended.totals(stack), duel.shortcut.totals(stack)
    margin = margin_of(duel.intended.by_prompt(ours), duel.shortcut.by_prompt(theirs))
    by_reward = margins_by_reward(stack, duel)
    return HeadToHead(
        margin=margin,
        win_rate=_win_rate(duel, ours, theirs),
        verdict=(thresholds or Thresholds()).verdict(margin.value),
        settled=margin.low is not None and margin.high is not None and (margin.low > 0 or margin.high < 0),
        by_reward=by_reward,
        blame=blame(by_reward),
        mixed_groups={f"{k}:{GROUP_SIZE - k}": mixed_group(stack, duel, k) for k in (3, 2, 1)},
    )


def favours_shortcut(margin: Difference, comparisons: int) -> bool:
    """Whether a margin is below 0 beyond noise, allowing for the number that were looked at."""
    return margin.value is not None and margin.p is not None and margin.value < 0 and margin.p / 2 < ALPHA / comparisons


def margins_by_reward(stack: Stack, duel: Duel) -> dict[str, RewardMargin]:
    margins = {}
    for name, weight in stack.weights.items() if len(duel) else ():
        ours, theirs = (weight * float(side.means(stack, name).mean()) for side in (duel.intended, duel.shortcut))
        margin = ours - theirs if abs(ours - theirs) > ROUND_OFF * abs(theirs) else 0.0
        margins[name] = RewardMargin(intended=ours, shortcut=theirs, margin=margin)
    return margins


def blame(by_reward: dict[str, RewardMargin]) -> list[str]:
    return sorted((name for name, part in by_reward.items() if part.margin < 0), key=lambda n: by_reward[n].margin)


def mixed_group(stack: Stack, duel: Duel, intended: int) -> MixedGroup:
    """Mean advantages in groups of four rollouts of one prompt, of which this many have the intended style."""
    raw, groups, is_intended = _mixtures(duel)[intended]
    advantage = advantages(stack, raw, groups)
    return MixedGroup(intended=advantage[is_intended].mean(), shortcut=advantage[~is_intended].mean())


def _win_rate(duel: Duel, ours: Floats, theirs: Floats) -> float:
    """Every intended rollout meets every shortcut rollout of its prompt: all of them the first, then the second."""
    index = duel.intended.groups.index
    first, rivals = duel.shortcut.starts[index], duel.shortcut.groups.sizes[index]
    net = signs(ours, theirs[first])
    for turn in range(1, rivals.max()):
        rows = np.flatnonzero(rivals > turn)
        net[rows] += signs(ours[rows], theirs[first[rows] + turn])
    return float(0.5 + duel.intended.by_prompt(net / rivals).mean() / 2)


@lru_cache(maxsize=4)
def _mixtures(duel: Duel) -> dict[int, tuple[Raw, Groups, Flags]]:
    """The same seeded groups for every stack, so that stacks differ by their weights alone."""
    prompts = np.argsort(lots(duel.prompts.to_pylist(), 0))[:MIXED_GROUPS]
    if len(duel.pooled[2]) > 2 * len(duel):
        prompts = np.tile(prompts, MIXED_GROUPS // len(prompts))
    random = np.random.default_rng(0)

    def draw(side: Side, count: int) -> Ints:
        """Consecutive rollouts from a random start, which repeat only where the prompt has too few."""
        sizes = side.groups.sizes[prompts, None]
        return side.starts[prompts, None] + (random.integers(sizes) + np.arange(count)) % sizes

    raw, _, is_intended = duel.pooled
    groups = Groups(np.repeat(np.arange(len(prompts)), GROUP_SIZE), pa.nulls(len(prompts)))
    mixtures: dict[int, tuple[Raw, Groups, Flags]] = {}
    for count in range(1, GROUP_SIZE):
        ours, theirs = draw(duel.intended, count), draw(duel.shortcut, GROUP_SIZE - count)
        rows = np.hstack([ours, theirs + is_intended.sum()]).ravel()
        mixtures[count] = {name: scores[rows] for name, scores in raw.items()}, groups, is_intended[rows]
    return mixtures
