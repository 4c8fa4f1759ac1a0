"""Splitting one completion into reasoning, tool use and reply. `completions.py` does the same for a whole column.

A model's own tags are one more line in the tables below.
"""

import re
from functools import cached_property
from typing import Literal, NamedTuple

from posteval.core.rewards.answers import BLOCK_END, BLOCK_START, Answer, given_answer

_REASONING_WORDS = ("think", "thinking", "reasoning", "thought")
_REASONING_NAMES = (
    *(spelled(word) for spelled in (str.lower, str.capitalize, str.upper) for word in _REASONING_WORDS),
    *("scratchpad", "seed:think"),
)
REASONING_TAGS = {f"<{name}>": f"</{name}>" for name in _REASONING_NAMES} | {
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<start_working_out>": "<end_working_out>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
_TOOL_NAMES = ("tool_call", "tool_calls", "tool_response", "tool_result", "function_calls", "function_results")
_TOOL_TAGS = {f"<{name}>": f"</{name}>" for name in (*_TOOL_NAMES, "search", "information")} | {
    "<|python_tag|>": "<|eom_id|>",
    "<｜tool▁calls▁begin｜>": "<｜tool▁calls▁end｜>",
    "<｜tool▁outputs▁begin｜>": "<｜tool▁outputs▁end｜>",
    "[TOOL_CALLS]": "</s>",
    "[TOOL_RESULTS]": "[/TOOL_RESULTS]",
}
_TOKENS = ("<s>", "</s>", "<bos>", "<eos>", "<pad>", "<unk>", "<end_of_turn>", "<seed:eos>", "[PAD]", "[EOS]")
_CLOSERS = frozenset(REASONING_TAGS.values())
_LITERALS = (*REASONING_TAGS, *REASONING_TAGS.values(), *_TOOL_TAGS, *_TOKENS)

# A header says who speaks next, and on which of gpt-oss's channels. Decoding without special tokens leaves only the
# header's words, as in "assistantfinal".
_HEADERS = (
    r"<\|start\|>[^<]{0,100}(?:<\|channel\|>[^<]{0,100})?(?:<\|constrain\|>[^<]{0,100})?<\|message\|>",
    r"<\|channel\|>[^<]{0,100}(?:<\|constrain\|>[^<]{0,100})?<\|message\|>",
    r"<\|im_start\|>(?:assistant|user|system|tool)\b",
    r"<\|start_header_id\|>\w{1,20}<\|end_header_id\|>",
    r"<start_of_turn>(?:model|user)",
    r"<[|｜](?:[Aa]ssistant|[Uu]ser|observation)[|｜]>",
    r"assistant(?:final|analysis|commentary)(?: to=)?",
)
_SPECIAL_TOKENS = (r"<[|｜][\w▁:/.-]{1,60}[|｜]>",)
_ROLE_LINES = ("\nuser\n", "\ntool\n", "\nassistant\n")  # verl's decoded text has these between turns
_MARK = re.compile("|".join([*map(re.escape, _LITERALS + _ROLE_LINES), *_HEADERS, *_SPECIAL_TOKENS]))
_IS_HEADER = re.compile("|".join(_HEADERS)).fullmatch
_ANY_CLOSER = re.compile("|".join(map(re.escape, REASONING_TAGS.values())))
_BARE_ANALYSIS = re.compile(r"analysis(?=[A-Z0-9]|.*assistantfinal)", re.DOTALL)
_MORE_TEXT = re.compile(rf"\s*+(?:[^<]|{BLOCK_START.pattern})")

MARK_BEGINNINGS = (
    *(mark for mark in _LITERALS if mark[1] not in "|｜"),
    *("<|", "<｜", "<start_of_turn>", "assistantfinal", "assistantanalysis", "assistantcommentary", "\nassistant\n"),
)
"""A text that holds none of these, and doesn't begin with "analysis", is all reply."""

Kind = Literal["reasoning", "tool", "reply", "other_speaker"]


class Part(NamedTuple):
    kind: Kind
    start: int
    end: int


class Completion:
    """One completion's parts, in order. Tags, headers and special tokens belong to no part.

    `opened` says that the prompt ended in an opening reasoning tag. It matters only where the completion never closes
    that tag: a closing tag with no opening one shows by itself that the chat template supplied it.
    """

    def __init__(self, text: str, opened: bool = False) -> None:
        self.text = text
        self.parts: list[Part] = []
        self.tagged = False
        """It marks reasoning, though perhaps with nothing in it."""
        self.unfinished = False
        """It ends inside its reasoning."""
        self.closes_unopened = False
        """It closes reasoning that the chat template opened."""
        self._split(opened)

    @property
    def reasoning(self) -> str:
        return self._joined(self.of_kind("reasoning"))

    @property
    def answer(self) -> Answer | None:
        """The marked answer, if there is one."""
        return given_answer(self.reply, None if self.unfinished else self.reasoning)

    @property
    def reply(self) -> str:
        """All that the model said outside reasoning and tool use, over all its turns."""
        return self._joined(self.of_kind("reply"))

    @property
    def last_turn(self) -> str:
        """The end of the reply, after any tool use. It is empty if a tool call or cut-off reasoning comes last."""
        turn: list[Part] = []
        for part in () if self.unfinished else reversed(self.parts):
            if part.kind == "tool" or (part.kind == "other_speaker" and turn):
                break
            if part.kind == "reply":
                turn.append(part)
        return self._joined(turn[::-1])

    @property
    def reasons_first(self) -> bool:
        """Its reasoning ends, and does so before its last answer block if it has one."""
        if not self.tagged or self.unfinished:
            return False
        thoughts = self.of_kind("reasoning")
        blocks = [part for part in self.of_kind("reply") if BLOCK_END.search(self.text, part.start, part.end)]
        return not thoughts or not blocks or thoughts[0].start < blocks[-1].start

    def of_kind(self, kind: Kind) -> list[Part]:
        return [part for part in self.parts if part.kind == kind]

    def _joined(self, parts: list[Part]) -> str:
        return "\n".join([self.text[part.start : part.end] for part in parts])

    def _add(self, kind: Kind, start: int, end: int) -> None:
        if kind == "tool" or (start < end and not self.text[start:end].isspace()):
            self.parts.append(Part(kind, start, end))

    def _split(self, opened: bool) -> None:
        text, at = self.text, 0
        kind: Kind = "reply"
        closer = None  # the tag that will end the present reasoning; None where any closing tag does
        absent: set[str] = set()  # closing tags that are known not to come, so that each is searched for only once
        if header := _BARE_ANALYSIS.match(text):
            kind, at = "reasoning", header.end()
        elif opened and not BLOCK_END.search(text) and not _ANY_CLOSER.search(text):
            kind = "reasoning"
        self.tagged = kind == "reasoning"

        def find(tag: str, start: int) -> int:
            found = -1 if tag in absent else text.find(tag, start)
            if found < 0:
                absent.add(tag)
            return found

        for match in _MARK.finditer(text):
            mark = match[0]
            if match.start() < at or (mark in _ROLE_LINES and not self._changes_speaker(match, kind, at)):
                continue
            self._add(kind, at, match.start())
            at = match.end()
            if mark in REASONING_TAGS:
                if kind == "reply":
                    kind, self.tagged = "reasoning", True
                    closer = REASONING_TAGS[mark] if find(REASONING_TAGS[mark], at) >= 0 else None
            elif mark in _CLOSERS:
                if kind == "reply":
                    self._close_unopened(at)
                elif kind == "reasoning" and closer in (mark, None):
                    kind, closer = "reply", None
            elif mark in _TOOL_TAGS:
                if (end := find(_TOOL_TAGS[mark], at)) >= 0:
                    self._add("tool", at, end)
                    at = end + len(_TOOL_TAGS[mark])
                elif kind == "reply":  # cut off inside the call; in reasoning, it is only a mention of the tag
                    kind = "tool"
            elif mark in _ROLE_LINES or _IS_HEADER(mark):
                if not self.tagged and mark == "assistantfinal":
                    self._close_unopened(at)
                kind, closer = _kind_after(mark), None
                self.tagged |= kind == "reasoning"
        self._add(kind, at, len(text))
        self.unfinished = kind == "reasoning"

    def _changes_speaker(self, line: re.Match[str], kind: Kind, at: int) -> bool:
        """A line that says only "user" may be the model's own text, unless the conversation goes on around it."""
        follows_tool = bool(self.parts) and self.parts[-1].kind == "tool" and line.start() - at <= 1
        if "assistant" in line[0]:
            return follows_tool or kind == "other_speaker"
        return follows_tool or line.start() < self._last_assistant_line

    @cached_property
    def _last_assistant_line(self) -> int:
        return self.text.rfind("\nassistant\n")

    def _close_unopened(self, at: int) -> None:
        """What stands before a closing tag is reasoning, back to the last tool use. Models also repeat the tag
        after they have answered, and that must not take the answer back."""
        first = len(self.parts)
        while first and self.parts[first - 1].kind == "reply":
            first -= 1
        if self.tagged and (
            not _MORE_TEXT.match(self.text, at) or BLOCK_END.search(self._joined(self.parts[first:][-1:]))
        ):
            return
        self.parts[first:] = [part._replace(kind="reasoning") for part in self.parts[first:]]
        self.closes_unopened |= not self.tagged
        self.tagged = True


def _kind_after(header: str) -> Kind:
    if "to=" in header or "functions." in header:
        return "tool"
    if "analysis" in header:
        return "reasoning"
    return "reply" if re.search("(?i)assistant|model|final|commentary", header) else "other_speaker"


def opens_reasoning(prompt: object) -> bool:
    """Whether the chat template ended this prompt with an opening reasoning tag."""
    return isinstance(prompt, str) and prompt.rstrip().endswith(tuple(REASONING_TAGS))
