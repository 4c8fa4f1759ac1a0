"""Each shape of pair, and the health of a set."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import public_data, write_jsonl
from posteval.core.errors import InputError
from posteval.core.preference import PreferenceDataset, PreferencePair, dataset_health, read_pairs


def turn(role, content):
    return {"role": role, "content": content}


SYSTEM, ASK, YES, NO = turn("system", "S"), turn("user", "Q"), turn("assistant", "yes"), turn("assistant", "no")
CHAT = PreferencePair([ASK], "yes", "no")
HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Sky?\n\nAssistant:"
GOOD = {"prompt": "Q", "chosen": "yes", "rejected": "no"}

SHAPES = {
    "trl text": (GOOD, PreferencePair("Q", "yes", "no")),
    "trl text, no prompt": (
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
        PreferencePair("The sky is", " blue.", " black."),
    ),
    "trl messages": ({"prompt": [ASK], "chosen": [YES], "rejected": [NO]}, CHAT),
    "trl messages, no prompt": ({"chosen": [ASK, YES], "rejected": [ASK, NO]}, CHAT),
    "trl messages that repeat the prompt": ({"prompt": [ASK], "chosen": [ASK, YES], "rejected": [ASK, NO]}, CHAT),
    "text prompt, message answers": ({"prompt": "Q", "chosen": [YES], "rejected": [NO]}, CHAT),
    "hh": (
        {"chosen": f"{HH} It is blue.", "rejected": f"{HH} It is red.\n\nHuman: Sure?\n\nAssistant: Yes."},
        PreferencePair(HH, " It is blue.", " It is red.\n\nHuman: Sure?\n\nAssistant: Yes."),
    ),
    "hh with a prompt": ({"prompt": HH, "chosen": f"{HH} a", "rejected": f"{HH} b"}, PreferencePair(HH, " a", " b")),
    "ultrafeedback": (
        {"prompt": "Q", "chosen": [ASK, YES], "rejected": [ASK, NO], "score_chosen": 8.0, "score_rejected": 8.0},
        PreferencePair([ASK], "yes", "no", 8, 8),
    ),
    "sharegpt": (
        {
            "system": "S",
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
        PreferencePair([SYSTEM, ASK], "yes", "no"),
    ),
    "two outputs and a label": (
        {"input": "Q", "output_1": "no", "output_2": "yes", "label": 2},
        PreferencePair("Q", "yes", "no"),
    ),
    "a label that is metadata": (GOOD | {"label": 2}, PreferencePair("Q", "yes", "no", metadata={"label": 2})),
    "token ids": (
        {"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [3, 4], "annotator": 5},
        PreferencePair([1], [2], [3, 4], annotator_id="5"),
    ),
    "whole token sequences": (
        {"chosen_input_ids": [1, 2, 3], "rejected_input_ids": [1, 2, 4, 5]},
        PreferencePair([1, 2], [3], [4, 5]),
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_from_jsonl_and_parquet(tmp_path, shape):
    record, expected = SHAPES[shape]
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "pairs.parquet")
    assert list(read_pairs(write_jsonl(tmp_path / "pairs.jsonl", [record]))) == [expected]
    assert list(read_pairs(tmp_path / "pairs.parquet")) == [expected]


def test_a_spreadsheet_keeps_answers_as_text(tmp_path):
    lines = ["Pairs", "Prompt;Chosen;Rejected;Score chosen;Score rejected", "1+1;2;[1, 2];7.5;", ";;;;"]
    (tmp_path / "pairs.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert list(read_pairs(tmp_path / "pairs.csv")) == [PreferencePair("1+1", "2", "[1, 2]", 7.5)]
    (tmp_path / "ids.csv").write_text('prompt_ids,chosen_ids,rejected_ids\n[1],"[2, 3]",[4]\n')
    assert list(read_pairs(tmp_path / "ids.csv")) == [PreferencePair([1], [2, 3], [4])]


def test_named_fields_and_chat(tmp_path):
    path = write_jsonl(tmp_path / "pairs.jsonl", [{"q": "Q", "a": "no", "b": "yes", "winner": "2"}])
    assert list(read_pairs(path, chat=True, prompt="q", chosen="a", rejected="b", label="winner")) == [CHAT]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Q", "chosen": "yes"}, "`rejected` is missing"),
        (GOOD | {"chosen": None}, "`chosen` is missing"),
        (GOOD | {"chosen": " "}, "the chosen response is empty"),
        ({"chosen": f"{HH} a", "rejected": HH}, "the rejected response is empty"),
        ({"prompt": [1], "chosen": [], "rejected": [2]}, "the chosen response is empty"),
        ({"chosen": [ASK], "rejected": [ASK, NO]}, "`chosen` ends with a turn of 'user'"),
        ({"chosen": [ASK, YES], "rejected": [SYSTEM, ASK, NO]}, "`chosen` and `rejected` differ before"),
        (GOOD | {"chosen": [{"text": "yes"}]}, "`chosen` has the message"),
        (GOOD | {"score_chosen": "7,5"}, "`chosen_score` is '7,5'"),
        ({"input": "Q", "output_1": "a", "output_2": "b", "label": 0}, "`label` is 0"),
        ({"input": "Q", "output_1": "a", "output_2": "b"}, "`label` is missing"),
    ],
)
def test_a_bad_pair_is_named_by_its_row(tmp_path, record, message):
    with pytest.raises(InputError, match=f"pairs.jsonl, line 2: {message}"):
        read_pairs(write_jsonl(tmp_path / "pairs.jsonl", [GOOD, record]))


def test_an_empty_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no pair"):
        read_pairs(write_jsonl(tmp_path / "pairs.jsonl", []))


def test_the_public_sets():
    sharegpt = read_pairs(public_data("preferences/dpo_en_demo.json"))
    health = dataset_health(sharegpt)
    assert (len(sharegpt), health.chosen_longer, len(health.duplicates)) == (300, 131, 5)
    llmbar = read_pairs(public_data("preferences/llmbar-natural.json"))
    assert (len(llmbar), dataset_health(llmbar).chosen_longer) == (100, 56)


def test_health_names_the_rows():
    pairs = [
        PreferencePair("p", "long", "b", 2, 1),
        PreferencePair("p", "long", "b"),
        PreferencePair("p", "b", "long"),
        PreferencePair("q", "same", "same\n"),
        PreferencePair("r", "long", "b", 1, 2),
        PreferencePair("s", "a", "b", 1, 1),
    ]
    health = dataset_health(PreferenceDataset(pairs))
    found = (health.duplicates, health.reversed, health.identical, health.contradicted, health.tied_scores)
    assert [rows.tolist() for rows in found] == [[1], [0, 1, 2], [3], [4], [5]]
    assert (health.chosen_longer, health.rejected_longer, health.length_bias.value) == (3, 2, 0.5)
    assert health.agreement.value is None


def test_agreement_between_annotators():
    votes = [("p", "x", "a"), ("p", "y", "a"), ("p", "z", "b"), ("q", "x", "a"), ("q", "y", "a"), ("r", "z", "a")]
    dataset = PreferenceDataset(
        PreferencePair(prompt, pick, "b" if pick == "a" else "a", annotator_id=who) for prompt, who, pick in votes
    )
    health = dataset_health(dataset)
    assert not len(health.duplicates)
    assert (health.agreement.value, health.agreement.n) == (pytest.approx((1 / 3 + 1) / 2), 2)
    assert [tuple(row.values()) for row in health.annotators.to_pylist()] == [
        ("x", 2, 2, 0.75),
        ("y", 2, 2, 0.75),
        ("z", 2, 1, 0),
    ]
