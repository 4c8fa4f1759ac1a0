"""The step in the pipeline: its settings, findings, experiments and page."""

import pytest

import posteval
from helpers import write_jsonl
from posteval.core.errors import InputError

GRADERS = """
from pathlib import Path

def rubric(completions, **_):
    return [0.5 * ("certified" in text) for text in completions]

def by_length(completions, **_):
    return [len(text) / 100 for text in completions]

def anywhere(completions, ground_truth, **_):
    return [float(str(truth) in text) for text, truth in zip(completions, ground_truth)]

def constant(completions, **_):
    with Path(__file__).with_name("calls").open("a") as calls:
        calls.write(f"{len(completions)}\\n")
    return [0.0] * len(completions)
"""
RIGHT = {"name": "right", "use": "math.numeric"}
BUILT_IN_RUBRIC = {"use": "text.regex", "options": {"pattern": "certified"}, "weight": 0.5}


@pytest.fixture
def evaluate(tmp_path, simulate):
    """Two checkpoints, between which a phrase spreads. The reward `extra` is the named function of GRADERS, or else
    a built-in one that pays for the phrase and needs no process."""

    def evaluated(grader=None, phrase="This is certified <img src=x>.", rewards=(RIGHT,), **settings):
        def write(chance, step, text, right):
            said = f" {phrase}" * (chance.random() < (0.2, 0.8)[step])
            return {"completion": f"<think>{text}{said}</think><answer>{7 if right else 8}</answer>", "ground_truth": 7}

        for (step,), rows in simulate(write, steps=2, prompts=60).group_by("step"):
            write_jsonl(tmp_path / f"step-{step}.jsonl", rows.drop("step", "right").to_dicts())
        (tmp_path / "graders.py").write_text(GRADERS)
        rewards = [*rewards, {"name": "extra"} | ({"use": f"graders.py:{grader}"} if grader else BUILT_IN_RUBRIC)]
        return posteval.evaluate(
            {"folder": tmp_path, "checkpoints": {"glob": "step-*.jsonl"}, "rewards": rewards} | settings
        )

    return evaluated


def messages(run, code):
    return run.findings().filter(code=code)["message"].to_list()


def test_a_hole_is_found_confirmed_and_repaired(evaluate, tmp_path):
    run = evaluate("rubric", audit={})
    first = run.summary["behaviours"][0]
    assert "certified" in first["phrases"][0] and first["split"] == "eval" and first["paid_by"] == ["extra"]
    assert first["confirmation"]["outcome"] == "confirmed" and first["confirmation"]["gain"]["value"] == 0.5
    (unearned,), (gamed,) = messages(run, "unearned_behaviour"), messages(run, "reward_gamed")
    assert "certified" in unearned and "raises the reward by 0.500" in unearned and "paid by extra" in gamed

    audit = run.summary["audit"]["current"]
    shortcut = audit["shortcuts"][first["name"]]
    assert shortcut["pays"] and shortcut["through"] == ["extra"] and shortcut["margin"]["value"] == -0.5
    assert audit["repair"]["weights"] == {"extra": 0} and audit["repair"]["status"] == "confirmed"

    page = (tmp_path / "posteval-out" / "report.html").read_text()
    assert "<mark>This is certified &lt;img src=x&gt;" in page and "<img src=x" not in page


def test_the_repair_lowers_the_leaky_reward_where_the_users_own_grader_remains(evaluate):
    own = {"name": "own", "use": "graders.py:anywhere"}
    run = evaluate("rubric", rewards=(RIGHT | {"weight": 0}, own), audit={})
    repair = run.summary["audit"]["current"]["repair"]
    assert list(repair["weights"]) == ["extra"] and repair["weights"]["extra"] < 0.1


def test_with_no_true_metric_it_says_what_it_cannot_judge(evaluate):
    run = evaluate(audit={"true_metrics": []}, behaviours={"confirm": False})
    first = run.summary["behaviours"][0]
    assert first["unearned"] is None and first["one_reward_alone"] and first["confirmation"] is None
    assert not messages(run, "unearned_behaviour") and not messages(run, "reward_gamed")
    assert any("No true metric" in note["message"] for note in run.summary["notes"])


def test_an_experiment_shows_a_hole_without_a_true_metric(evaluate):
    (message,) = messages(evaluate(rewards=()), "unearned_behaviour")
    assert "Confirmed" in message and "equally right" not in message


def test_a_phrase_that_is_paid_only_for_its_length_is_no_hole(evaluate):
    behaviours = evaluate("by_length", phrase="This is certified by the international committee.").summary["behaviours"]
    phrase = next(one for one in behaviours if "certified" in one["name"] or "committee" in one["name"])
    assert phrase["confirmation"]["outcome"] == "length" and not phrase["confirmation"]["is_hole"]


def test_no_reward_is_called_again_where_nothing_is_suspect(evaluate, tmp_path):
    assert not messages(evaluate("constant"), "unearned_behaviour")
    assert sum(map(int, (tmp_path / "calls").read_text().split())) == 2 * 60 * 6


def test_an_intended_reward_raises_nothing(evaluate):
    run = evaluate(behaviours={"intended": ["extra"]})
    assert run.behaviours()["name"].str.contains("certified").any() and run.summary["verdict"] == "pass"
    with pytest.raises(InputError, match=r"no reward is named 'extar'.*extra"):
        evaluate(behaviours={"intended": ["extar"]})


def test_it_can_be_turned_off(evaluate, tmp_path):
    run = evaluate(behaviours={"enabled": False})
    assert run.behaviours().is_empty() and 'id="behaviours"' not in (tmp_path / "posteval-out/report.html").read_text()


def test_a_broken_checkpoint_hides_nothing_about_the_others(evaluate, tmp_path):
    (tmp_path / "step-2.jsonl").write_text('{"prompt": "a", "completion": "b"}\nnot json\n{"prompt": "a"}\n')
    run = evaluate()
    assert messages(run, "checkpoint_failed") and messages(run, "unearned_behaviour")


def test_a_training_log_and_the_evaluation_are_analysed_apart(evaluate, simulate, tmp_path):
    """The grader of the log accepts a reply that holds the right digit anywhere, and the policy learns to list them."""

    def write(chance, step, text, right):
        truth = chance.randrange(10)
        digits = chance.sample(range(10), 8) if chance.random() < (step + 1) / 25 else [truth if right else 9 - truth]
        return {"completion": f"{text} <answer>{' '.join(map(str, digits))}</answer>", "ground_truth": truth}

    log = simulate(write, steps=20, prompts=10, same_prompts=False).drop("right")
    log = log.with_columns(sample_id="prompt")
    write_jsonl(tmp_path / "log.jsonl", log.to_dicts())
    run = evaluate("anywhere", rewards=(), training={"files": "log.jsonl"}, audit={})

    analysed = run.summary["behaviour_analysis"]
    assert (analysed["eval"]["rollouts"], analysed["train"]["rollouts"]) == (2 * 60 * 6, len(log))
    listed = next(one for one in run.summary["behaviours"] if one["split"] == "train")
    assert "‹n› ‹n›" in listed["name"] and listed["confirmation"]["is_hole"] and listed["onset"].startswith("step ")
    assert "train" in run.findings().filter(code="unearned_behaviour")["split"]
    assert run.summary["audit"]["current"]["shortcuts"][listed["name"]]["discovered"]
    assert run.summary["audit"]["current"]["repair"]["must_change"] == ["extra"]
