"""Several texts in one row, against each text alone in transformers."""

import numpy as np
import pytest
import torch
from inference.hf_models import assert_logprobs_as_in_torch

from posteval.core.models.packing import in_rows, pack

transformers = pytest.importorskip("transformers")


def texts_with_shared_beginnings(seed, count=40):
    rng = np.random.default_rng(seed)
    prompts = [rng.integers(3, 30, size) for size in (0, 1, 5, 20, 45)]
    return [np.r_[prompts[rng.integers(5)], rng.integers(3, 6, rng.integers(2, 9))] for _ in range(count)]


@pytest.mark.parametrize("seed", range(20))
def test_each_token_sees_its_own_text_and_no_other(seed):
    texts = texts_with_shared_beginnings(seed)
    rows = in_rows(texts, usual=30, most=48, lanes=2)
    assert sorted(index for row in rows for index in row) == list(range(len(texts)))
    for row in rows:
        packed = pack([texts[index] for index in row])
        assert len(packed.ids) <= 48 or len(row) == 1
        for index, places in zip(row, packed.places, strict=True):
            assert packed.targets[places].tolist() == texts[index][1:].tolist()
            for position, place in enumerate(places):
                seen = np.flatnonzero(packed.ends[: place + 1] > place)
                assert packed.ids[seen].tolist() == texts[index][: position + 1].tolist()
                assert packed.positions[seen].tolist() == list(range(position + 1))


def check(model, opened):
    """Compare with torch. Returns the tokens that went through the model, as a share of those in the texts."""
    texts, fed, run = [text.tolist() for text in texts_with_shared_beginnings(0)], [], opened.session.run
    opened.logprobs([[3, 4]])
    opened.session.run = lambda feed: fed.append(feed["input_ids"].size) or run(feed)
    assert_logprobs_as_in_torch(opened, model.eval(), texts)
    return sum(fed) / sum(map(len, texts))


@pytest.mark.slow
def test_a_shared_prompt_is_computed_once(step, save_llama, open_model):
    assert check(save_llama(step), open_model(step)) < 0.4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("GPT2LMHeadModel", {}),  # learned positions, which only the trial notices
        ("MistralForCausalLM", {"sliding_window": 32, "intermediate_size": 16, "num_key_value_heads": 1}),
    ],
)
def test_models_that_count_places_in_the_row_are_still_right(step, save_tokenizer, open_model, kind, settings):
    kind, sizes = getattr(transformers, kind), {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = kind(kind.config_class(vocab_size=40, initializer_range=0.3, **sizes, **settings))
    model.save_pretrained(step)
    save_tokenizer(step)
    check(model, open_model(step))
