import pytest

from posteval.core.errors import InputError

MEANS = """
[audit.logged_means]
intended = { iou = 0.231, format = 0.796, cot_align = 0.154, cot_consis = 0.201, k_prec = 0.439, k_recall = 0.823 }
shortcut = { iou = 0.3, format = 0.4, cot_align = 0, cot_consis = 0, k_prec = 0.95, k_recall = 0.9 }
"""
# The margins of those means, under the weights of conftest.py.
NO_COUNTS = 0.231 + 0.796 + 0.154 + 0.201 - 0.7
CURRENT = 0.231 + 0.796 + 0.154 + 0.3 * 0.201 + 0.439 + 0.823 - 2.55


def test_margins_from_a_log_alone(tmp_path, audited, grounding):
    result = audited(tmp_path, grounding.stacks + MEANS)
    found = {name: audit["head_to_head"] for name, audit in result.audit.items()}
    assert [one["margin"]["value"] for one in found.values()] == pytest.approx(
        [CURRENT, NO_COUNTS, NO_COUNTS + 0.439 + 0.823]
    )
    assert [one["verdict"] for one in found.values()] == ["collapse", "strong", "strong"]
    assert [one["approximate"] for one in found.values()] == [False, False, True]
    assert (found["current"]["margin"]["low"], found["current"]["win_rate"]) == (None, None)
    assert result.codes == ["shortcut_pays"]


def test_means_still_warn_beside_rollouts_of_one_style(tmp_path, audited, grounding):
    config = grounding.rewards + "[audit]\nshortcuts = false" + MEANS
    result = audited(tmp_path, config, {"step-0": grounding.rollouts(2, 0, prompts=10)})
    current = result.audit["current"]
    assert (current["head_to_head"]["verdict"], result.codes) == ("unknown", ["shortcut_pays"])
    assert (current["repair"]["status"], current["repair"]["gates"]) == ("unconfirmed", {})


def test_pass_rates_scale_the_gated_rewards(tmp_path, audited, grounding):
    audit = audited(tmp_path, grounding.stacks + MEANS + "intended_pass_rates = { cot_align = 0.4 }").audit
    assert audit["gated"]["logged_means"]["margin"]["value"] == pytest.approx(NO_COUNTS + 0.4 * (0.439 + 0.823))


def test_a_repair_from_means_is_of_weights_and_unconfirmed(tmp_path, audited, grounding):
    repair = audited(tmp_path, grounding.stacks + MEANS).audit["current"]["repair"]
    assert (repair["status"], repair["gates"]) == ("unconfirmed", {})
    repaired = audited(tmp_path, grounding.stacks + MEANS + repair["toml"]).audit["repaired"]
    assert repaired["head_to_head"]["margin"]["value"] == pytest.approx(0.405, abs=0.005)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (MEANS.replace("cot_align = 0, ", ""), "shortcut has no mean for 'cot_align'"),
        (MEANS.replace("iou = 0.3", "IoU = 0.3"), "no reward is named 'IoU'"),
        (MEANS + "intended_pass_rates = { cot_align = 40 }", "share from 0 to 1"),
        ("[audit]", "nothing to work on"),
    ],
)
def test_clear_errors(tmp_path, audited, grounding, settings, message):
    with pytest.raises(InputError, match=message):
        audited(tmp_path, grounding.rewards + settings)
