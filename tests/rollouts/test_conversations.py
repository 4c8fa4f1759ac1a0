"""Each writer's spelling of a conversation gives the same turns, and the same text of the model's."""

import json
from pathlib import Path

import pytest

from helpers import table_of, value_of
from posteval.core.rollouts.messages import turn_from_text, turns_of, written_by_model
from posteval.core.rollouts.writers.verl import split_turns


def called(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def calling(call, **more):
    return {"role": "assistant", "content": "Look.", "reasoning_content": "Hm.", "tool_calls": [call], **more}


RESULT = {"role": "tool", "content": "6", "name": "mul"}
ANSWER = {"role": "assistant", "content": "It is 6."}
TURNS = [calling(called("mul", a=2, b="é")), RESULT, ANSWER]
ARGUMENTS = json.dumps({"a": 2, "b": "é"})
OPENAI_CALL = {"id": "c1", "type": "function", "function": {"name": "mul", "arguments": ARGUMENTS}}
BY_ID = {"role": "tool", "content": "6", "tool_call_id": "c1"}

SPELLINGS = {
    "trl": TURNS,
    "openai": [calling(OPENAI_CALL, refusal=None), BY_ID, ANSWER | {"tool_calls": None}],
    "openai's functions": [
        {"role": "assistant", "content": "Look.", "reasoning": "Hm.", "function_call": OPENAI_CALL["function"]},
        RESULT | {"role": "function"},
        ANSWER,
    ],
    "verifiers": [calling({"id": "c1", "name": "mul", "arguments": ARGUMENTS}), BY_ID, ANSWER],
    "verifiers' strings": [calling(json.dumps(OPENAI_CALL)), BY_ID, ANSWER],
    "inspect": [
        {
            "role": "assistant",
            "content": [{"type": "reasoning", "reasoning": "Hm."}, {"type": "text", "text": "Look."}],
            "tool_calls": [{"id": "c1", "function": "mul", "arguments": {"a": 2, "b": "é"}, "type": "function"}],
        },
        {"role": "tool", "content": [{"type": "text", "text": "6"}], "function": "mul"},
        ANSWER,
    ],
    "responses": [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "encrypted_content": "xx"},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Look."}]},
        {"type": "function_call", "id": "fc", "call_id": "c1", "name": "mul", "arguments": ARGUMENTS},
        {"type": "function_call_output", "call_id": "c1", "output": "6"},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "It is 6."}]},
    ],
    "content blocks": [
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm."},
                {"type": "redacted_thinking", "data": "xx"},
                {"type": "text", "text": "Look."},
                {"type": "tool_use", "id": "c1", "name": "mul", "input": {"a": 2, "b": "é"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "6"}]},
        {"from": "gpt", "value": "It is 6."},
    ],
}


@pytest.mark.parametrize("writer", SPELLINGS)
def test_every_spelling_gives_trls(writer):
    assert turns_of(SPELLINGS[writer]) == TURNS


def test_the_completion_holds_only_what_the_model_wrote():
    call = '<tool_call>{"name": "mul", "arguments": {"a": 2, "b": "é"}}</tool_call>'
    assert written_by_model(TURNS) == f"<think>Hm.</think>Look.\n{call}\nIt is 6."


def test_arguments_that_broke_off_are_kept_whole():
    (turn,) = turns_of({"role": "assistant", "tool_calls": [{"name": "run", "arguments": '{"code": "pri'}]})
    assert turn["tool_calls"] == [called("run", input='{"code": "pri')]


@pytest.mark.parametrize("value", ["text", [], ["a"], [[1, 2]], {"answer": 1}, [{"start": 1}], 7])
def test_other_values_are_no_turns(value):
    assert turns_of(value) is None


CALL = '<tool_call>\n{"name": "mul", "arguments": {"a": 2}}\n</tool_call>'
CALLER = {"role": "assistant", "content": "Look.", "tool_calls": [called("mul", a=2)]}
SIX = {"role": "tool", "content": "6"}


def said(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("text", "turns"),
    [
        (f"Look.\n{CALL}\nuser\n<tool_response>\n6\n</tool_response>\nassistant\nIt is 6.", [CALLER, SIX, ANSWER]),
        (f"Look.\n{CALL}user\n<tool_response>\n6\n</tool_response>\nassistant\nIt is 6.", [CALLER, SIX, ANSWER]),
        (f"Look.\n{CALL}\ntool\n6\nassistant\nIt is 6.", [CALLER, SIX, ANSWER]),
        (f"Look.\n{CALL}\nuser\n<tool_response>\n6\n</tool_response>\n<tool_response>\n6", [CALLER, SIX, SIX]),
        ("5\nuser\nTry again.\nassistant\nIt is 6.", [said("assistant", "5"), said("user", "Try again."), ANSWER]),
        ("The columns:\nuser\nname", [said("assistant", "The columns:\nuser\nname")]),
        ("<tool_response>6</tool_response>", [said("assistant", "<tool_response>6</tool_response>")]),
        ("<tool_call>{oops</tool_call>", [said("assistant", "<tool_call>{oops</tool_call>")]),
        ("", [said("assistant", "")]),
    ],
    ids=range(9),
)
def test_verls_decoded_text_is_split_at_the_environments_turns(text, turns):
    assert split_turns(text) == turns


def test_a_call_in_xml_is_a_call():
    text = "<tool_call>\n<function=read>\n<parameter=path>\na.py\n</parameter>\n</function>\n</tool_call>"
    assert turn_from_text(text)["tool_calls"] == [called("read", path="a.py")]


def test_a_tools_answer_earns_the_model_nothing(load):
    output = f"Look.\n{CALL}\nuser\n<tool_response>\n\\boxed{{6}}\n</tool_response>\nassistant\nIt is 5."
    rows = [{"input": "user\n2*3\nassistant\n", "output": text, "gts": "6", "score": 0} for text in (output, "6")]
    summary = load({"1.jsonl": rows})
    table = table_of(summary, "rollouts").to_pydict()
    assert table_of(summary, "scores")["r"].to_pylist() == [0, 1]
    assert (table["decoded"], table["turns"][1]) == ([output, None], None)


def test_turns_and_calls_are_means_over_prompts(load):
    search = {"role": "assistant", "content": "", "tool_calls": [called("search"), called("search")]}
    completions = [("a", TURNS), ("a", "6"), ("b", [search, RESULT, *TURNS]), ("c", f"{CALL} in plain text")]
    rows = [{"prompt": prompt, "completion": completion, "ground_truth": 6} for prompt, completion in completions]
    summary = load({"a.jsonl": rows})
    expected = {
        "conversation/turns": (1.5 + 3 + 1) / 3,
        "conversation/tool_calls": (0.5 + 3 + 1) / 3,
        "tool_calls/mul": (0.5 + 1 + 1) / 3,
        "tool_calls/search": 2 / 3,
    }
    assert {name: value_of(summary, name) for name in expected} == pytest.approx(expected)
    assert "Calls of search" in Path(summary["report"]).read_text()


def test_single_turns_have_no_such_metrics(load):
    summary = load({"a.jsonl": [{"prompt": "q", "completion": [ANSWER], "ground_truth": 6}]})
    assert table_of(summary, "rollouts")["turns"].to_pylist() == [None]
    assert "conversation/turns" not in summary["checkpoints"][0]["metrics"]
