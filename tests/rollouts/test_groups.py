"""Groups are the trainer's own, where its log shows them, and still pair across checkpoints."""

import json

import numpy as np
import pytest

from helpers import summarise, table_of, value_of, write_jsonl
from posteval.core import records
from posteval.core.errors import InputError


def group_sizes(summary):
    ids = table_of(summary, "rollouts")["sample_id"].to_pylist()
    return [ids.count(name) for name in dict.fromkeys(ids)]


def as_trl_logs(rewards, size, prompts, weights):
    totals = (np.array(rewards) @ weights).reshape(-1, size)
    advantages = (totals - totals.mean(1, keepdims=True)) / (totals.std(1, ddof=1, keepdims=True) + 1e-4)
    return [
        {"step": 1, "prompt": prompts[row // size], "completion": "x", "a": a, "b": b, "advantage": float(advantage)}
        for row, ((a, b), advantage) in enumerate(zip(rewards, advantages.ravel().astype(np.float32), strict=True))
    ]


@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize("kind", ["binary", "continuous"])
@pytest.mark.parametrize("prompts", [["Count the birds."] * 8, list("aabcadde")], ids=["images", "drawn twice"])
def test_trls_blocks_are_found_whatever_the_weights(load, monkeypatch, size, kind, prompts):
    monkeypatch.setattr(records, "BATCH_BYTES", 300)
    rewards = np.random.default_rng(size).random((8 * size, 2))
    rows = as_trl_logs((rewards.round() if kind == "binary" else rewards).tolist(), size, prompts, [2, 0.3])
    assert group_sizes(load({"a.jsonl": rows}, rewards='column = "a"')) == [size] * 8


@pytest.mark.parametrize(
    ("scores", "size"), [([1, 1, 0, 0], 2), ([1, 1, 0, 0], 4), ([1, 0, 1, 0], 4), ([1, 1, 1, 1], 4), ([1, 0, 0, 0], 2)]
)
def test_one_prompts_rows_are_parted_only_where_the_advantages_demand_it(load, scores, size):
    rows = as_trl_logs([[score, 0] for score in scores], size, "qq", [1, 1])
    assert group_sizes(load({"a.jsonl": rows}, rewards='column = "a"')) == [size] * (4 // size)


def test_a_trl_log_that_was_sorted_is_grouped_by_prompt(load):
    rows = sorted(as_trl_logs([[1, 0], [0, 0], [1, 0], [0, 0]], 2, "pq", [1, 1]), key=lambda row: row["a"])
    assert group_sizes(load({"a.jsonl": rows}, rewards='column = "a"')) == [2, 2]


def verl_row(uid, score, question="q", output="x"):
    return {"input": question, "output": output, "gts": "1", "score": score, "step": 1, "uid": uid}


def test_verls_uid_parts_equal_prompts_that_still_pair(tmp_path):
    for step, scores in ((1, [0, 0, 0, 1, 0, 0]), (2, [1, 1, 0, 1, 1, 0])):
        rows = (verl_row(f"u{step}-{n // 2}_{n % 2}_0", s, "qqr"[n // 2]) for n, s in enumerate(scores))
        write_jsonl(tmp_path / f"{step}.jsonl", rows)
    summary = summarise(tmp_path, '[checkpoints]\nglob = "*.jsonl"\n[[rewards]]\nname = "r"\ncolumn = "score"\n')
    delta = summary["checkpoints"][1]["metrics"]["reward/r"]["delta"]
    assert (delta["value"], delta["n"], delta["paired"]) == (pytest.approx(0.5), 3, True)


def test_a_mapped_id_overrides_the_trainers_groups(load):
    dump = {"1.jsonl": [verl_row("u_0_0", 1), verl_row("v_0_0", 0)]}
    assert group_sizes(load(dump, 'fields = { sample_id = "input" }')) == [2]


def test_a_verl_session_is_one_rollout(load, monkeypatch):
    monkeypatch.setattr(records, "BATCH_BYTES", 16)
    asked = "user\nq\nassistant\n"
    rows = [
        verl_row("u_0_0", 0, asked, "Is it 2?"),
        verl_row("u_0_1", 1, f"{asked}Is it 2?\nuser\nNo.\nassistant\n", "1"),
        verl_row("u_1_0", 0, asked, "3"),
    ]
    summary = load({"1.jsonl": rows}, rewards='column = "score"')
    first = table_of(summary, "rollouts").to_pylist()[0]
    assert (group_sizes(summary), value_of(summary, "reward/r")) == ([2], 0.5)
    assert (first["prompt"], first["completion"], first["decoded"]) == (asked, "Is it 2?\n1", "1")
    assert json.loads(first["turns"])[1] == {"role": "user", "content": "No."}
    with pytest.raises(InputError, match=r"line 3: other rows of the session 'u_0_1' came earlier"):
        load({"1.jsonl": [rows[0], rows[2], rows[1]]})
