import numpy as np
import pytest
from scipy.stats import ttest_rel, zscore

from helpers import build, finding_codes, write_jsonl
from posteval.core.engine.publishing import run_of
from posteval.core.report.recommend import recommend
from posteval.core.retention.findings import forgetting

# Prompts differ far more than checkpoints do, so only a paired test can tell checkpoints apart.
BASE = np.random.default_rng(0).normal(0, 3, 40)
REASONED, BARE = ["<think>So.</think><answer>1</answer>"] * 40, ["<answer>1</answer>"] * 40


def shifted(shift, seed):
    """BASE with noise whose mean is exactly `shift`, and whose standard error is exactly 0.1."""
    return BASE + shift + zscore(np.random.default_rng(seed).normal(size=40), ddof=1) * 0.1 * 40**0.5


def kept(found):
    return found.summary["recommended"]


def test_ties_are_paired_and_corrected_for_their_number(run_from):
    scores = [shifted(-0.5, 1), shifted(-0.3, 2), shifted(-0.22, 3), shifted(-0.05, 4), BASE]
    p = [ttest_rel(BASE, other).pvalue for other in scores[:4]]
    assert p[1] < 0.05 / 4 < p[2] < 0.05
    keep = kept(run_from({step: {"score": score} for step, score in enumerate(scores)}))
    assert (keep["name"], keep["metric"], keep["ties"]) == ("step-4", "reward/total", ["step-2", "step-3"])
    assert keep["message"].endswith("though it can't be told apart from step-2 or step-3.")


def test_a_clear_winner_need_not_be_the_latest(run_from):
    keep = kept(run_from({0: {"score": shifted(-1, 1)}, 1: {"score": BASE}, 2: {"score": shifted(-1, 2)}}))
    assert (keep["name"], keep["ties"], keep["faults"]) == ("step-1", [], [])


def test_lacking_the_hard_prompts_wins_nothing(run_from):
    easy = np.argsort(BASE)[20:]
    steps = {0: {"score": BASE - 1}, 1: {"sample_id": easy, "score": BASE[easy] - 0.5}, 2: {"score": BASE}}
    assert steps[1]["score"].mean() > BASE.mean()
    assert kept(run_from(steps))["name"] == "step-2"


@pytest.mark.parametrize(
    ("settings", "metric", "name"),
    [
        ("", "reward/total", "step-1"),
        ('[report]\nkeep_by = "b"', "reward/b", "step-0"),
        ('[audit]\ntrue_metrics = ["b"]', "reward/b", "step-0"),
        ('[audit]\ntrue_metrics = ["b"]\n[report]\nkeep_by = "reward/a"', "reward/a", "step-1"),
        ('weight = -1\n[report]\nkeep_by = "b"', "reward/b", "step-1"),
    ],
)
def test_what_it_goes_by(run_from, settings, metric, name):
    steps = {0: {"a": BASE, "b": BASE}, 1: {"a": BASE + 1, "b": shifted(-0.05, 1)}}
    keep = kept(run_from(steps, settings, rewards="ab"))
    assert (keep["metric"], keep["name"]) == (metric, name)


def test_a_mistyped_metric_recommends_nothing(run_from):
    keep = kept(run_from({0: {"score": BASE}, 1: {"score": BASE + 1}}, '[report]\nkeep_by = "reward/scor"'))
    assert keep["name"] is None
    assert "reward/score" in keep["message"]


def test_a_gamed_total_gives_way_to_the_true_metric(run_from):
    steps = {0: {"hack": BASE, "true": BASE}, 1: {"hack": BASE + 5, "true": BASE - 1}}
    found = run_from(steps, '[audit]\ntrue_metrics = ["true"]\n[report]\nkeep_by = "total"', rewards=("hack", "true"))
    assert "reward_gamed" in finding_codes(found.summary)
    assert (kept(found)["name"], kept(found)["metric"]) == ("step-0", "reward/true")
    assert "the total is being gamed" in kept(found)["message"]


def test_a_dip_that_is_over_leaves_the_total_to_go_by(report):
    found = report({n: {"score": BASE + n, "completion": texts} for n, texts in enumerate((REASONED, BARE, REASONED))})
    assert (kept(found)["name"], kept(found)["faults"]) == ("step-2", [])
    assert found.summary["verdict"] == "pass" and "It has recovered: at step-2 the share is 100%" in found.markdown


def test_a_gamed_total_with_no_true_metric_recommends_nothing(run_from):
    found = run_from({0: {"score": BASE, "completion": REASONED}, 1: {"score": BASE + 1, "completion": BARE}})
    assert "reasoning_collapse" in finding_codes(found.summary)
    assert kept(found)["name"] is None
    assert "gamed from step-1 on" in kept(found)["message"]


@pytest.mark.parametrize("prompts", [1, 3])
def test_a_few_prompts_of_its_own_make_no_winner(run_from, prompts):
    steps = {step: {"sample_id": 10 * step + np.arange(prompts), "score": BASE[:prompts] + step} for step in range(3)}
    keep = kept(run_from(steps))
    assert (keep["name"], keep["ties"]) == (None, [])
    assert "would be luck" in keep["message"]


def test_one_checkpoint_is_no_choice(run_from):
    assert kept(run_from({0: {"score": BASE}})) is None


SHORT = '[[checks]]\nmetric = "text/length"\nmax = 10'
LONG = {"completion": ["far too many words"] * 40}


def test_a_check_that_the_pick_fails_is_named_though_only_the_latest_is_judged(run_from):
    found = run_from({0: {"score": BASE - 2}, 1: {"score": BASE} | LONG, 2: {"score": BASE - 1}}, SHORT)
    assert found.summary["verdict"] != "fail"
    assert kept(found)["name"] == "step-1"
    assert "But it fails the check max = 10 on text/length." in kept(found)["message"]
    # Since step-2 has fallen from step-1, only the first is left.
    assert "The best checkpoint with no fault is the base model (step-0)" in kept(found)["message"]


def test_a_tie_without_the_fault_is_kept_instead(run_from):
    keep = kept(run_from({0: {"score": BASE - 2}, 1: {"score": shifted(-0.05, 1)}, 2: {"score": BASE} | LONG}, SHORT))
    assert (keep["name"], keep["best"], keep["ties"], keep["faults"]) == ("step-1", "step-2", ["step-2"], [])
    assert "step-2 has the highest, but it fails the check" in keep["message"]


def test_where_every_tie_has_a_fault_the_one_with_the_fewest_is_kept(run_from):
    longer = {"completion": ["far, far, far too many words"] * 40}
    steps = {1: {"score": shifted(-0.05, 1)} | LONG, 2: {"score": BASE} | longer}
    keep = kept(run_from(steps, f"{SHORT}\n{SHORT.replace('10', '20')}"))
    assert (keep["name"], keep["best"], len(keep["faults"])) == ("step-1", "step-2", 1)


@pytest.mark.parametrize(("first", "is_base"), [(0, True), (100, False)])
def test_it_says_plainly_when_the_base_model_is_the_best(run_from, first, is_base):
    keep = kept(run_from({first: {"score": BASE}, 200: {"score": shifted(-1, 1)}}))
    assert (keep["name"], keep["is_base"]) == (f"step-{first}", is_base)
    assert ("the base model is the best choice" in keep["message"]) == is_base


LOOPS = {"completion": ["and then again " * 60] * 40}


def test_a_tie_that_repeats_itself_gives_way(run_from):
    keep = kept(run_from({0: {"score": BASE - 2}, 1: {"score": shifted(-0.05, 1)}, 2: {"score": BASE} | LOOPS}))
    assert (keep["name"], keep["best"]) == ("step-1", "step-2")
    assert "it repeats itself (from step-2 on)" in keep["message"]


def test_repetition_that_has_passed_faults_only_the_checkpoints_that_had_it(run_from):
    found = run_from({0: {"score": BASE - 2}, 1: {"score": BASE} | LOOPS, 2: {"score": shifted(-0.05, 1)}})
    assert (kept(found)["name"], kept(found)["best"], found.summary["verdict"]) == ("step-2", "step-1", "pass")


def test_repetition_in_the_training_log_faults_the_checkpoints_after_it(report, tmp_path):
    rows = (
        {
            "step": step,
            "prompt": f"{step}/{n}",
            "completion": LOOPS["completion"][0] if step > 20 else "text",
            "score": 0,
        }
        for step in range(1, 41)
        for n in range(4)
    )
    write_jsonl(tmp_path / "log.jsonl", rows)
    steps = {0: {"score": BASE - 2}, 10: {"score": shifted(-0.05, 1)}, 30: {"score": BASE}}
    found = report(steps, '[training]\nfiles = "log.jsonl"')
    assert (kept(found)["name"], kept(found)["best"]) == ("step-10", "step-30")
    assert found.data["axis"] == [0, 40]


def test_a_deleted_pick_says_so(run_from, tmp_path):
    run_from({0: {"score": BASE}, 1: {"score": BASE + 2}})
    (tmp_path / "run/step-1.jsonl").unlink()
    assert kept(run_from({2: {"score": BASE + 1}}))["faults"] == ["its files have been deleted"]


def test_without_rewards_the_lowest_loss_is_kept_and_its_forgetting_named(tmp_path):
    write_jsonl(tmp_path / "corpus.jsonl", ({"section_id": f"s{i}", "text": f"text {i}"} for i in range(40)))
    for step, (retention, validation) in enumerate([(2, 3), (2.5, 2), (3, 2.5)]):
        for file, level in (("old", retention), ("new", validation)):
            rows = ({"section_id": f"s{i}", "loss": level + i % 2 / 1e4} for i in range(40))
            write_jsonl(tmp_path / f"run/step-{step}/{file}.jsonl", rows)
    retention = 'corpus = "corpus.jsonl"\nfrac = 0.5\nlosses = "old.jsonl"\nvalidation_losses = "new.jsonl"'
    history = run_of(build(tmp_path, f'[checkpoints]\nglob = "run/*"\n[retention]\n{retention}'))
    keep = recommend(history, list(forgetting(history)))
    assert (keep["name"], keep["metric"]) == ("step-1", "validation/loss")
    assert keep["faults"] == ["it has begun to forget (retention/loss 2.500, from 2.000)"]
