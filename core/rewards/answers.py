"""Finding the answer that a reply marks: its last answer block, else its last box, else what follows a marker."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple, get_args

Rule = Literal["answer_block", "boxed", "marker", "last_number", "whole_reply", "none"]
RULES: tuple[Rule, ...] = get_args(Rule)

ANSWER_TAGS = {f"<{name}>": f"</{name}>" for name in ("answer", "Answer", "ANSWER", "final_answer", "SOLUTION")}
BLOCK_START = re.compile("|".join(ANSWER_TAGS))
BLOCK_END = re.compile("|".join(ANSWER_TAGS.values()))

LONGEST_ANSWER = 2_000
"""In characters. It bounds the work on a degenerate completion."""
MOST_TRIES = 64
REASONING_END = 400
"""How many characters, at the end of the reasoning, `given_answer` looks at."""


class Answer(NamedTuple):
    rule: Rule
    text: str
    start: int
    end: int
    """Where it stands in the reply."""


def given_answer(reply: str, reasoning: str | None) -> Answer | None:
    """The reply's marked answer. `reasoning` is the finished reasoning before it, which counts in one case only.

    DeepSeek-R1 and its students close their reasoning with "Final Answer" and a box, and then write it all out again.
    Where the token limit cuts that second telling short, the answer has been given. A missing full stop doesn't show
    that: a finished reply may end in "**6**", and its own answer must win.
    """
    answer = marked_answer(reply)
    if answer or not reasoning or len(reply) < _SHORTEST_RETELLING or not _breaks_off(reply):
        return answer
    declared = _DECLARED.search(reasoning[-REASONING_END:])
    return last_box(declared[0]) if declared else None


def _breaks_off(reply: str) -> bool:
    """It stops inside a formula, or on a word or sign that no sentence ends in."""
    in_formula = any(reply.rfind(start) > reply.rfind(end) for start, end in (("\\[", "\\]"), ("\\(", "\\)")))
    return in_formula or bool(_DANGLING.search(reply.rstrip()[-8:]))


_SHORTEST_RETELLING = 200
_DANGLING = re.compile(r"(?:[,:=+({]| (?:a|an|and|are|by|for|is|of|or|the|to|we|with))$")
_DECLARED = re.compile(r"(?i)final answer[*:\s]*[^\n]*\\boxed[^\n]*\s*$")


def marked_answer(reply: str) -> Answer | None:
    if BLOCK_START.search(reply) and (block := last_block(reply)):
        if len(block.text) < len("#### 1"):
            return block
        inner = last_box(block.text) or _after_marker(block.text)
        # In "3 or \boxed{5}" the box is only a part of the block's answer.
        if inner is None or _ALTERNATIVE_BEFORE.search(block.text, max(0, inner.start - 40), inner.start):
            return block
        return Answer("answer_block", inner.text, block.start + inner.start, block.start + inner.end)
    return last_box(reply) or _in_json(reply) or _after_marker(reply)


_ALTERNATIVE_BEFORE = re.compile(r"[0-9][\s$,]*(?:or|;)[\s$]*\\boxed\{$")


def last_block(reply: str) -> Answer | None:
    """A server that stops at "</answer>" leaves that tag out, so a block may run to the end."""
    closers = list(BLOCK_END.finditer(reply))
    openers = list(BLOCK_START.finditer(reply, 0, closers[-1].start() if closers else len(reply)))
    if not openers:
        return None
    start = openers[-1].end()
    if closers:
        end = next(tag.start() for tag in closers if tag.start() >= start)
        return Answer("answer_block", reply[start:end], start, end)
    text = reply[start:].partition(ANSWER_TAGS[openers[-1][0]].removesuffix(">"))[0]
    return Answer("answer_block", text, start, start + len(text)) if text.strip() else None


# Boxes

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*\{|\s+(?P<bare>[-0-9][^\s$\\]*))")
_BRACE = re.compile(r"\\[{}]|[{}]")
# An empty box may hold spacing or dots, as in the prompt's own "\boxed{...}".
_EMPTY = re.compile(r"(?:[\s{}~.?…]|\\(?:[ ,;:!]|q?quad|text|[lc]?dots|phantom\{[^{}]*\}))*")
# What stands between two boxes of a list.
_JOINT = re.compile(r"[\s$\\()]*(?:[,;]|(?:,\s*)?(?:\\text\{\s*)?(?:or|and)(?:\s*\})?)[\s$\\()]*(?:\w\s*=\s*)?")


def last_box(text: str) -> Answer | None:
    """The last box with something in it. Boxes in a row, as in "\\boxed{2} or \\boxed{9}", are one answer: a list."""
    if "box" not in text:
        return None
    boxes = _boxes_from_the_end(text)
    if (last := next(boxes, None)) is None:
        return None
    opens, answer = last
    listed = [answer.text]
    for earlier_opens, earlier in islice(boxes, MOST_TRIES):
        if opens - earlier.end > 40 or not _JOINT.fullmatch(text, earlier.end + 1, opens):
            break
        opens = earlier_opens
        listed.append(earlier.text)
    return answer if len(listed) == 1 else answer._replace(text=", ".join(dict.fromkeys(reversed(listed))))


def _boxes_from_the_end(text: str) -> Iterator[tuple[int, Answer]]:
    """Each with the place of its command. One that a token limit cut short is passed over."""
    limit = len(text)
    # Each box is searched only as far as the next, so that many unclosed ones take linear time.
    for box in reversed(list(_BOX.finditer(text))):
        start, end = box.span("bare") if box["bare"] else (box.end(), _closing_brace(text, box.end(), limit))
        if end >= 0 and not _EMPTY.fullmatch(text, start, end):
            yield box.start(), Answer("boxed", text[start:end], start, end)
        limit = box.start()


def _closing_brace(text: str, start: int, limit: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, start, min(limit, start + LONGEST_ANSWER)):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return brace.start()
    return -1


# Markers

_ASCII_CUES = ("####", "nswer", "NSWER", " option", " choice", " Option", " Choice", "ntwort", "espuesta", "esposta")
_CUES = (*_ASCII_CUES, "答", "정답", "твет", "éponse")
_CUE = re.compile("|".join(_CUES).replace("nswer", "nswer(?! (?!is|to|would|should|must)[a-z])"))
_WORD_STARTS = re.compile(r"(?<![A-Za-z])\S")
# "The answer is correct" talks about the answer, and gives none.
_NOT_AN_ANSWER = (
    r"(?:indeed |also |thus |therefore )?(?:(?:in)?correct|right|wrong|consistent|reasonable|valid|verified|confirmed"
    r"|rounded|expressed|given|based|helpful|clear|unique|required|in|to|as|what|the same"
    r"|an? (?:positive |whole )?(?:integer|number)(?=[.,])|not\b[^\n]{0,80}?[.,;\n]\s*\w+)\b"
)
_MARKER = re.compile(
    r"(?P<hashes>(?<!#)#{4,}+)"
    r"|(?P<label>\b(?:answer|(?:correct|best) (?:option|choice)|ответ|antwort|réponse|respuesta|resposta)[*_]* ?[:：=]"
    r"|(?:答案|答え|答|정답)[*_]*[:：]|(?:\#\ |\*\*|^)(?:final\ )?answer(?=[*_]*[ \t\r]*$))"
    r"|\b(?<!\bif )(?<!whether )"
    r"(?:(?:(?:the|my|our|final|correct|right|best) )answer|(?:correct|right|best) (?:option|choice))[*_]*"
    rf"(?: to (?:the|this|your) (?:question|problem))? (?:is|would be|should be|must be)\b(?! {_NOT_AN_ANSWER}):?"
    r"|(?:答案[是为為]|答えは|정답은)[:：]?",
    re.IGNORECASE | re.MULTILINE,
)
# After a marker: a displayed formula, a list of bullets, or a line (with the next, if it ends in a colon).
_FOLLOWING = re.compile(
    r"[\s*_:]*+(?:\\\[(?P<display>.*?)\\\]|\$\$(?P<dollars>.*?)\$\$|(?P<bullets>(?:[-•] [^\n]*\n\s*)+[-•] [^\n]*)"
    r"|(?:[-•] (?=[*A-Za-z])|(?<=\n)[-•] )?(?P<line>[^\n]*?:[\s*]*\n\s*(?:\\\[.*?\\\]|[^\n]+)|[^\n]+))",
    re.DOTALL,
)
# Not after "Mr." or an initial, and not before a second guess.
_SENTENCE_END = re.compile(r"(?<!\b[A-Z][a-z])(?<!\bMrs)(?<!\bProf)(?<!\b[A-Z])[.!]\**\s+(?!Or\b|Maybe\b)(?=[A-Z])|。")
_HEADING = re.compile(r"[\s*]*(?:[0-9]+[.):]\s+\**[^\W\d]|[^\W\d]{2})")
_NEW_QUESTION = re.compile(r"\n *(?:Question|Q|Problem|User|Human) ?:")
_SENTENCE = re.compile(r"(?:\S+ ){4}")
_SIGN_OF_A_NAME = re.compile(r" [A-Z][#*][.\s]*")  # C# and A* don't end in Markdown
_PLACEHOLDER = re.compile(r"(?:<[a-z_ ]+>|\[[a-z_ ]{5,}\])[\s.]*")


_JSON_KEY = re.compile(r"""nswer["'] ?:""")
_JSON_FIELD = re.compile(
    r"""(?i)["'](?:final_)?answer["'] ?:\s*"""
    r"""(?:"([^"\n]*)"|'([^'\n]*)'|(\[[^\[\]]*\])|((?:[^\s,}"']|,(?=[0-9]))++)\s*[,}])"""
)


def _in_json(reply: str) -> Answer | None:
    """The last "answer" field. The reply needn't be valid JSON, since LaTeX in its strings seldom is."""
    fields = list(_JSON_FIELD.finditer(reply)) if "nswer" in reply and _JSON_KEY.search(reply) else []
    group = (fields[-1].lastindex or 0) if fields else 0
    return Answer("marker", fields[-1][group], *fields[-1].span(group)) if fields else None


def _after_marker(reply: str) -> Answer | None:
    """What follows the last marker, to the end of its sentence. A base model often goes on to invent a new question
    and answer that too, so the markers after one are passed over."""
    if not any(map(reply.__contains__, _ASCII_CUES if reply.isascii() else _CUES)):
        return None
    markers = list(_markers(reply))
    if markers and (question := _NEW_QUESTION.search(reply, markers[0].end())):
        markers = [marker for marker in markers if marker.start() < question.start()]
    return next(filter(None, (_following(reply, marker) for marker in islice(reversed(markers), MOST_TRIES))), None)


def _markers(reply: str) -> Iterator[re.Match[str]]:
    """The pattern is slow, so it is tried only around the words that every marker has."""
    done = 0
    for cue in _CUE.finditer(reply):
        if cue.start() < done:
            continue
        for start in _WORD_STARTS.finditer(reply, max(done, cue.start() - 12), cue.start() + 1):
            if marker := _MARKER.match(reply, start.start()):
                done = marker.end()
                yield marker
                break


def _following(reply: str, marker: re.Match[str]) -> Answer | None:
    found = _FOLLOWING.match(reply, marker.end(), marker.end() + LONGEST_ANSWER)
    if found is None or found.lastgroup is None:
        return None
    start, end = found.span(found.lastgroup)
    if placeholder := _PLACEHOLDER.match(reply, start, end):  # "#### <number>", echoed from the instructions
        start = placeholder.end()
    goes_on = "\n" in reply[start : start + LONGEST_ANSWER].strip()
    if marker["hashes"] and goes_on and _HEADING.match(reply, start, end):  # "#### Step 3" is Markdown
        return None
    if found["line"] and (stop := _SENTENCE_END.search(reply, start, end)):
        end, goes_on = stop.start(), True
    opens_the_reply = marker.start() < 8 and not reply[: marker.start()].strip(" \n*#")
    if marker["label"] and opens_the_reply and goes_on and _SENTENCE.match(reply, start, end):
        return None  # "Answer:" heads a whole worked solution
    text = reply[start:end].rstrip(" \t\r\n*#.!")
    if _SIGN_OF_A_NAME.fullmatch(reply, marker.end(), end):
        text = reply[start : start + 2]
    return Answer("marker", text, start, start + len(text)) if text else None
