"""The repair: chosen on one half of the prompts, confirmed on the other, and written as configuration.

The repaired stack must:

- beat each shortcut that pays by the wanted margin, at the low end of the interval, and give the intended style a
  positive advantage in groups with two rollouts of each style;
- at least tie an edit that pays now but keeps the answer;
- not start to lose to any other archetype, or to any other edit that keeps the answer;
- keep half of the lead that right answers have over wrong ones of the same style;
- not put a wholly wrong answer in the intended style ahead of a wholly right shortcut, unless it is ahead already.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from posteval.core.audit.duel import Duel, lots, right_against_wrong, right_shortcut_against_wrong_intended
from posteval.core.audit.margins import blame, favours_shortcut, margins_by_reward, mixed_group
from posteval.core.audit.model import Confirmation, Repair, margin_text
from posteval.core.audit.search import Change, Constraint, Search
from posteval.core.results.statistics import ROUND_OFF
from posteval.core.rewards.stack import Stack

FEWEST_TO_SPLIT = 8
"""With fewer prompts than this the search takes them all, and nothing confirms it."""


def repair(
    stack: Stack,
    shortcuts: Mapping[str, Duel],
    *,
    correct: Collection[str] = (),
    also: Sequence[Constraint] = (),
    margin: float = 0.4,
    gates: bool = True,
    fixed: Collection[str] = (),
    seed: int = 0,
) -> Repair:
    """The smallest change of weights or gates under which each of `shortcuts` loses by `margin`.

    `correct` names the rewards that measure the answer. They are never lowered or gated, and within each style
    the rollouts that they rate higher must stay ahead; nor may the intended style come to make up for a wholly
    wrong answer. `fixed` rewards are left alone. `also` adds demands.
    """
    demands = [replace(d, duel=d.duel.scored(stack)) for d in (*_demands(stack, shortcuts, correct), *also)]
    demands = [_sharpened(stack, demand, len(demands)) for demand in demands if len(demand.duel)]
    if not (unmet := [demand for demand in demands if _is_unmet(stack, demand, margin)]):
        return Repair(
            status="not_needed", message="None of the shortcuts that were tried needs a repair.", wanted=margin
        )

    halves = [_halves(demand, seed) for demand in demands]
    search = Search(stack, [seen for seen, _ in halves], correct, fixed, gates)
    if not (found := _find(search, margin)):
        return _impossible(search, unmet, margin)
    change, aim = found
    weights = {name: weight for name, weight in change.stack.weights.items() if weight != stack.weights[name]}
    new_gates = {name: gate for name, gate in change.stack.gates.items() if name not in stack.gates}
    confirmations = [_confirm(stack, change.stack, unseen) for _, unseen in halves]
    checked = list(zip(demands, confirmations, strict=True))
    failed = [demand for demand, check in checked if check.passed is False]
    unchecked = [demand for demand, check in checked if check.passed is None and check.goal in ("beat", "tie")]
    steps = [f"gate {name} by {gate}" for name, gate in new_gates.items()]
    steps += [f"change the weight of {name} from {stack.weights[name]:g} to {w:g}" for name, w in weights.items()]
    if not steps:
        message = "The search sees half of the prompts, and those need no repair. Evaluate more prompts to be sure."
        return Repair(status="unconfirmed", message=message, wanted=margin, confirmations=confirmations)
    return Repair(
        status="unconfirmed" if failed or unchecked else "confirmed",
        message=" ".join([*_advice(steps, confirmations, aim, margin), *_doubts(failed, unchecked)]),
        wanted=margin,
        aim=min(aim, margin),
        weights=weights,
        gates=new_gates,
        size=change.size,
        toml=as_toml("repaired", change.stack, stack),
        confirmations=confirmations,
    )


def as_toml(name: str, stack: Stack, current: Stack) -> str:
    """The [stacks.NAME] section that turns the current stack into this one."""
    gates = {reward: stack.gates.get(reward, "") for reward in stack.weights}
    tables: dict[str, Mapping[str, str | float]] = {
        "weights": {reward: w for reward, w in stack.weights.items() if w != current.weights[reward]},
        "gates": {reward: gate for reward, gate in gates.items() if gate != current.gates.get(reward, "")},
    }
    lines = [f"[stacks.{_key(name)}]"]
    for title, table in tables.items():
        if table:
            lines.append(f"{title} = {{ {', '.join(f'{_key(k)} = {_value(v)}' for k, v in table.items())} }}")
    if stack.estimator != current.estimator:
        lines.append(f"estimator = {_value(stack.estimator)}")
    return "\n".join(lines) + "\n"


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)


def _value(value: str | float) -> str:
    return json.dumps(value, ensure_ascii=False)


def _demands(stack: Stack, shortcuts: Mapping[str, Duel], correct: Collection[str]) -> Iterator[Constraint]:
    for name, duel in shortcuts.items():
        yield Constraint(name, "beat", duel)
        for reward in correct:
            sign = -1 if stack.weights[reward] < 0 else 1
            for style, side in (("intended", duel.intended), ("shortcut", duel.shortcut)):
                worse, better = f"a worse answer in the {style} style", f"one with a better {reward}"
                yield Constraint(worse, "correct", right_against_wrong(side, reward, sign), better)
            across = right_shortcut_against_wrong_intended(duel, reward, sign)
            if (across.margin(stack).value or 0) > 0:
                right = f"a shortcut that {reward} grades as right"
                yield Constraint("a wrong answer in the intended style", "hold", across, right)


def _sharpened(stack: Stack, demand: Constraint, comparisons: int) -> Constraint:
    """If wrong answers already beat right ones, treat them as one more shortcut to beat."""
    losing = demand.goal == "correct" and favours_shortcut(demand.duel.margin(stack), comparisons)
    return replace(demand, goal="beat") if losing else demand


def _is_unmet(stack: Stack, demand: Constraint, wanted: float) -> bool:
    if demand.goal != "beat":
        return demand.goal == "tie"
    return (demand.duel.margin(stack).value or 0.0) < wanted - ROUND_OFF or not _is_favoured(stack, demand.duel)


def _is_favoured(stack: Stack, duel: Duel) -> bool:
    """Whether the advantages point the margin's way. An estimator that rescales each group, or each reward,
    can favour a shortcut that earns less on average."""
    duel = duel.scored(stack)
    return len(duel) > 0 and mixed_group(stack, duel, 2).intended > 0


def _halves(demand: Constraint, seed: int) -> tuple[Constraint, Constraint]:
    """What the search sees, and what it doesn't. A prompt is in the same half for every demand."""
    seen = lots(demand.duel.prompts.to_pylist(), seed) < 0.5
    if len(seen) < FEWEST_TO_SPLIT or not seen.any():
        seen[:] = True
    return replace(demand, duel=demand.duel.on(seen)), replace(demand, duel=demand.duel.on(~seen))


def _find(search: Search, wanted: float) -> tuple[Change, float] | None:
    """Aim higher while the advantages still favour a shortcut, and lower where the margin is out of reach."""

    def accept(stack: Stack) -> bool:
        return all(_is_favoured(stack, demand.duel) for demand in search.demands if demand.goal == "beat")

    for factor in (1, 1.5, 2, 3, 4):
        change, feasible = search.smallest(wanted * factor, accept)
        if change:
            return change, wanted * factor
        if not feasible:
            break
    for factor in (1 / 2, 1 / 4, 1 / 8):
        if change := search.smallest(wanted * factor, accept)[0]:
            return change, wanted * factor
    return None


def _confirm(before: Stack, after: Stack, unseen: Constraint) -> Confirmation:
    old, new, passed = unseen.duel.margin(before), unseen.duel.margin(after), None
    if old.value is not None and new.value is not None and new.low is not None and new.high is not None:
        no_worse = new.value >= old.value - ROUND_OFF
        passed = {
            "beat": new.low > 0 and _is_favoured(after, unseen.duel),
            "tie": new.high >= 0,
            "hold": new.high >= 0 or no_worse,
            "correct": new.value > 0 or no_worse,
        }[unseen.goal]
    return Confirmation(name=unseen.label, goal=unseen.goal, before=old, after=new, passed=passed)


def _advice(steps: list[str], confirmations: list[Confirmation], aim: float, wanted: float) -> Iterator[str]:
    advice = ", and ".join(steps)
    yield f"{advice[0].upper()}{advice[1:]}."
    if aim < wanted:
        yield f"No weights give a margin of {wanted:g}, so this repair aims for {aim:g}."
    checked = [c for c in confirmations if c.goal in ("beat", "tie") and c.passed is not None]
    if lead := next((c for c in checked if abs((c.after.value or 0) - (c.before.value or 0)) > ROUND_OFF), None):
        yield (
            f"On {lead.after.n} held-out prompts, that moves the margin over {lead.name} from "
            f"{lead.before.value:+.3f} to {margin_text(lead.after)}."
        )


def _doubts(failed: list[Constraint], unchecked: list[Constraint]) -> Iterator[str]:
    def claims(demands: list[Constraint]) -> str:
        return ", and ".join(
            f"{demand.name} {'less' if demand.goal in ('beat', 'correct') else 'no more'} than "
            f"{demand.preferred or 'the intended behaviour'}"
            for demand in demands
        )

    if failed:
        yield f"The held-out prompts don't confirm that the repaired stack pays {claims(failed)}."
    if unchecked:
        yield f"Not checked, for lack of held-out prompts: whether the repaired stack pays {claims(unchecked)}."


def _impossible(search: Search, unmet: list[Constraint], wanted: float) -> Repair:
    """Name the demands that can't be met even one at a time, and the rewards that pay for them."""
    guards = [demand for demand in search.demands if demand.goal in ("correct", "hold")]
    seen = {demand.label: demand for demand in search.demands}
    stuck = [d for d in unmet if not _find(replace(search, demands=[seen[d.label], *guards]), wanted)] or unmet
    culprits: dict[str, None] = {}
    for demand in stuck:
        paid = margins_by_reward(search.stack, demand.duel)
        blind = [name for name, part in paid.items() if part.margin == 0 and part.shortcut > 0]
        culprits |= dict.fromkeys(blame(paid)[:1] or [name for name in blind if name in search.correct] or blind)
    means = "weights or gates" if search.gates else "weights"
    names = [demand.label for demand in stuck]
    if all(demand.goal == "tie" for demand in stuck):
        aim = f"remove the extra reward for {' and for '.join(names)}"
    else:
        aim = f"give a margin of {wanted:g} over {' and over '.join(names)}"
    message = f"No change of {means} can {aim} while keeping right answers ahead of wrong ones. "
    if culprits:
        message += (
            f"Change the code of {' and '.join(f'`{name}`' for name in culprits)} so that the shortcut scores lower, "
            "or add a reward for the behaviour that you want."
        )
    else:
        message += "No reward separates the two clearly enough. Add one that does, or evaluate more prompts."
    return Repair(status="impossible", message=message, wanted=wanted, must_change=list(culprits))
