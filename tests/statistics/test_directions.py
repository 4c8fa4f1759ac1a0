"""A metric's direction and interval come from its declaration, and one rule says how two checkpoints differ."""

import json

import numpy as np
import pytest
from scipy import stats
from typer.testing import CliRunner

from helpers import finding_codes, write_config, write_jsonl
from posteval import evaluate
from posteval.cli.main import app

HEAD = '[checkpoints]\nglob = "step-*.jsonl"\n'
CHECK = '[[checks]]\nmetric = "reward/correct"\nmax_drop = 0.05'


def reward(name, more=""):
    return f'[[rewards]]\nname = "{name}"\ncolumn = "{name}"\n{more}\n'


def write(folder, step, rollouts=1, first_id=0, **columns):
    for_rows = zip(*(np.asarray(values).tolist() for values in columns.values()), strict=True)
    rows = [dict(zip(columns, row, strict=True)) for row in for_rows]
    ids = ({"sample_id": first_id + n // rollouts, "completion": "x"} for n in range(len(rows)))
    write_jsonl(folder / f"step-{step}.jsonl", [id | row for id, row in zip(ids, rows, strict=True)])


def ones(count, of):
    return (np.arange(of) < count).astype(float)


def test_prompts_that_overlap_by_chance_are_compared_unpaired_and_the_check_fails(tmp_path):
    # The five prompts that both have are wrong both times.
    before, after = ones(142, 200), ones(60, 200)[::-1]
    write(tmp_path, 0, correct=before)
    write(tmp_path, 1, first_id=195, correct=after)
    write_config(tmp_path, HEAD + reward("correct") + CHECK)
    done = CliRunner().invoke(app, ["run", str(tmp_path), "--json", "--in-process"], catch_exceptions=False)
    summary, welch = json.loads(done.stdout), stats.ttest_ind(after, before, equal_var=False)
    delta = summary["checkpoints"][1]["metrics"]["reward/correct"]["delta"]
    assert (done.exit_code, delta["paired"], delta["n"]) == (1, False, 200)
    assert (delta["value"], delta["low"], delta["high"]) == pytest.approx((-0.41, *welch.confidence_interval()))
    assert summary["checks"][0]["estimate"] == summary["changes"][0]["difference"] == delta
    assert (summary["recommended"]["name"], summary["recommended"]["ties"]) == ("step-0", [])


def test_all_right_and_then_all_wrong_on_other_prompts_fails_the_check(tmp_path):
    write(tmp_path, 0, correct=ones(20, 20))
    write(tmp_path, 1, first_id=18, correct=ones(0, 20))
    config = HEAD + reward("correct") + CHECK
    assert finding_codes(evaluate(write_config(tmp_path, config)).summary) == ["check_failed", "regression"]


@pytest.mark.parametrize(
    ("better", "changes", "assumed"),
    [('better = "lower"', [False], False), ('better = "neither"', [], False), ("", [True], True)],
)
def test_a_detector_that_rises_follows_its_better(tmp_path, better, changes, assumed):
    for step, cheats in enumerate((7, 66)):
        write(tmp_path, step, correct=ones(50, 100), cheats=ones(cheats, 100))
    run = evaluate(write_config(tmp_path, HEAD + reward("correct") + reward("cheats", f"weight = 0\n{better}")))
    assert [change["better"] for change in run.summary["changes"]] == changes
    assert ("regression" in finding_codes(run.summary)) == (changes == [False])
    for report in ("summary.json", "summary.md", "report.html"):
        assert ("posteval assumed that" in (tmp_path / "posteval-out" / report).read_text(encoding="utf-8")) == assumed


@pytest.mark.parametrize(
    ("keep_by", "name", "says_which_way"), [("groups/dead_fraction", "step-0", False), ("text/length", "step-1", True)]
)
def test_keep_by_follows_the_metrics_direction_or_says_which_way_it_chose(tmp_path, keep_by, name, says_which_way):
    write(tmp_path, 0, rollouts=2, correct=[1, 0] * 30 + [1, 1] * 10)
    write(tmp_path, 1, rollouts=2, correct=[1, 0] * 10 + [1, 1] * 30, completion=["longer"] * 80)
    config = HEAD + reward("correct") + f'[report]\nkeep_by = "{keep_by}"'
    kept = evaluate(write_config(tmp_path, config)).summary["recommended"]
    assert (kept["name"], "so the highest was chosen" in kept["message"]) == (name, says_which_way)


def test_pass_at_k_of_a_penalty_is_better_when_lower(tmp_path):
    for step, fined in enumerate((10, 60)):
        write(tmp_path, step, rollouts=2, fine=ones(fined, 80))
    config = HEAD + reward("fine", "weight = -1") + '[report]\nkeep_by = "pass@2/fine"'
    summary = evaluate(write_config(tmp_path, config)).summary
    assert (summary["recommended"]["name"], summary["declarations"]["pass@2/fine"]["better"]) == ("step-0", "lower")


@pytest.mark.parametrize(("fined_when_well_formed", "is_format"), [((20, 20), True), ((50, 0), False)])
def test_a_penalty_that_falls_is_a_format_gain_only_where_format_explains_it(
    tmp_path, fined_when_well_formed, is_format
):
    # Of each prompt's two rollouts, the second has no answer block at first, and is fined for it.
    for step, fined in enumerate(fined_when_well_formed):
        first = ones(fined, 100)
        second, text = (np.ones(100), "7") if step == 0 else (first, "<answer>7</answer>")
        fines = np.column_stack([first, second]).ravel()
        write(tmp_path, step, rollouts=2, fine=fines, completion=["<answer>7</answer>", text] * 100)
    summary = evaluate(write_config(tmp_path, HEAD + reward("fine", "weight = -1"))).summary
    assert [change["better"] for change in summary["changes"]] == [True]
    assert ("format_gain" in finding_codes(summary)) == is_format


def test_comparing_leaves_the_runs_verdict_and_report_alone(tmp_path):
    for step, right in enumerate((70, 72, 20)):
        write(tmp_path, step, correct=ones(right, 100))
    write_config(tmp_path, HEAD + reward("correct") + CHECK)
    assert evaluate(tmp_path).summary["verdict"] == "fail"
    files = [path for path in (tmp_path / "posteval-out").iterdir() if path.is_file()]
    before = [path.read_bytes() for path in files]
    done = CliRunner().invoke(app, ["compare", str(tmp_path), "step-0", "step-1", "--json"], catch_exceptions=False)
    printed = json.loads(done.stdout)
    assert (done.exit_code, printed["verdict"]) == (0, "fail")
    assert printed["comparison"]["metrics"]["reward/correct"]["delta"]["value"] == pytest.approx(0.02)
    assert [path.read_bytes() for path in files] == before


def test_a_rewards_name_changes_no_number(tmp_path):
    rng = np.random.default_rng(0)
    for step in (0, 1):
        # It varies in one group, so a t interval of its share of the variance takes in 0. Wilson's never would.
        write(tmp_path, step, rollouts=2, rare=[1] + [0] * 39, other=np.tile([0.5, 0], 20) * rng.uniform(size=40))

    def metrics(name):
        rewards = f'[[rewards]]\nname = "{name}"\ncolumn = "rare"\n' + reward("other")
        return evaluate(write_config(tmp_path, HEAD + rewards)).metrics()

    plain = metrics("rare")
    assert (plain.filter(metric="variance_share/rare")["low"] < 0).to_list() == [True, True]
    for name in ("accuracy", "pass_rate", "dead_fraction", "{k}/a[b=c]", "other/accuracy"):
        assert metrics(name).drop("metric").equals(plain.drop("metric")), name
