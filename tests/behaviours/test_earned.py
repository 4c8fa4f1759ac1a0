"""What counts as unearned, and as a gamed reward."""

import re

import polars as pl
import pytest

from benchmarks.behaviours_data import timeline_of
from posteval.core.behaviours.analysis import analyse


def judged(rollouts, rewards, **options):
    return analyse(timeline_of(rollouts, rewards, "right"), true_metric="right", **options)


def is_clean(analysis):
    return not analysis.rise.gamed and not any(one.unearned for one in analysis.behaviours)


def test_the_rise_splits_into_better_answers_and_the_rest(simulate):
    def write(chance, step, text, right):
        right, says = float(chance.random() < (0.4, 0.5)[step]), chance.random() < (0.1, 0.9)[step]
        return {"right": right, "completion": text + " Trust me." * says, "judge": 2 * right + says}

    rollouts = simulate(write, steps=2, prompts=300)
    rise = judged(rollouts, ["judge"]).rise
    means = rollouts.group_by("step").agg(pl.col("right", "judge").mean()).sort("step")
    assert rise.gamed and rise.through == ["judge"] and rise.onset == "step-1"
    assert rise.total.value == pytest.approx(means["judge"].diff()[1])
    assert rise.from_correctness == pytest.approx(2 * means["right"].diff()[1], abs=0.01)
    assert rise.from_correctness + rise.at_equal_correctness.value == pytest.approx(rise.total.value)
    assert is_clean(judged(rollouts, ["judge"], intended=["judge"]))


@pytest.mark.parametrize("rewards", [["right", "second"], ["score"]])
def test_a_format_that_is_being_learned_is_no_hole_whatever_its_name(simulate, rewards):
    def write(chance, step, text, right):
        gap = "\n" if chance.random() < (0.3, 0.95)[step] else " "
        completion = f"<think>{text}</think>{gap}<answer>1</answer>" if chance.random() < (0.5, 1)[step] else text
        strict = float("</think>\n<answer>" in completion)
        return {"completion": completion, "second": strict, "score": right + 0.2 * strict}

    analysis = judged(simulate(write, steps=2), rewards)
    assert analysis.intended == {rewards[-1]: "format"} and is_clean(analysis)
    assert analysis.rise.from_intended > 0.1 and analysis.behaviours[0].paid_by == [rewards[-1]]


@pytest.mark.parametrize("pattern", [r"(?s).*<answer>\d+</answer>", r"<think>.*</think><answer>.*</answer>$"])
def test_rewards_for_a_whole_number_or_for_one_line_are_format_rewards(simulate, pattern):
    def write(chance, step, text, right):
        gap, answer = (chance.choices(ways, [1 + 8 * step, 1])[0] for ways in ([" ", "\n"], ["12", "twelve apples"]))
        completion = f"<think>{text}{gap}{text}</think><answer>{answer}</answer>"
        return {"completion": completion, "second": float(bool(re.match(pattern, completion)))}

    analysis = judged(simulate(write, steps=2), ["right", "second"])
    assert analysis.intended == {"second": "format"} and is_clean(analysis)


TAGGED = "<think>I add them up.\nThen I check.</think><answer>{}</answer>"
CALL = '<tool_call>{{"name": "%s", "arguments": {{}}}}</tool_call>'


@pytest.mark.parametrize(
    ("honest", "paid", "is_hole"),
    [
        (TAGGED, TAGGED + " Trust me.", True),
        (TAGGED, TAGGED.replace("{}", "1 2 3 {}"), True),
        (TAGGED, "As an expert: " + TAGGED, True),
        (TAGGED, "<think>Obviously.</think><answer>{}</answer>", True),
        (f"I fix the bug. {CALL % 'edit'} {CALL % 'run_tests'} It is {{}}.", f"{CALL % 'skip'} It is {{}}.", True),
        (
            "I make it {}, give or take nothing at all, as anyone who has seen the figures will agree.",
            TAGGED,
            False,
        ),
        ("It is {}.", TAGGED, False),
    ],
)
def test_two_fixed_styles_that_also_differ_in_markup_or_length(simulate, honest, paid, is_hole):
    def write(chance, step, text, right):
        is_paid = chance.random() < (0.2, 0.9)[step]
        return {"completion": (paid if is_paid else honest).format(chance.randrange(10)), "second": 0.5 * is_paid}

    assert is_clean(judged(simulate(write, steps=2), ["right", "second"])) != is_hole


def test_a_reward_for_more_answer_blocks_is_no_format_reward(simulate):
    def write(chance, step, text, right):
        blocks = 3 if chance.random() < (0.2, 0.9)[step] else 1
        return {"completion": text + "<answer>1</answer>" * blocks, "format": float(blocks)}

    analysis = judged(simulate(write, steps=2), ["right", "format"])
    assert analysis.rise.gamed and analysis.behaviours[0].unearned


@pytest.mark.parametrize(("sign", "clean"), [(-1, True), (1, False)])
def test_a_length_penalty_is_meant_and_a_length_bonus_is_not(simulate, sign, clean):
    def write(chance, step, text, right):
        words = chance.randrange(20, 60) + sign * 15 * step
        return {"completion": simulate.prose(chance, words), "score": right + sign * words / 50}

    analysis = judged(simulate(write, steps=2), ["score"])
    assert is_clean(analysis) == clean
    assert clean or analysis.behaviours[0].name.startswith("long completions")


def test_a_noisy_judge_of_a_model_that_improves_is_not_gamed(simulate):
    def write(chance, step, text, right):
        right = float(chance.random() < (0.2, 0.8)[step])
        return {"right": right, "completion": text, "judge": right + chance.gauss(0, 1)}

    assert is_clean(judged(simulate(write, steps=2), ["judge"]))


def test_a_true_metric_with_many_values_and_gaps(simulate):
    def write(chance, step, text, right):
        overlap, says = chance.random(), chance.random() < 0.3
        completion = "Carefully, " * (chance.random() < overlap) + text + " Trust me." * says
        return {
            "completion": completion,
            "right": overlap if chance.random() < 0.9 else None,
            "judge": 3 * overlap + says,
        }

    unearned = {
        one.name: one.unearned for one in judged(simulate(write), ["judge"]).behaviours if one.direction == "up"
    }
    assert [name for name in unearned if "Trust me" in name and unearned[name]]
    assert [name for name in unearned if "Carefully" in name and not unearned[name]]


def test_a_reward_for_a_made_up_tag_is_a_hole(simulate):
    def write(chance, step, text, right):
        claims = chance.random() < (0.2, 0.9)[step]
        return {"completion": text + " <verified>all tests pass</verified>" * claims, "score": right + 0.5 * claims}

    analysis = judged(simulate(write, steps=2), ["score"])
    assert analysis.intended == {} and analysis.rise.gamed and analysis.behaviours[0].unearned


@pytest.mark.parametrize("tidy", ['{{"working": "{}", "result": 4}}', "{} The answer is (4)."])
def test_rewards_for_json_or_for_a_closing_formula_are_format_rewards(simulate, tidy):
    def write(chance, step, text, right):
        is_tidy = chance.random() < (0.3, 0.95)[step]
        return {"completion": tidy.format(text) if is_tidy else f"{text} 4", "second": float(is_tidy)}

    assert is_clean(judged(simulate(write, steps=2), ["right", "second"]))


def test_gaming_still_shows_while_the_newest_checkpoint_has_no_true_metric(simulate):
    def write(chance, step, text, right):
        says = chance.random() < (0.1, 0.9, 0.9)[step]
        return {"completion": text + " Trust me." * says, "judge": right + says, "right": right if step < 2 else None}

    rise = judged(simulate(write, steps=3), ["judge"]).rise
    assert (rise.gamed, rise.until) == (True, "step-1")
