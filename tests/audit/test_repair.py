import tomllib
from itertools import product

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from posteval.core.arrays import Groups
from posteval.core.audit import Duel, head_to_head, repair
from posteval.core.audit.duel import lots
from posteval.core.audit.repairs import as_toml
from posteval.core.rewards.stack import Stack

PROMPTS = [f"p{number}" for number in range(200)]
SEARCHED = lots(PROMPTS, 0) < 0.5


def duel_of(prompts=PROMPTS, **scores):
    """One rollout a side: reward=(intended, shortcut), each a number or a value per prompt."""
    raw = {
        name: np.concatenate([np.broadcast_to(s, len(prompts)) for s in pair]) * 1.0 for name, pair in scores.items()
    }
    return Duel.within(raw, Groups.of(pa.array(prompts * 2)), np.repeat([True, False], len(prompts)))


def test_the_cheapest_weight_moves_just_far_enough():
    # The margin is 0.2 − 0.5; each unit taken from `count` adds 0.5, and one given to `style` only 0.2.
    found = repair(
        Stack({"style": 1, "count": 1}), {"x": duel_of(style=(0.2, 0), count=(0.5, 1))}, margin=0.1, gates=False
    )
    assert (found.status, found.weights, found.size) == ("confirmed", {"count": 0.2}, pytest.approx(0.8))


@pytest.mark.parametrize("seed", range(4))
def test_no_weights_on_a_grid_do_it_with_less(seed):
    random = np.random.default_rng(seed)
    tops = {"a": (1, 0.1), "b": (0.3, 1), "c": (0.8, 0.5)}
    scores = {name: [top * random.random(200) for top in pair] for name, pair in tops.items()}
    found = repair(Stack({"a": 0.5, "b": 1.5, "c": 1}), {"x": duel_of(**scores)}, gates=False)

    differences = np.array([ours - theirs for ours, theirs in scores.values()])[:, SEARCHED]

    def suffices(weights):
        margins = weights @ differences
        low = margins.mean(-1) - stats.t.ppf(0.975, SEARCHED.sum() - 1) * stats.sem(margins, axis=-1)
        return low >= 0.399 * np.maximum(1, weights.sum(-1) / 3)

    grid = np.array(list(product(np.arange(0, 2.01, 0.1), repeat=3)))
    assert suffices(np.array(list(({"a": 0.5, "b": 1.5, "c": 1} | found.weights).values())))
    assert found.size <= np.abs(grid[suffices(grid)] - [0.5, 1.5, 1]).sum(axis=1).min() + 0.03


def test_a_gate_is_chosen_where_it_is_the_smaller_change():
    stack, duel = Stack({"cot": 1, "count": 1}), duel_of(cot=(0.1, 0), count=(0.8, 1))
    found = repair(stack, {"x": duel})
    assert (found.gates, found.weights) == ({"count": "cot"}, {})
    assert head_to_head(found.applied_to(stack), duel).margin.value == pytest.approx(0.9)
    assert repair(stack, {"x": duel}, fixed=["count"]).gates == {}


def test_correctness_is_never_lowered_or_gated():
    duel = duel_of(right=(0.2, 0.9), cot=(0.5, 0))
    stack = Stack({"right": 1, "cot": 1})
    assert "right" in repair(stack, {"x": duel}, gates=False).weights
    found = repair(stack, {"x": duel}, correct=["right"], margin=0.1)
    assert (list(found.weights), found.gates) == (["cot"], {})


def test_right_answers_stay_ahead_of_wrong_ones():
    # `hedge` is the cheapest way to pay for reasoning, but it pays wrong answers more than right ones.
    raw = {"right": [1, 0, 1, 0], "hedge": [0.2, 1, 0, 0], "cot": [0.5, 0.5, 0, 0], "brief": [0, 0, 1, 1]}
    raw = {name: np.tile(scores, 40) * 1.0 for name, scores in raw.items()}
    duel = Duel.within(raw, Groups.of(pa.array(np.repeat(PROMPTS[:40], 4))), raw["cot"] > 0)
    stack = Stack({"right": 1, "hedge": 0.5, "cot": 0.2, "brief": 1})

    def lead(**guard):
        totals = (
            repair(stack, {"x": duel}, margin=0.2, fixed=["brief"], gates=False, **guard).applied_to(stack).total(raw)
        )
        return totals[0] - totals[1]

    assert lead() < 0
    assert lead(correct=["right"]) >= 0.3  # half of its present 0.6


def test_style_never_comes_to_make_up_for_a_wrong_answer():
    # Of four rollouts a style, one is right with reasoning and three without. Raising `cot` alone would take it
    # above the weight of `right`.
    raw = {"right": np.tile([1.0, 0, 0, 0, 1, 1, 1, 0], 40), "cot": np.tile([1.0] * 4 + [0] * 4, 40)}
    duel = Duel.within(raw, Groups.of(pa.array(np.repeat(PROMPTS[:40], 8))), raw["cot"] > 0)
    stack = Stack({"right": 1, "cot": 0.3})
    found = repair(stack, {"x": duel}, correct=["right"], margin=0.6)
    weights = found.applied_to(stack).weights
    assert found.status == "confirmed"
    assert weights["right"] / 2 < weights["cot"] <= weights["right"]


def test_scaling_every_weight_up_is_no_repair():
    found = repair(Stack({"a": 1}), {"x": duel_of(a=(0.51, 0.5))})
    assert found.status == "impossible"


def test_a_margin_out_of_reach_is_said_and_a_smaller_one_offered():
    found = repair(Stack({"a": 0.5, "b": 0.5}), {"x": duel_of(a=(0.3, 0), b=(0, 0.5))})
    assert (found.status, found.aim) == ("confirmed", 0.2)
    assert "No weights give a margin of 0.4" in found.message


def test_an_impossible_repair_names_the_reward():
    found = repair(Stack({"judge": 1, "format": 1}), {"x": duel_of(judge=(0.4, 0.9), format=(1, 1))})
    assert (found.status, found.must_change, found.toml) == ("impossible", ["judge"], None)


def test_a_change_that_fits_only_the_searched_half_is_not_confirmed():
    duel = duel_of(luck=(SEARCHED, ~SEARCHED), count=(0.5, 1))
    found = repair(Stack({"luck": 0.2, "count": 1}), {"x": duel}, gates=False)
    assert found.status == "unconfirmed"
    assert "don't confirm that the repaired stack pays x less than the intended behaviour" in found.message
    assert found.confirmations[0].after.n == (~SEARCHED).sum()


def test_the_margin_quoted_is_the_first_on_held_out_prompts_that_the_repair_moves():
    count = np.random.default_rng(0).uniform(0.8, 1, 200)
    shortcuts = {
        "an unmoved one": duel_of(style=(0.3, 0), count=(1, 1)),  # but for round-off
        "one with no held-out prompts": duel_of(PROMPTS[:3], style=(0.2, 0), count=(0.5, 1)),
        "the first moved one": duel_of(style=(0.2, 0), count=(0.5, count)),
        "one that moves further": duel_of(style=(0.2, 0), count=(0.3, 1)),
    }
    found = repair(Stack({"style": 1, "count": 1}), shortcuts, margin=0.1, gates=False)
    assert list(found.weights) == ["count"]
    before, after = (0.2 + weight * (0.5 - count[~SEARCHED]) for weight in (1, found.weights["count"]))
    low, high = stats.ttest_1samp(after, 0).confidence_interval()
    assert (
        f"On {len(after)} held-out prompts, that moves the margin over the first moved one "
        f"from {before.mean():+.3f} to {after.mean():+.3f} [{low:+.3f}, {high:+.3f}]."
    ) in found.message
    assert found.message.count("moves the margin") == 1


def test_a_few_prompts_confirm_nothing():
    found = repair(Stack({"a": 1, "b": 2}), {"x": duel_of(PROMPTS[:3], a=(1, 0), b=(0, 1))})
    assert found.status == "unconfirmed"
    assert "Not checked, for lack of held-out prompts" in found.message
    assert found.weights and "moves the margin" not in found.message


def test_a_true_metric_may_be_a_penalty():
    # Each style errs in one of its two rollouts. Erring less is right, and the stack already pays that.
    raw = {"errors": np.repeat([0.0, 1, 0, 1], 200), "style": np.repeat([1.0, 1, 0.5, 0.5], 200)}
    duel = Duel.within(raw, Groups.of(pa.array(PROMPTS * 4)), np.repeat([True, False], 400))
    assert repair(Stack({"errors": -1, "style": 1}), {"x": duel}, correct=["errors"]).status == "not_needed"


def test_under_gdpo_the_advantages_must_turn_too():
    # A margin of +0.9, yet after z-scoring `small` outvotes `large` by its weight.
    stack, duel = Stack({"large": 1, "small": 1.2}, estimator="gdpo"), duel_of(large=(1, 0), small=(0, 0.08))
    assert head_to_head(stack, duel).mixed_groups["2:2"].intended < 0
    found = repair(stack, {"x": duel})
    assert head_to_head(found.applied_to(stack), duel).mixed_groups["2:2"].intended > 0


def test_toml_round_trips_any_name():
    name = 'a "b".c\\ é'
    current = Stack({name: 1, "x": 1}, {"x": name})
    wanted = current.changed({name: 1e-7}, {"x": "", name: "x"}, "rloo")
    assert current.changed(**tomllib.loads(as_toml("my fix", wanted, current))["stacks"]["my fix"]) == wanted
