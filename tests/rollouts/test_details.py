"""The columns that a log may lack, and the input's own fields of the same names."""

from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import finding_codes, table_of, value_of
from posteval.core.errors import InputError
from posteval.core.rollouts.columns import field_values, input_columns
from posteval.core.rollouts.settings import Shards
from posteval.core.rollouts.table import DETAILS, ROLLOUTS, batches, read_columns, values, write_rollouts
from posteval.core.store import Draft

ROW = {"prompt": "q", "completion": "1", "ground_truth": 1}


def shard(*extras):
    return {"a.jsonl": [ROW | extra for extra in extras]}


@pytest.mark.parametrize(
    ("extra", "column", "value"),
    [
        ({"step": "12"}, "step", 12),
        ({"global_step": 12.0}, "step", 12),
        ({"step": "Add the tens"}, "step", None),
        ({"finish_reason": "MAX_TOKENS"}, "finish_reason", "length"),
        ({"finish_reason": {"type": "length", "length": 512}}, "finish_reason", "length"),
        ({"stop_reason": "end_turn"}, "finish_reason", "stop"),
        ({"is_truncated": True}, "finish_reason", "length"),
        ({"tokens": 9}, "completion_tokens", 9),
        ({"completion_ids": [5, 6]}, "completion_tokens", 2),
        ({"usage": {"completion_tokens": 4}}, "completion_tokens", 4),
        ({"error": "timeout", "completion": None}, "error", "timeout"),
        ({"error": {"message": "429"}, "completion": ""}, "error", "429"),
        ({"error": "off by one"}, "error", None),
        ({"error": 0.25, "completion": ""}, "error", None),
        ({"turns": 3}, "turns", None),
    ],
    ids=str,
)
def test_usual_fields_fill_the_columns(load, extra, column, value):
    table = table_of(load(shard(extra)), "rollouts")
    assert (table[column].to_pylist(), table.field(column)) == ([value], DETAILS.field(column))


def test_each_can_be_mapped(load):
    chat = [
        {"role": "assistant", "content": "a"},
        {"role": "user", "content": "b"},
        {"role": "assistant", "content": "1"},
    ]
    row = {"prompt": "q", "ground_truth": 1, "chat": chat, "meta": {"it": 3, "why": "length", "n": 8, "oops": "OOM"}}
    fields = 'turns = "chat", step = "meta.it", finish_reason = "meta.why", '
    fields += 'completion_tokens = "meta.n", error = "meta.oops"'
    table = table_of(load({"a.jsonl": [row]}, f"fields = {{ {fields} }}"), "rollouts")
    found = [values(table, name)[0] for name in ("completion", *DETAILS.names)]
    assert found == ["a\n1", chat, None, 3, "length", 8, "OOM"]


def test_a_mapped_field_must_be_there_and_fit(load):
    with pytest.raises(InputError, match=r"line 2: 'it' is 1\.5\. Give the row a whole number"):
        load(shard({"it": 1}, {"it": 1.5}), 'fields = { step = "it" }')
    with pytest.raises(InputError, match=r"no field 'itr' \(`shards.fields.step`\)"):
        load(shard({"it": 1}), 'fields = { step = "itr" }')


def test_token_counts_go_along_with_nested_rollouts(load):
    row = {"prompt": "q", "ground_truth": 1, "rollouts": [{"text": "1", "tokens": 2}, {"text": "2", "tokens": 5}]}
    summary = load({"a.jsonl": [row]}, 'fields = { completion = "rollouts[].text" }')
    assert table_of(summary, "rollouts")["completion_tokens"].to_pylist() == [2, 5]


def test_configurations_still_reach_the_inputs_fields_of_those_names(load, tmp_path):
    (tmp_path / "mine.py").write_text("def f(completions, turns, **rest):\n    return turns\n")
    files = shard({"error": 0.25, "step": "easy", "turns": 3}, {"error": 0.75, "step": "hard", "turns": 5})
    rewards = 'column = "error"\n[[rewards]]\nname = "f"\nuse = "mine.py:f"'
    summary = load(files, 'breakdown = ["step"]', rewards)
    assert (value_of(summary, "reward/r[step=hard]"), value_of(summary, "reward/f")) == (0.75, 4)


def test_each_step_may_number_its_own_prompts(load):
    summary = load(shard({"step": 2, "sample_id": 0}, {"step": 1, "sample_id": 0, "ground_truth": 2}))
    assert "colliding_ids" not in finding_codes(summary)


def test_the_token_limit_is_no_reason_to_load_again():
    assert Shards(max_tokens=512).for_reading() == Shards().for_reading()


def artifact_in(folder):
    return SimpleNamespace(path=lambda name: folder / name, facts={}, manifest=SimpleNamespace(created=""))


def test_a_table_from_before_these_columns_reads_as_if_it_had_them(tmp_path):
    pq.write_table(pa.table({"sample_id": ["a"], "completion": ["x"], "error": [0.5]}), tmp_path / ROLLOUTS)
    old = artifact_in(tmp_path)
    assert read_columns(old, ["error", "turns"]).to_pylist() == [{"error": None, "turns": None}]
    assert [batch.to_pylist() for batch in batches(old, ["completion", "step"])] == [
        [{"completion": "x", "step": None}]
    ]
    assert (input_columns(old), field_values(old, "error")) == ({"error": "input.error"}, [0.5])


def test_an_edited_completion_loses_the_turns_of_its_original(tmp_path):
    turns = [{"role": "assistant", "content": "6", "reasoning_content": "2*3"}]
    columns = {"sample_id": ["a", "a"], "completion": ["<think>2*3</think>6", "6"], "turns": [turns, turns]}
    write_rollouts(Draft(tmp_path, tmp_path), columns | {"error": [0.5, 0.5]})
    made = artifact_in(tmp_path)
    assert (values(read_columns(made), "turns"), field_values(made, "error")) == ([turns, None], [0.5, 0.5])
