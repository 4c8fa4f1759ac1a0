"""Each writer's habits, and mapped fields."""

import json
import struct
import zipfile
import zlib

import pyarrow as pa
import pytest

from helpers import table_of, value_of, write_jsonl
from posteval.core.errors import IncompleteError, InputError


def test_verl_groups_by_input_and_leaves_out_filler(load):
    rows = [("q1", "u1_0_0", 1), ("q2", "u2_0_0", 0), ("q1", "u1_1_0", 0), ("q1", "pad_0_0", 1)]
    dump = [{"input": q, "output": "x", "gts": "[1, 2]", "score": s, "step": 3, "uid": u} for q, u, s in rows]
    summary = load({"3.jsonl": dump}, rewards='column = "score"')
    assert table_of(summary, "scores")["rollout"].to_pylist() == [0, 0, 1]
    assert value_of(summary, "reward/r") == 0.25


def test_ground_truth_may_be_json_in_a_string(load):
    dump = [{"input": "q", "output": "<answer>1 to 3</answer>", "gts": "[[1, 2]]", "score": 0}]
    assert value_of(load({"3.jsonl": dump}, rewards='use = "temporal.iou"'), "reward/r") == 0.5


def test_a_conversational_completion_is_its_assistant_text(load):
    messages = [
        {"role": "assistant", "content": [{"type": "text", "text": "It is 4"}]},
        {"role": "tool", "content": "9"},
    ]
    row = {"prompt": [{"role": "user", "content": "2+2"}], "completion": messages, "advantage": 0, "ground_truth": 4}
    assert value_of(load({"a.jsonl": [row]}), "reward/r") == 1


def test_lm_eval_counts_each_document_once_and_tasks_apart(load):
    def samples(strict, flexible):
        return [
            {"doc_id": index, "target": "1", "resps": [["x"]], "filter": name, "exact_match": score}
            for name, scores in (("strict", strict), ("flexible", flexible))
            for index, score in enumerate(scores)
        ]

    files = {
        "samples_gsm8k_2025-01-01T00-00-00.jsonl": samples(["1.0", "0"], [1, 1]),
        "samples_math_hard_2025-01-01T00-00-00.jsonl": samples([0, 0], [1, 0]),
    }
    first = load(files, 'breakdown = ["task"]', 'column = "exact_match"')
    assert (first["checkpoints"][0]["prompts"], value_of(first, "reward/r")) == (4, 0.25)
    assert (value_of(first, "reward/r[task=gsm8k]"), value_of(first, "reward/r[task=math_hard]")) == (0.5, 0)
    assert value_of(load(files, 'filter = "flexible"', 'column = "exact_match"'), "reward/r") == 0.75
    with pytest.raises(InputError, match="Did you mean 'flexible'"):
        load(files, 'filter = "flexble"')


def zstd_zip(members):
    """An archive as Inspect writes them, which this Python's zipfile can't."""
    body = directory = b""
    for name, value in members:
        raw, path = json.dumps(value).encode(), name.encode()
        packed = pa.compress(raw, "zstd", asbytes=True)
        shared = struct.pack("<HHHHHIIIHH", 63, 0, 93, 0, 33, zlib.crc32(raw), len(packed), len(raw), len(path), 0)
        directory += b"PK\x01\x02\x3f\x00" + shared + struct.pack("<HHHII", 0, 0, 0, 0, len(body)) + path
        body += b"PK\x03\x04" + shared + path + packed
    count = len(members)
    return body + directory + b"PK\x05\x06" + struct.pack("<HHHHIIH", 0, 0, count, count, len(directory), len(body), 0)


def sample(id, grade):
    output = {"choices": [{"message": {"role": "assistant", "content": "attachment://h"}}]}
    record = {"id": id, "epoch": 1, "input": "q", "target": "t", "output": output, "attachments": {"h": f"text {id}"}}
    return f"samples/{id}_epoch_1.json", record | {"scores": {"judge": {"value": grade}}}


def test_inspect_with_zstd_members_where_a_retry_wins(load, tmp_path):
    header = ("header.json", {"status": "success", "eval": {"task": "t"}})
    log = zstd_zip([sample(10, "P"), sample(1, "I"), sample(2, "N"), sample(3, "I"), sample(1, "C"), header])
    summary = load({"log.eval": log}, rewards='column = "scores.judge"')
    assert zipfile.ZipFile(tmp_path / "step-1/log.eval").infolist()[0].compress_type == 93
    assert table_of(summary, "scores")["r"].to_pylist() == [1, 0, 0, 0.5]
    assert table_of(summary, "rollouts")["completion"].to_pylist() == ["text 1", "text 2", "text 3", "text 10"]


def test_an_inspect_log_with_no_header_is_still_running(load):
    with pytest.raises(IncompleteError, match="has not finished"):
        load({"log.eval": zstd_zip([sample(1, "C")])})


def test_parallel_lists_go_along_with_nested_completions(load):
    rows = [{"id": 1, "out": {"texts": ["1", "2"], "scores": [0.25, 0.75]}, "meta": {"level": "easy"}}]
    shards = 'fields = { sample_id = "id", completion = "out.texts[]" }\nbreakdown = ["meta.level"]'
    summary = load({"a.jsonl": rows}, shards, 'column = "out.scores[]"')
    assert table_of(summary, "scores")["r"].to_pylist() == [0.25, 0.75]
    assert value_of(summary, "reward/r[meta.level=easy]") == 0.5


def test_the_inputs_own_rollout_numbers_are_kept(load):
    rows = [{"sample_id": 1, "output_text": "1", "gt": 1, "rollout": number} for number in (2, 0, 1)]
    assert table_of(load({"a.jsonl": rows}), "scores")["rollout"].to_pylist() == [2, 0, 1]


def test_a_mapped_field_that_is_absent_gets_its_nearest_match(load):
    with pytest.raises(InputError, match=r"line 1 has no field 'rollouts\[\].txt'.*Did you mean 'rollouts\[\].text'"):
        load({"a.jsonl": [{"rollouts": [{"text": "1"}]}]}, 'fields = { completion = "rollouts[].txt" }')


JOIN = (
    'fields = {{ sample_id = "qid", completion = "text", ground_truth = "gold" }}\njoin = {{ file = "{}", on = "qid" }}'
)
ASKED = {"a.jsonl": [{"qid": 1, "text": "5"}, {"qid": 2, "text": "5"}]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("answers.json", '[{"qid": 2, "gold": 6}, {"qid": "1", "gold": 5}]'),
        ("answers.json", '{"1": {"gold": 5}, "2": {"gold": 6}}'),
        ("answers.csv", "qid,gold\n1,5\n2,6\n3,7\n"),
    ],
)
def test_ground_truth_is_joined_from_another_file(load, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert table_of(load(ASKED, JOIN.format(name)), "scores")["r"].to_pylist() == [1, 0]


@pytest.mark.parametrize(
    ("answers", "reason"),
    [([(1, 5), (3, 5)], "line 2: qid 2 is not in the file"), ([(1, 5), (2, 6), (1, 7)], "line 3: qid 1 occurs twice")],
)
def test_a_join_never_guesses(load, tmp_path, answers, reason):
    write_jsonl(tmp_path / "answers.jsonl", ({"qid": qid, "gold": gold} for qid, gold in answers))
    with pytest.raises(InputError, match=reason):
        load(ASKED, JOIN.format("answers.jsonl"))
