"""trainer_state.json, alone."""

import json

import numpy as np
import pytest

from helpers import finding_codes, public_data
from posteval import evaluate

STEPS = np.arange(1, 201)
NOISE = np.random.default_rng(0).normal(size=(3, 200))
RISING, FALLING = 0.3 + STEPS / 400 + 0.05 * NOISE[0], np.where(STEPS < 120, 0.7, 0.2) + 0.05 * NOISE[0]
HEALTHY = {"kl": 0.3 * (STEPS / 200) ** 2 * np.exp(0.2 * NOISE[1]), "entropy": 1.2 - STEPS / 300 + 0.02 * NOISE[2]}


def with_entries(folder, entries, **more):
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": entries}))
    return evaluate({"folder": folder, "training": {"state": "trainer_state.json"}} | more)


def run_of(folder, **curves):
    entries = [{"step": int(s)} | {key: float(values[s - 1]) for key, values in curves.items()} for s in STEPS]
    return with_entries(folder, entries)


def said(run):
    return " ".join(note["message"] for note in run.summary["notes"])


def test_an_older_trls_state_alone_gives_a_report(tmp_path):
    state = public_data("formats/trainer-state/trainer_state.json")
    run = evaluate({"store": tmp_path, "training": {"state": state}})
    reward = run.metrics().filter(metric="trainer/reward", split="train")
    assert reward["step"].to_list() == list(range(1, 301))
    assert (reward["value"][:30].mean(), reward["value"][-30:].mean()) == pytest.approx((1.128, 1.579), abs=5e-4)
    curves = run.summary["training"]["trainer_curves"]
    assert {"trainer/kl", "trainer/length", "trainer/grad_norm", "trainer/rewards/int_reward_func"} <= curves.keys()
    assert (run.summary["verdict"], [change["better"] for change in run.summary["training"]["changes"]]) == (
        "pass",
        [True],
    )
    assert '<section id="training">' in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "keys",
    [
        ("completion_length", "clip_ratio", "rewards/a/b"),
        ("completions/mean_length", "clip_ratio/region_mean", "rewards/a/b/mean"),
    ],
)
def test_old_and_new_keys_are_one_curve(tmp_path, keys):
    run = run_of(tmp_path, **dict(zip(keys, NOISE, strict=True)), **{"rewards/a/b/std": STEPS})
    curves = {name: curve["values"] for name, curve in run.summary["training"]["trainer_curves"].items()}
    assert curves == dict(
        zip(("trainer/length", "trainer/clip_ratio", "trainer/rewards/a/b"), NOISE.tolist(), strict=True)
    )


def test_a_healthy_run_with_a_spike_has_no_finding_and_no_such_note(tmp_path):
    spiked = HEALTHY["kl"] + 50 * np.isin(STEPS, (90, 91, 92))
    run = run_of(tmp_path, reward=RISING, **HEALTHY | {"kl": spiked})
    assert finding_codes(run.summary) == [] and "KL" not in said(run) and "Entropy" not in said(run)


@pytest.mark.parametrize(
    ("curve", "code", "words"),
    [
        ({"entropy": np.where(STEPS < 110, 1.0, 0.05)}, "entropy_collapse", "Entropy collapsed by step 110"),
        ({"kl": HEALTHY["kl"] / 10 + (STEPS >= 110)}, "kl_jump", "KL jumped at step 110"),
    ],
)
def test_it_is_a_finding_where_a_score_suffers_and_else_a_note(tmp_path, curve, code, words):
    hurt = run_of(tmp_path, reward=FALLING, **HEALTHY | curve)
    assert finding_codes(hurt.summary) == [code, "regression"] and words in hurt.summary["findings"][0]["message"]
    unhurt = run_of(tmp_path, reward=RISING, **HEALTHY | curve)
    assert (finding_codes(unhurt.summary), words in said(unhurt)) == ([], True)


def test_nan_in_the_log_is_a_finding_and_leaves_the_rest_of_the_curve(tmp_path):
    run = run_of(tmp_path, reward=RISING, grad_norm=np.where(STEPS > 150, np.nan, 1.0))
    assert finding_codes(run.summary) == ["not_finite"] and "first at step 151" in run.summary["findings"][0]["message"]
    assert run.summary["training"]["trainer_curves"]["trainer/grad_norm"]["steps"] == list(range(1, 151))


@pytest.mark.parametrize(
    ("text", "words"), [('{"log_history": [{"st', "is not valid JSON"), ("{}", "no `log_history`")]
)
def test_a_bad_state_is_explained(tmp_path, text, words):
    (tmp_path / "state.json").write_text(text)
    ((_, message),) = evaluate({"folder": tmp_path, "training": {"state": "state.json"}}).failures()
    assert str(tmp_path / "state.json") in message and words in message


def test_a_fall_long_before_a_jump_is_not_blamed_on_it(tmp_path):
    early_fall = np.where(STEPS < 30, 0.7, 0.2) + 0.05 * NOISE[0]
    run = run_of(tmp_path, reward=early_fall, kl=HEALTHY["kl"] / 10 + (STEPS >= 150))
    assert (finding_codes(run.summary), "KL jumped" in said(run)) == (["regression"], True)


def test_a_collapse_shows_in_a_short_history_and_one_too_short_says_so(tmp_path):
    entries = [{"step": 10 * n, "reward": (0.95 if n < 9 else 0.05) + 0.01 * NOISE[0, n]} for n in range(19)]
    assert finding_codes(with_entries(tmp_path, entries).summary) == ["regression"]
    assert "too short" in said(with_entries(tmp_path, entries[:4]))
    assert finding_codes(with_entries(tmp_path, []).summary) == ["no_curves"]


@pytest.mark.parametrize(("last", "codes"), [(0.1, ["check_failed", "evaluation_fell"]), (0.7, [])])
def test_the_trainers_own_evaluation_is_watched_and_can_be_checked(tmp_path, last, codes):
    entries = [{"step": s, "eval_reward": r, "eval_reward_std": 0.4} for s, r in ((10, 0.6), (20, 0.8), (30, last))]
    run = with_entries(tmp_path, entries, checks=[{"metric": "trainer/eval_reward", "max_drop": 0.2}])
    assert finding_codes(run.summary) == codes
    assert run.metrics().filter(metric="trainer/eval_reward", split="eval")["value"].to_list() == [0.6, 0.8, last]
    assert "trainer/eval_reward" in (tmp_path / "posteval-out" / "report.html").read_text(encoding="utf-8")
