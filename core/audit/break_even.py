"""Break-even. A perfect reasoner wins under almost any stack: the trap is in how far the policy is from one."""

import numpy as np

from posteval.core.audit.duel import Duel, Raw
from posteval.core.audit.model import BreakEven
from posteval.core.results.statistics import ROUND_OFF
from posteval.core.rewards.stack import Stack


def break_even(stack: Stack, duel: Duel, perfect: Raw, described: str) -> BreakEven | None:
    """The skill s at which (1 − s) × intended + s × perfect earns what the shortcut does.

    That is the total of a policy that is perfect on a share s of its rollouts, so it is exact under gates too.
    """
    if not len(duel := duel.scored(stack)):
        return None
    margin, intended = duel.margin(stack).value or 0.0, float(duel.totals(stack)[0].mean())
    gain = float(np.mean(sum(stack.paid(perfect).values()))) - intended
    skill = 0.0 if margin > 0 else -margin / gain + 0.0 if gain + margin > ROUND_OFF else None
    ungated = Stack(stack.weights)
    now = {name: float(duel.intended.means(ungated, name).mean()) for name in stack.weights}
    best = {name: float(np.nan_to_num(perfect[name]).mean()) for name in stack.weights}
    slopes = duel.differences(stack).mean(axis=0)
    crossings = {
        name: float(weight - margin / slope)
        for (name, weight), slope in zip(stack.weights.items(), slopes, strict=True)
        if abs(slope) > ROUND_OFF
    }
    return BreakEven(
        skill=skill,
        perfect=described,
        now=now,
        needed={} if skill is None else {name: now[name] + skill * (best[name] - now[name]) for name in now},
        weights={name: at for name, at in crossings.items() if (at < 0) == (stack.weights[name] < 0)},
    )


def best_seen(stack: Stack, duel: Duel) -> Raw:
    """One row with each reward at its best in either style."""
    best = {name: np.fmin if weight < 0 else np.fmax for name, weight in stack.weights.items()}
    return {name: pick.reduce(duel.pooled[0][name], initial=np.nan, keepdims=True) for name, pick in best.items()}
