"""Chat messages in any writer's spelling, as turns in the one spelling that TRL passes to reward functions.

A turn has `role` and `content`, and where present `reasoning_content`, `tool_calls` and a tool's `name`. The model
wrote the turns whose role is "assistant". This module imports nothing heavy, so reward workers can use it.
"""

import json
import re
from typing import Any

Turn = dict[str, Any]

MODEL = "assistant"
_ROLES = {
    **dict.fromkeys(("gpt", "model", "ai", "bot"), MODEL),
    **dict.fromkeys(("function", "ipython", "observation", "tool_response"), "tool"),
    "human": "user",
}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_REASONING_PARTS = ("reasoning", "thinking", "redacted_thinking")
_TEXT_KEYS = ("content", "text", "value", "refusal")
_TAGGED_CALL = re.compile(r"\n?<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
_XML_CALL = re.compile(r"\s*<function=([^>\s]+)>")
_XML_ARGUMENT = re.compile(r"<parameter=([^>\s]+)>\n?((?:(?!<parameter=).)*?)\n?</parameter>", re.DOTALL)


def turns_of(value: Any) -> list[Turn] | None:
    """A message, or a list of messages, content parts or Responses items, as turns. None for anything else."""
    items = [value] if isinstance(value, dict) else value
    if not isinstance(items, list) or not items or not all(map(_is_message_or_part, items)):
        return None
    turns: list[Turn] = []
    tool_names: dict[str, str] = {}  # by the call's id, which is all that some results give
    is_open = False  # whether the last turn was made of loose parts, so that the next part belongs to it
    for item in items:
        role = str(item.get("role") or item.get("from") or MODEL).lower()
        role = _ROLES.get(role, role)
        is_message = "type" not in item or "role" in item or "from" in item
        if role != MODEL or not is_open or (is_message and turns[-1]["content"]):
            turns.append({"role": role, "content": ""})
        if is_message:
            _add_message(turns, item, tool_names)
        else:
            _add_part(turns, item, tool_names)
        is_open = turns[-1]["role"] == MODEL and (not is_message or item.get("type") == "message")
    return turns


def written_by_model(turns: list[Turn]) -> str:
    """The model's turns as one text, with reasoning in <think> and each call in <tool_call>."""
    return "\n".join(filter(None, (_turn_text(turn) for turn in turns if turn["role"] == MODEL)))


def text_of(content: Any) -> str | None:
    """A string as it is, or what the model wrote in a message or a list of them. None for anything else."""
    if content is None or isinstance(content, str):
        return content or ""
    turns = turns_of(content)
    return None if turns is None else written_by_model(turns)


def is_plain(turns: list[Turn]) -> bool:
    """Whether the text alone says everything: the model wrote one turn, with no reasoning field and no call."""
    return len(turns) == 1 and turns[0]["role"] == MODEL and len(turns[0]) == 2


def turn_from_text(text: str) -> Turn:
    """A turn of the model's, from decoded text. A <tool_call> that can't be parsed was no call, and stays text."""
    calls = []

    def take(match: re.Match[str]) -> str:
        if xml := _XML_CALL.match(match[1]):
            call = {"name": xml[1], "arguments": dict(_XML_ARGUMENT.findall(match[1]))}
        else:
            call = _parsed(match[1])
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return match[0]
        calls.append(_tool_call(call, {}))
        return ""

    content = _TAGGED_CALL.sub(take, text) if "</tool_call>" in text else text
    return {"role": MODEL, "content": content} | ({"tool_calls": calls} if calls else {})


def _is_message_or_part(item: Any) -> bool:
    keys = ("role", "type", "tool_calls", *_TEXT_KEYS, *_REASONING_KEYS)
    return isinstance(item, dict) and any(key in item for key in keys)


def _add_message(turns: list[Turn], message: Turn, tool_names: dict[str, str]) -> None:
    turn = turns[-1]
    reasoning = next((message[key] for key in _REASONING_KEYS if message.get(key)), None)
    _append(turn, "reasoning_content", _plain_text(reasoning))
    content = next((message[key] for key in _TEXT_KEYS if message.get(key) is not None), None)
    if turn["role"] == "tool":  # a tool may return any JSON
        name = message.get("name") or message.get("function") or tool_names.get(str(message.get("tool_call_id")))
        turn.update({"content": _plain_text(content)} | ({"name": name} if name else {}))
        return
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict) and "type" in part:
            _add_part(turns, part, tool_names)
        else:
            _append(turn, "content", _plain_text(part))
    calls = _parsed(message.get("tool_calls") or message.get("function_call") or [])
    for call in map(_parsed, calls if isinstance(calls, list) else [calls]):
        if isinstance(call, dict):
            turn.setdefault("tool_calls", []).append(_tool_call(call, tool_names))


def _add_part(turns: list[Turn], part: Turn, tool_names: dict[str, str]) -> None:
    turn, kind = turns[-1], str(part["type"])
    if kind in _REASONING_PARTS:
        # Redacted reasoning is a cipher. Its summary is all that can be read.
        keys = ("summary",) if part.get("redacted") else (*_REASONING_KEYS, "content", "text", "summary")
        _append(turn, "reasoning_content", next(filter(None, (_plain_text(part.get(key)) for key in keys)), ""))
    elif kind.endswith(("_call_output", "tool_result")):
        name = tool_names.get(str(part.get("call_id") or part.get("tool_use_id")))
        result = {"role": "tool", "content": _plain_text(part.get("output", part.get("content")))}
        if len(turn) == 2 and not turn["content"]:
            turns.pop()  # the message was only the wrapper of this result
        turns.append(result | ({"name": name} if name else {}))
    elif kind.endswith(("_call", "tool_use")):
        turn.setdefault("tool_calls", []).append(_tool_call({"name": kind.removesuffix("_call")} | part, tool_names))
    else:
        _append(turn, "content", _plain_text(part))


def _tool_call(call: dict[str, Any], tool_names: dict[str, str]) -> dict[str, Any]:
    function = call.get("function")
    flat = function if isinstance(function, dict) else call
    name = str(function if isinstance(function, str) else flat.get("name"))
    given: Any = next(
        (flat[key] for key in ("arguments", "args", "input", "parameters", "action") if flat.get(key)), {}
    )
    arguments = _parsed(given)
    if identifier := call.get("call_id") or call.get("id"):
        tool_names[str(identifier)] = name
    # Arguments that are no JSON object, because the model broke off or the tool takes free text, are kept whole.
    mapping = arguments if isinstance(arguments, dict) else {"input": given}
    return {"type": "function", "function": {"name": name, "arguments": mapping}}


def _parsed(value: Any) -> Any:
    """The value that a string spells in JSON, or else the value as it is."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
        json.dumps(parsed, ensure_ascii=False, default=str).encode()  # no table can hold half of a surrogate pair
    except (ValueError, RecursionError):
        return value
    return parsed


def _plain_text(value: Any) -> str:
    """The text in a string or in content parts. Images have none, and other values are written as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, dict) and ("type" in value or "text" in value):
        return _plain_text(next((value[key] for key in _TEXT_KEYS if value.get(key) is not None), None))
    if isinstance(value, list) and all(isinstance(part, dict) and part.keys() & {"type", "text"} for part in value):
        return "\n".join(filter(None, map(_plain_text, value)))
    return json.dumps(value, ensure_ascii=False, default=str)


def _append(turn: Turn, key: str, text: str) -> None:
    if text:
        turn[key] = f"{turn[key]}\n{text}" if turn.get(key) else text


def _turn_text(turn: Turn) -> str:
    reasoning = f"<think>{turn['reasoning_content']}</think>" if turn.get("reasoning_content") else ""
    calls = (json.dumps(call["function"], ensure_ascii=False, default=str) for call in turn.get("tool_calls") or ())
    return reasoning + "\n".join(filter(None, [turn["content"], *(f"<tool_call>{call}</tool_call>" for call in calls)]))
