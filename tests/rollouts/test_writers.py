"""Files as ms-swift, verifiers, prime-rl, W&B and OpenAI's APIs write them.

The builders follow what `GRPOTrainer.log` of ms-swift 4.6 and `Episode.to_record` of verifiers 0.4 wrote when run.
"""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import summarise, table_of, value_of, write_jsonl
from posteval.core.errors import InputError


def columns(summary, *names):
    return [table_of(summary, "rollouts")[name].to_pylist() for name in names]


def test_trls_messages_of_differing_keys_are_arrow_json(load):
    turns = [{"role": "assistant", "content": "4", "reasoning_content": "2+2"}, {"role": "tool", "content": "5"}]
    messages = pa.array(map(json.dumps, turns)).cast(pa.json_())
    table = {"prompt": ["q"], "completion": pa.ListArray.from_arrays([0, 2], messages), "advantage": [0.0]}
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(table | {"solution": ["4"]}), sink)
    summary = load({"a.parquet": sink.getvalue().to_pybytes()})
    assert (value_of(summary, "reward/r"), json.loads(columns(summary, "turns")[0][0])) == (1, turns)


def swift_line(step, prompts, **more):
    scores = {"MathAccuracy": [1.0, 0.0, 1.0, 1.0], "advantages": [0.707, -0.707, 0.0, 0.0], "solution": list("1111")}
    return {"step": [str(step)] * 4, "prompt": list(prompts), "completion": list("1211"), **scores, **more}


def test_swifts_lines_are_tables_and_its_evaluations_are_left_out(load):
    steps = [(0, "eeff"), (1, "aabb"), (2, "ccdd"), (3, "ccdd"), (4, "gggg"), (4, "eeff"), (4, "eeff")]
    summary = load({"completions.jsonl": [swift_line(*step) for step in steps]})
    assert columns(summary, "step", "prompt") == [[1] * 4 + [2] * 4 + [4] * 4, list("aabbccddgggg")]
    assert (summary["checkpoints"][0]["prompts"], value_of(summary, "reward/r")) == (6, 0.75)
    assert "2 lines were logged after an evaluation" in str(summary["notes"])


def test_swifts_groups_hold_where_earlier_turns_make_the_prompts_differ(load):
    line = swift_line(1, ["q tried 5", "q tried 6", "r", "r tried 2"], num_turns=[2, 2, 1, 2])
    assert columns(load({"completions.jsonl": [line]}), "rollout") == [[0, 1, 0, 1]]


def test_swifts_megatron_log_has_another_name_for_the_step(load):
    line = {"gen_step": [0, 0], "prompt": ["q", "q"], "completion": ["1", "2"], "solution": ["1", "1"]}
    assert columns(load({"completions.jsonl": [line]}), "step") == [[0, 0]]


def test_a_swift_line_with_a_short_column_is_a_bad_row(load):
    with pytest.raises(InputError, match="line 2: not a table of lists of one length"):
        load({"completions.jsonl": [swift_line(1, "aabb"), swift_line(2, "aab")]})


def test_verifiers_results_keep_environments_apart(load):
    row = {"example_id": 0, "prompt": "q", "completion": "1", "reward": 1.0, "error": None, "is_truncated": False}
    rows = [
        row | {"task": "math", "answer": "1", "token_usage": {"output_tokens": 3.0}},
        row | {"task": "code", "reward": 0.0, "is_truncated": True, "error": {"error_chain_str": "ToolError"}},
    ]
    summary = load({"results.jsonl": rows}, rewards='column = "reward"')
    assert columns(summary, "sample_id", "ground_truth", "error", "finish_reason", "completion_tokens") == [
        ["math/0", "code/0"],
        ["1", None],
        [None, "ToolError"],
        ["stop", "length"],
        [3, None],
    ]


TASK = {"type": "Sums", "data": {"idx": 0, "prompt": "2*3?", "answer": "6"}, "key": "k0", "hash": "h0"}
CALL = {"id": "c1", "type": "function", "name": "mul", "arguments": '{"a": 2}'}


def node(role, content, parent=None, sampled=False, **more):
    message = {"role": role, **({} if content is None else {"content": content}), **more}
    return {**({} if parent is None else {"parent": parent}), "message": message, "sampled": sampled, "token_ids": []}


def trace(correct=1.0, **changes):
    return {
        "id": "t",
        "task": TASK,
        "agent": {"config": {}, "name": "agent", "trainable": True},
        "nodes": [
            node("user", "1*1?"),
            node("assistant", "an example", 0),
            node("user", "2*3?", 1),
            node("assistant", None, 2, True, reasoning_content="Hm.", tool_calls=[CALL]),
            node("tool", "6", 3, tool_call_id="c1"),
            node("assistant", "6", 4, True),
        ],
        "calls": [
            {"node": 3, "finish_reason": "tool_calls", "usage": {"prompt_tokens": 5, "completion_tokens": 7}},
            {"node": 5, "finish_reason": "length", "usage": {"prompt_tokens": 14, "completion_tokens": 2}},
        ],
        "rewards": {"correct": {"score": correct, "weight": 2.0}, "short": {"score": 0.5, "weight": 0.5}},
        "metrics": {},
        "info": {},
        "ok": True,
        "errors": [],
    } | changes


def episode(*traces, group="g", work="train", step=3, **changes):
    run = {"type": "train", "id": "r", "work": {"type": work, "step": step}}
    head = {"env": {"id": "sums", "name": "sums"}, "task": TASK, "group": {"id": group}, "run": run}
    return head | {"ok": True, "errors": [], "traces": list(traces)} | changes


def test_an_episode_is_its_trained_agents_sampled_turns(load):
    judge = trace(agent={"name": "judge", "trainable": False})
    retried = trace(0.0, errors=[{"type": "Timeout", "message": "first attempt"}])
    failed = episode(ok=False, errors=[{"type": "SandboxError", "message": "no box"}])
    files = {"traces.jsonl": [episode(trace(), judge), episode(retried), failed]}
    summary = load(files, rewards='column = "rewards.correct"')
    rows = table_of(summary, "rollouts").to_pylist()
    call = '<tool_call>{"name": "mul", "arguments": {"a": 2}}</tool_call>'
    assert [(row["sample_id"], row["reward"], row["error"]) for row in rows] == [
        ("sums/k0", 2.25, None),
        ("sums/k0", 0.25, None),
        ("sums/k0", None, "no box"),
    ]
    assert [rows[0][name] for name in ("completion", "ground_truth", "step", "finish_reason", "completion_tokens")] == [
        f"<think>Hm.</think>{call}\n6",
        *("6", 3, "length", 9),
    ]
    assert len(json.loads(rows[0]["prompt"])) == 3


def test_a_branch_does_not_repeat_the_models_turns(load):
    nodes = [node("user", "q"), node("assistant", "5", 0, True), node("assistant", "5", 0), node("user", "No.", 2)]
    summary = load({"traces.jsonl": [trace(nodes=[*nodes, node("assistant", "6", 3, True)])]})
    assert (columns(summary, "completion"), value_of(summary, "conversation/turns")) == ([["5\n6"]], 2)


def test_prime_rls_groups_are_followed_and_its_two_copies_count_once(tmp_path):
    episodes = [episode(trace(score), group=group) for group, score in zip("ghgh", (1.0, 0.0, 0.0, 0.0), strict=True)]
    write_jsonl(tmp_path / "step_3/train/all/traces.jsonl", episodes)
    write_jsonl(tmp_path / "step_3/train/effective/traces.jsonl", episodes[::2])
    head = '[checkpoints]\nglob = "step_*"\n[shards]\nfiles = "train/*/traces.jsonl"\n'
    summary = summarise(tmp_path, f'{head}[[rewards]]\nname = "r"\ncolumn = "rewards.correct"\n')
    assert (columns(summary, "rollout"), value_of(summary, "reward/r")) == ([[0, 0, 1, 1]], 0.25)


def test_training_and_evaluation_episodes_of_one_stream_never_mix(load):
    files = {"00000.jsonl": [episode(trace(1.0)), episode(trace(0.0), work="eval")]}
    assert value_of(load(files, rewards='column = "rewards.correct"'), "reward/r") == 1
    assert value_of(load(files, 'filter = "eval"', 'column = "rewards.correct"'), "reward/r") == 0


def test_a_wandb_table_is_read_as_its_rows(load):
    table = {
        "columns": ["step", "prompt", "completion", "ground_truth"],
        "data": [["7", "q", "1", 1], ["7", "q", "2", 1]],
    }
    summary = load({"completions_16_ab.table.json": json.dumps(table)})
    assert (columns(summary, "step"), value_of(summary, "reward/r")) == ([[7, 7]], 0.5)


ASKED = [{"role": "user", "content": "2*3?"}]
SIX = {"role": "assistant", "content": "6"}
CHAT = {"object": "chat.completion", "choices": [{"message": SIX, "finish_reason": "length"}]}
CHAT |= {"usage": {"completion_tokens": 4}}
RESPONSE = {
    "object": "response",
    "output": [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "6"}]}],
    "status": "incomplete",
    "incomplete_details": {"reason": "max_output_tokens"},
    "usage": {"output_tokens": 4},
}


@pytest.mark.parametrize(
    "record",
    [
        CHAT,
        CHAT | {"messages": ASKED},
        {"request": {"messages": ASKED}, "response": CHAT},
        {"custom_id": "a", "response": {"status_code": 200, "body": CHAT}, "error": None},
        RESPONSE,
        {"responses_create_params": {"input": ASKED}, "response": RESPONSE},
    ],
    ids=range(6),
)
def test_openai_records_in_any_wrapping(load, record):
    summary = load({"a.jsonl": [record | {"answer": "6"}]})
    assert columns(summary, "completion", "finish_reason", "completion_tokens") == [["6"], ["length"], [4]]
    assert value_of(summary, "reward/r") == 1


def test_each_choice_is_a_rollout_and_a_failed_request_an_error(load):
    two = CHAT | {"choices": [{"message": SIX}, {"message": SIX | {"content": "7"}}]}
    failed = {"custom_id": "a", "response": None, "error": {"code": "expired", "message": "Too late."}}
    rows = [failed, {"custom_id": "b", "response": {"body": two}, "error": None}]
    summary = load({"a.jsonl": rows}, rewards='use = "text.length"')
    found = columns(summary, "sample_id", "completion", "error", "completion_tokens")
    assert found == [["a", "b", "b"], ["", "6", "7"], ["Too late.", None, None], [None] * 3]


def test_a_whole_conversation_is_parted_at_the_models_first_turn(load):
    shown = [*ASKED, SIX | {"weight": 0}, *ASKED]
    summary = load({"a.jsonl": [{"messages": [*shown, SIX | {"content": "5"}, *ASKED, SIX], "answer": 6}]})
    (prompt,), (completion,) = columns(summary, "prompt", "completion")
    assert (json.loads(prompt), completion) == (shown, "5\n6")


def test_a_mapped_completion_reads_the_record_as_it_is_written(load):
    fields = 'fields = { completion = "choices[].message.content", ground_truth = "answer" }'
    assert value_of(load({"a.jsonl": [CHAT | {"answer": 6}]}, fields), "reward/r") == 1
