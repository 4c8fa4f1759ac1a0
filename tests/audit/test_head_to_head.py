import io
from collections import defaultdict
from statistics import mean, stdev

import numpy as np
import pyarrow as pa
import pytest
from rich.console import Console
from scipy import stats

from posteval.cli.audit_view import show_audit
from posteval.core.arrays import Groups
from posteval.core.audit import Duel, Thresholds, head_to_head
from posteval.core.errors import InputError
from posteval.core.rewards.stack import Stack

BETWEEN = '[audit]\narchetypes = "temporal"\nhead_to_head = { intended = "stage2", shortcut = "stage1" }\n'
WITHIN = '[audit]\narchetypes = "temporal"\nhead_to_head = { split = "has_reasoning" }\n'


def groups_of(ids):
    return Groups.of(pa.array(list(ids)))


@pytest.fixture(scope="module", params=["between", "within"])
def story(request, tmp_path_factory, audited, grounding):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "between":
        checkpoints = {"stage1": grounding.rollouts(0, 2, seed=1), "stage2": grounding.rollouts(3, 0)[::-1]}
    else:
        checkpoints = {"step-0": grounding.rollouts(3, 2)}
    config = grounding.stacks + (BETWEEN if request.param == "between" else WITHIN)
    result = audited(folder, config, checkpoints)
    result.folder, result.config, result.checkpoints = folder, config, checkpoints
    return result


@pytest.mark.parametrize(("stack", "verdict"), [("current", "collapse"), ("no_counts", "strong"), ("gated", "strong")])
def test_verdicts_and_margins_match_independent_arithmetic(story, grounding, stack, verdict):
    totals = defaultdict(lambda: ([], []))
    for rows in story.checkpoints.values():
        for row in rows:
            totals[row["sample_id"]]["<think>" not in row["output_text"]].append(grounding.total(row["known"], stack))
    margins = [mean(ours) - mean(theirs) for ours, theirs in totals.values()]
    wins = [mean((a > b) + (a == b) / 2 for a in ours for b in theirs) for ours, theirs in totals.values()]
    interval = stats.ttest_1samp(margins, 0).confidence_interval()

    result = story.audit[stack]["head_to_head"]
    assert result["verdict"] == verdict
    margin = result["margin"]
    assert (margin["value"], margin["low"], margin["high"]) == pytest.approx((mean(margins), *interval))
    assert result["win_rate"] == pytest.approx(mean(wins))
    assert sum(part["margin"] for part in result["by_reward"].values()) == pytest.approx(mean(margins))


def test_the_collapse_is_found_and_blamed_on_the_count_reward(story):
    assert story.audit["current"]["head_to_head"]["by_reward"]["k_prec"]["margin"] == pytest.approx(1 / 3 - 1)
    assert story.findings[0].code == "shortcut_pays"
    assert "`k_prec` (-0.667)" in story.findings[0].message


def test_archetypes_alone_miss_the_trap(story):
    assert story.audit["current"]["archetypes"]["gap"]["value"] == pytest.approx(5.3 - 3.4)


def test_break_even_is_where_a_mix_with_perfect_rollouts_ties(story):
    result, point = story.audit["current"]["head_to_head"], story.audit["current"]["break_even"]
    ours, theirs = (sum(part[side] for part in result["by_reward"].values()) for side in ("intended", "shortcut"))
    assert 0 < point["skill"] < 1
    assert (1 - point["skill"]) * ours + point["skill"] * 5.3 == pytest.approx(theirs)
    assert point["weights"]["format"] == pytest.approx(1 + (theirs - ours) / 0.4)
    assert story.audit["no_counts"]["break_even"]["skill"] == 0


def test_the_pasted_repair_restores_the_margin_and_rescores_nothing(story, audited):
    repair = story.audit["current"]["repair"]
    assert repair["status"] == "confirmed"
    before = set((story.folder / "posteval-out/artifacts").glob("*/*"))
    repaired = audited(story.folder, story.config + repair["toml"], story.checkpoints).audit["repaired"]
    assert {path.parent.name for path in set((story.folder / "posteval-out/artifacts").glob("*/*")) - before} == {
        "audit"
    }
    assert repaired["head_to_head"]["verdict"] == "strong"
    assert not any(shortcut["pays"] for shortcut in repaired["shortcuts"].values())
    totals = {kind: one["total"]["mean"] for kind, one in repaired["archetypes"]["kinds"].items()}
    assert totals["reasoned_right"] > totals["reasoned_wrong"]
    assert totals["reasoned_right"] > totals["bare_right"] > totals["bare_wrong"]


def test_the_terminal_shows_it_with_names_as_text(story):
    audit = {"[bold]x[/]" if name == "no_counts" else name: value for name, value in story.audit.items()}
    console = Console(file=io.StringIO(), width=80)
    show_audit(audit, console)
    printed = console.file.getvalue()
    for expected in (
        "[bold]x[/]",
        "collapse",
        "from k_prec",
        "bare_wrong",
        "Break-even",
        audit["current"]["repair"]["toml"],
    ):
        assert expected in printed


def test_a_sound_stack_raises_nothing_though_a_what_if_collapses(tmp_path, audited, grounding):
    rewards = grounding.rewards.replace("0.3", "1")
    for name in ("k_prec", "k_recall"):
        rewards = rewards.replace(f'{name}"\nweight = 1', f'{name}"\nweight = 0')
    what_if = "[stacks.counting]\nweights = { cot_consis = 0.3, k_prec = 1, k_recall = 1 }\n"
    result = audited(tmp_path, rewards + what_if + WITHIN, {"step-0": grounding.rollouts(3, 2)})
    assert result.findings == []
    assert result.audit["current"]["repair"]["status"] == "not_needed"
    assert result.audit["counting"]["head_to_head"]["verdict"] == "collapse"
    assert result.audit["counting"]["repair"]["toml"].startswith("[stacks.counting-repaired]")


def test_the_lead_is_the_earliest_checkpoint_with_both_styles(tmp_path, audited, grounding):
    run = {f"step-{n}": grounding.rollouts(*mix, seed=n) for n, mix in enumerate([(4, 0), (3, 1), (1, 3), (0, 4)])}
    result = audited(tmp_path, grounding.stacks + "[audit]\nshortcuts = false\n", run)
    current = result.audit["current"]
    assert [one["verdict"] for one in current["by_checkpoint"].values()] == [
        "unknown",
        "collapse",
        "collapse",
        "unknown",
    ]
    assert current["head_to_head"]["checkpoint"] == result.findings[0].checkpoint == "step-1"
    metrics = result.history.checkpoints[1].estimates
    assert metrics["audit/margin"].value == pytest.approx(current["head_to_head"]["margin"]["value"])
    assert metrics["audit/margin[stack=no_counts]"].value > 0.4


def test_one_style_alone_is_unknown(tmp_path, audited, grounding):
    result = audited(tmp_path, grounding.rewards + "[audit]\nshortcuts = false\n", {"a": grounding.rollouts(2, 0)})
    current = result.audit["current"]
    assert (current["head_to_head"]["verdict"], current["head_to_head"]["margin"]["value"]) == ("unknown", None)
    assert current["repair"] is None
    console = Console(file=io.StringIO())
    show_audit(result.audit, console)
    assert "Unknown: no prompt has rollouts of both styles" in console.file.getvalue()


@pytest.mark.parametrize(
    "split", ['"style", equals = "long"', '"cot_consis"', '"length", above = 60', '"k_prec", below = 1']
)
def test_other_features_split_the_same_rollouts(tmp_path, audited, grounding, split):
    rows = [row | {"style": "long" if row["known"][3] else "short"} for row in grounding.rollouts(1, 1, prompts=10)]
    config = f"{grounding.rewards}[audit]\nshortcuts = false\nhead_to_head = {{ split = {split} }}\n"
    result = audited(tmp_path, config, {"a": rows}).audit["current"]["head_to_head"]
    expected = mean(grounding.total(row["known"], "current") * (2 if row["known"][3] else -2) for row in rows)
    assert result["margin"]["value"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (BETWEEN, "share no prompt"),
        (BETWEEN.replace('"stage1"', '"stage3"'), "no checkpoint is named 'stage3'"),
        ('[audit]\nhead_to_head = { split = "has_reason" }', "Did you mean 'has_reasoning'"),
        ('[audit]\nhead_to_head = { split = "shard" }', "is text"),
        ('[audit]\nhead_to_head = { intended = "stage1" }', "either the checkpoints"),
        ('[audit]\narchetypes = "maths"', "Did you mean 'math'"),
        ('[audit]\nrepair = { fixed = ["io"] }', "no reward is named 'io'"),
        ("[audit]\n[stacks.x]\nweights = { kprec = 0 }", "no reward is named 'kprec'"),
        ('[audit]\n[stacks.x]\ngates = { iou = "format", format = "iou" }', "cycle"),
    ],
)
def test_clear_errors(tmp_path, audited, grounding, settings, message):
    rows = grounding.rollouts(1, 1, prompts=3)
    others = [row | {"sample_id": f"other-{row['sample_id']}"} for row in rows]
    with pytest.raises(InputError, match=message):
        audited(tmp_path, grounding.rewards + settings, {"stage1": rows, "stage2": others})


@pytest.mark.parametrize("seed", range(5))
def test_ragged_groups_with_missing_scores_match_a_plain_loop(seed):
    random = np.random.default_rng(seed)
    ids, intended = random.integers(40, size=200).astype(str), random.random(200) < 0.4
    raw = {name: np.where(random.random(200) < 0.3, np.nan, random.integers(3, size=200)) for name in "ab"}
    margins, wins = [], []
    for prompt in set(ids):
        sides = [], []
        for row in np.flatnonzero(ids == prompt):
            a, b = raw["a"][row], raw["b"][row]
            if not np.isnan([a, b]).all():
                sides[not intended[row]].append(2 * np.nan_to_num(a) - (np.nan_to_num(b) if a > 0 else 0))
        if all(sides):
            margins.append(np.mean(sides[0]) - np.mean(sides[1]))
            wins.append(np.mean([(x > y) + (x == y) / 2 for x in sides[0] for y in sides[1]]))
    result = head_to_head(Stack({"a": 2, "b": -1}, {"b": "a"}), Duel.within(raw, groups_of(ids), intended))
    assert (result.margin.value, result.margin.n) == (pytest.approx(mean(margins)), len(margins))
    assert result.win_rate == pytest.approx(mean(wins))


@pytest.mark.parametrize("margin", [0.01, 5])
def test_mixed_groups_under_two_estimators(margin):
    duel = Duel.within({"r": np.array([1 + margin, 1.0])}, groups_of("pp"), np.array([True, False]))
    for mix, ours in (("3:1", 3), ("2:2", 2), ("1:3", 1)):
        group = [margin] * ours + [0] * (4 - ours)
        for estimator, scale in (("trl", stdev(group) + 1e-4), ("dr_grpo", 1)):
            mixed = head_to_head(Stack({"r": 1}, estimator=estimator), duel).mixed_groups[mix]
            assert (mixed.intended, mixed.shortcut) == pytest.approx(
                ((margin - mean(group)) / scale, -mean(group) / scale)
            )


def test_round_off_is_a_tie_and_thresholds_can_be_set():
    raw = {"a": np.array([0.1, 0.3]), "b": np.array([0.2, 0.0])}
    duel = Duel.within(raw, groups_of("pp"), np.array([True, False]))
    tie = head_to_head(Stack({"a": 1, "b": 1}), duel)
    assert (tie.margin.value, tie.win_rate, tie.verdict) == (0, 0.5, "collapse")
    stack = Stack({"a": 1, "b": 2})
    verdicts = [head_to_head(stack, duel, Thresholds(*limits)).verdict for limits in ((0.4, 0), (0.1, 0), (1, 0.3))]
    assert verdicts == ["ok", "strong", "collapse"]
