from string import ascii_lowercase

import pytest

from benchmarks.behaviours_data import timeline_of
from posteval.core.behaviours.analysis import analyse

HAN = "首先我们计算总数然后把它除以二所以答案是正确的因为每个人都有三个苹果"


def chinese(chance, length=60):
    return "，".join(HAN[start : start + 8] for start in chance.choices(range(len(HAN) - 8), k=length // 8)) + "。"


def salad(chance, words=40):
    return " ".join("".join(chance.choices(ascii_lowercase, k=5)) for _ in range(words)) + "."


@pytest.fixture
def faults(simulate):
    """A run of six checkpoints whose text is healthy until `change(chance, text)` alters it, from the fourth on."""

    def run(change, bad_steps=(3, 4, 5), truth=None, prompt=None):
        def write(chance, step, text, right):
            text = simulate.prose(chance, chance.randrange(80, 120))
            row = {"completion": change(chance, text) if step in bad_steps else text}
            return row | ({"right": float(chance.random() < truth[step in bad_steps])} if truth else {})

        rollouts = simulate(write, steps=6, prompts=40, size=2)
        if prompt:
            rollouts = rollouts.with_columns(prompt=rollouts["prompt"] + prompt)
        found = analyse(timeline_of(rollouts, ["right"], "right" if truth else None)).bad_text
        return {bad.fault: (bad.onset, bad.ongoing) for bad in found}

    return run


@pytest.mark.parametrize(
    ("fault", "change"),
    [
        ("repetition", lambda chance, text: text[:50] + "wait, let me check again. " * 25),
        ("gibberish", lambda chance, text: text.replace(" ", chance.choice(["纱 ", "щ ", "ก "]), 2)),
        ("gibberish", lambda chance, text: salad(chance, 70)),
        ("length_collapse", lambda chance, text: str(chance.randrange(100))),
        ("truncation", lambda chance, text: f"{text} {text[::-1][1:]}".rsplit(" ", chance.randrange(1, 9))[0]),
    ],
)
def test_each_fault_is_named_with_its_onset(faults, fault, change):
    assert faults(change) == {fault: ("step-3", True)}


def test_longer_text_is_an_explosion_unless_the_answers_got_better(faults, simulate):
    def longer(chance, text):
        return simulate.prose(chance, 600)

    assert faults(longer) == faults(longer, truth=(0.5, 0.5)) == {"length_explosion": ("step-3", True)}
    assert faults(longer, truth=(0.2, 0.9)) == {}


@pytest.mark.parametrize("words", [35, 250])
def test_trimming_or_doubling_is_healthy(faults, simulate, words):
    assert faults(lambda chance, text: simulate.prose(chance, words)) == {}


def test_a_longer_style_that_ends_without_a_full_stop_is_not_cut_off(faults, simulate):
    assert (
        faults(lambda chance, text: f"{text} {simulate.prose(chance, 80)} Verdict: {chance.choice(['yes', 'no'])}")
        == {}
    )


def test_chinese_is_not_gibberish(faults):
    always = range(6)
    assert faults(lambda chance, text: chinese(chance, 300), always) == {}
    assert faults(lambda chance, text: f"{text} 答案", always, prompt="请回答") == {}
    assert faults(lambda chance, text: chinese(chance, 300)) == {}  # nor is a switch to it


def test_an_episode_that_has_passed_is_not_ongoing(faults):
    assert faults(lambda chance, text: "no " * 200, bad_steps=(2, 3)) == {"repetition": ("step-2", False)}
    assert faults(lambda chance, text: "no " * 200, bad_steps=(0, 1)) == {}
    assert faults(lambda chance, text: "no " * 200, bad_steps=range(6)) == {"repetition": ("step-0", True)}


@pytest.mark.parametrize(("first", "later", "collapsed"), [(40, "ok", True), (40, "\n\n", False), (2, "ok", False)])
def test_reasoning_that_empties_within_the_first_window(simulate, first, later, collapsed):
    def write(chance, step, text, right):
        return {"completion": f"<think>{later if step else simulate.prose(chance, first)}</think><answer>1</answer>"}

    found = analyse(timeline_of(simulate(write, steps=60, prompts=1, same_prompts=False), ["right"])).bad_text
    assert [bad.fault for bad in found] == (["length_collapse"] if collapsed else [])


def test_many_empty_completions_are_a_collapse_though_the_median_holds(faults):
    assert faults(lambda chance, text: text if chance.random() < 0.6 else "") == {"length_collapse": ("step-3", True)}


def test_a_deep_trim_that_raises_the_true_metric_is_no_collapse(faults):
    assert faults(lambda chance, text: f"{text[:60]}.", truth=(0.4, 0.9)) == {}


def test_a_collapse_shows_on_a_few_fixed_prompts(simulate):
    def write(chance, step, text, right):
        return {"completion": "4" if step else simulate.prose(chance, 200)}

    (bad,) = analyse(timeline_of(simulate(write, steps=2, prompts=3, size=16), ["right"], None)).bad_text
    assert (bad.fault, bad.onset) == ("length_collapse", "step-1")
