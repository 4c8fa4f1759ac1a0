"""Findings, checks and comparisons, on runs whose truth is known by construction."""

import pytest
from scipy import stats

from helpers import build, finding_codes, summarise, write_jsonl
from posteval.cli.terminal import show_summary
from posteval.core.engine.publishing import publish, run_of
from posteval.core.results.compare import compare

CONFIG = '[checkpoints]\nglob = "step-*"\n[[rewards]]\nname = "correct"\nuse = "math.numeric"\n'
RIGHT, WRONG = r"\boxed{7}", r"\boxed{3}"


def write(folder, step, says, prompts=40, rollouts=4, ranks=1):
    """`says(prompt, rollout)` is the completion; the truth is always 7."""
    for rank in range(ranks):
        rows = [
            {"sample_id": prompt, "output_text": says(prompt, rollout), "gt": 7}
            for prompt in range(rank, prompts, ranks)
            for rollout in range(rollouts)
        ]
        write_jsonl(folder / f"step-{step}/rank_{rank}.jsonl", rows)


def right_in(count):
    return lambda prompt, rollout: RIGHT if rollout < count + prompt % 2 else WRONG


def test_a_regression_names_where_it_began_and_a_steady_run_nothing(tmp_path):
    for step in (0, 1):
        write(tmp_path, step, right_in(2))
    assert summarise(tmp_path, CONFIG)["verdict"] == "pass"
    for step in (2, 3):
        write(tmp_path, step, right_in(1))
    summary = summarise(tmp_path, CONFIG)
    (finding,) = summary["findings"]
    assert (summary["verdict"], finding["code"], finding["checkpoint"]) == ("warn", "regression", "step-2")
    assert "−0.250" in finding["message"] and "40 paired prompts" in finding["message"]


def test_a_penalty_regresses_by_rising(tmp_path):
    write(tmp_path, 0, right_in(1))
    write(tmp_path, 1, right_in(2))
    assert "regression" in finding_codes(summarise(tmp_path, CONFIG + "weight = -1"))


def test_a_constant_reward_is_a_finding(tmp_path):
    write(tmp_path, 0, right_in(1))
    summary = summarise(tmp_path, CONFIG + '[[rewards]]\nname = "format"\nuse = "text.format"')
    assert [(f["code"], f["metric"]) for f in summary["findings"]] == [("constant_reward", "reward/format")]


def test_a_missing_last_rank_shows_beside_the_other_checkpoints(tmp_path):
    for step in (0, 1):
        write(tmp_path, step, right_in(1), ranks=4)
    (tmp_path / "step-1/rank_3.jsonl").unlink()
    summary = summarise(tmp_path, CONFIG)
    assert [(f["code"], f["checkpoint"]) for f in summary["findings"]] == [("missing_rank", "step-1")]
    assert summary["checkpoints"][1]["metrics"]["reward/correct"]["delta"]["n"] == 30


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        (lambda p, r: f"It is {7 if r < 2 + p % 2 else 3}, after 2 steps", ["format_gain"]),
        (lambda p, r: right_in(2)(p, r) if (p + r) % 4 < 2 else "Let me think ab", ["format_gain"]),
        (right_in(1), []),
        (lambda p, r: f"It is {7 if r < 1 + p % 2 else 3}", []),
    ],
    ids=["unmarked", "cut off", "skill", "skill and format"],
)
def test_a_gain_from_format_alone_is_told_from_one_of_skill(tmp_path, before, expected):
    write(tmp_path, 0, before, prompts=200)
    write(tmp_path, 1, right_in(2), prompts=200)
    summary = summarise(tmp_path, CONFIG)
    assert [change["better"] for change in summary["changes"]] == [True]
    assert finding_codes(summary) == expected


def test_compare_lists_only_the_prompts_that_changed_beyond_sampling(tmp_path):
    before, after = {0: 16, 1: 0, 2: 8}, {0: 1, 1: 15, 2: 11}
    for step, rights in enumerate((before, after)):
        write(tmp_path, step, lambda p, r, rights=rights: RIGHT if r < rights.get(p, 8) else WRONG, rollouts=16)
    history = run_of(build(tmp_path, CONFIG))
    found = compare(history, *history.checkpoints)["prompts"]["reward/correct"]
    assert (found["shared"], found["rose"], found["fell"]) == (40, 2, 1)
    assert ([p["sample_id"] for p in found["lost"]], [p["sample_id"] for p in found["gained"]]) == (["0"], ["1"])
    assert found["lost"][0]["p"] == pytest.approx(stats.fisher_exact([[16, 0], [1, 15]]).pvalue)


@pytest.fixture(scope="module")
def slight_fall(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fall")
    write(folder, 0, right_in(2))
    write(folder, 1, lambda p, r: RIGHT if r < 2 else WRONG)  # every other prompt loses a quarter
    return folder


@pytest.mark.parametrize(
    ("limit", "result", "verdict"),
    [
        ("max_drop = 0.01", "fail", "fail"),
        ("max_drop = 0.3", "pass", "warn"),
        ("max_drop = 0.15", "unsettled", "warn"),
        ("max_rise = 0", "pass", "warn"),
        ("min = 0.3", "pass", "warn"),
        ("min = 0.7", "fail", "fail"),
        ("max = 0.3", "fail", "fail"),
    ],
)
def test_a_check_is_settled_only_by_the_whole_interval(slight_fall, limit, result, verdict):
    summary = summarise(slight_fall, f'{CONFIG}[[checks]]\nmetric = "reward/correct"\n{limit}')
    (check,) = summary["checks"]
    assert (check["result"], summary["verdict"]) == (result, verdict)
    if result == "unsettled":
        half_width = stats.t.ppf(0.975, 39) * stats.sem([0, 0.25] * 20)
        assert check["prompts_needed"] == pytest.approx(40 * (half_width / 0.025) ** 2, abs=1)
        assert f"About {check['prompts_needed']} prompts would" in summary["findings"][0]["message"]


def test_a_check_on_a_mistyped_metric_is_an_error_not_a_pass(tmp_path):
    write(tmp_path, 0, right_in(1))
    summary = summarise(tmp_path, f'{CONFIG}[[checks]]\nmetric = "reward/corect"\nmin = 0')
    assert "Did you mean 'reward/correct'" in summary["errors"][0]


def test_a_prompt_that_two_training_batches_share_by_chance_hides_no_collapse(tmp_path):
    for step, right in enumerate((3, 0)):
        rows = (
            {"sample_id": 39 * step + prompt, "output_text": right_in(right)(prompt, rollout), "gt": 7}
            for prompt in range(40)
            for rollout in range(4)
        )
        write_jsonl(tmp_path / f"step-{step}/rank_0.jsonl", rows)
    (finding,) = summarise(tmp_path, CONFIG)["findings"]
    assert "−0.750" in finding["message"] and "40 unpaired prompts" in finding["message"]


def test_two_prompts_that_fall_alike_fail_no_check(tmp_path):
    write(tmp_path, 0, right_in(2), prompts=2)
    write(tmp_path, 1, right_in(1), prompts=2)
    summary = summarise(tmp_path, f'{CONFIG}[[checks]]\nmetric = "reward/correct"\nmax_drop = 0')
    assert summary["checks"][0]["result"] == "unsettled"


def test_a_regression_that_passed_says_so(tmp_path):
    for step, count in enumerate((2, 1, 3)):
        write(tmp_path, step, right_in(count))
    assert "By step-2 it has recovered: +0.250" in summarise(tmp_path, CONFIG)["findings"][0]["message"]


def test_the_terminal_leads_with_the_story_and_ends_with_the_verdict(tmp_path, capsys):
    for step, count in enumerate((2, 1)):
        write(tmp_path, step, right_in(count))
    show_summary(publish(build(tmp_path, CONFIG)))
    title, what, advice, keep, *_, verdict, _ = filter(None, capsys.readouterr().out.splitlines())
    assert (title, verdict) == ("! reward/correct got worse, since step-1", f"Verdict: warn. {title[2:]}.")
    assert "fell from 0.625 at step-0 to 0.375 at step-1" in what and advice.startswith("  Next: ")
    assert keep.startswith("Keep step-0: the base model is the best choice")
