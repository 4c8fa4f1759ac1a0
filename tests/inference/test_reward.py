"""A model as a reward in the stack."""

import numpy as np
import pytest

from helpers import build, write_jsonl
from posteval.core.errors import InputError

ROWS = [("why", "just so"), ("why", "no idea at all"), ("how", "slowly"), ("how", "")]


@pytest.fixture
def score(tmp_path, step):
    rows = [{"sample_id": prompt, "prompt": prompt, "output_text": completion} for prompt, completion in ROWS]
    write_jsonl(step / "rank_0.jsonl", rows)

    def run(options="", column="judge"):
        config = f"""
            checkpoints.glob = "run/*"
            shards.files = "rank_*.jsonl"
            rewards = [{{ name = "judge", model = "judge", weight = 2.0, options = {{ {options} }} }}]
        """
        run.plan = build(tmp_path, config)
        return run.plan.store.open(run.plan.baseline.jobs["scores"]).table("scores.parquet")[column].to_numpy()

    return run


def test_a_cross_encoder_reads_prompt_and_completion_as_a_pair(tmp_path, save_classifier, ids_of, score):
    model = save_classifier(tmp_path / "judge")
    expected = np.concatenate(
        [model.logits([1, *ids_of(p), 2, *ids_of(c), 2], [0] * (len(p) + 2) + [1] * (len(c) + 1)) for p, c in ROWS]
    )
    np.testing.assert_allclose(score(), expected, atol=1e-5)
    np.testing.assert_allclose(score(column="total"), 2 * expected, atol=1e-5)
    key = score.plan.baseline.jobs["reward/judge"].key
    score('batch_size = 1, device = "cpu"')
    assert score.plan.baseline.jobs["reward/judge"].key == key
    np.testing.assert_allclose(score('activation = "sigmoid"'), 1 / (1 + np.exp(-expected)), atol=1e-5)


def test_a_model_with_a_chat_template_reads_the_conversation(tmp_path, save_classifier, ids_of, chat_template, score):
    model = save_classifier(tmp_path / "judge", chat_template=chat_template)
    expected = [model.logits([1, *ids_of(f"u:{p}"), 2, *ids_of(f"a:{c}"), 2])[0] for p, c in ROWS]
    np.testing.assert_allclose(score(), expected, atol=1e-5)


def test_a_classifiers_label_is_the_reward(tmp_path, save_classifier, ids_of, score):
    model = save_classifier(tmp_path / "judge", labels=3)
    weights = np.exp([model.logits([1, *ids_of(completion), 2]) for _, completion in ROWS])
    got = score('text = "completion", label = "good", activation = "softmax"')
    np.testing.assert_allclose(got, weights[:, 1] / weights.sum(axis=1), atol=1e-5)


def test_a_score_per_token_is_read_at_the_last(tmp_path, save_classifier, ids_of, score):
    model = save_classifier(tmp_path / "judge", single="<s> $A", pair=None)
    expected = [model.hidden(ids_of(prompt + completion))[-1, 4] for prompt, completion in ROWS]
    np.testing.assert_allclose(score('text = "joined", output = "hidden", label = 4'), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", r"gives 3 scores \(bad, good, odd\)\. Say which"),
        ('label = "god"', "Did you mean 'good'"),
        ("label = 3", "from 0 to 2"),
        ("lable = 1", "unknown key 'lable'. Did you mean 'label'"),
        ('output = "logit"', "no output 'logit'"),
    ],
)
def test_wrong_options_are_explained(tmp_path, save_classifier, score, options, message):
    save_classifier(tmp_path / "judge", labels=3)
    with pytest.raises(InputError, match=message):
        score(options)


def test_a_language_model_is_no_reward_model(tmp_path, save_language_model, score):
    save_language_model(tmp_path / "judge")
    with pytest.raises(InputError, match="not a reward model"):
        score()
