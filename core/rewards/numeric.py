"""math.numeric: does the completion's final number equal the ground truth's?"""

import re
from fractions import Fraction
from typing import Literal, NamedTuple

Rule = Literal["boxed", "answer_block", "last_number", "none"]
RULES: tuple[Rule, ...] = ("boxed", "answer_block", "last_number", "none")

MAX_DIGITS = 400
MAX_BOX = 2_000

# Thousands are set apart by ",", "{,}", ",\!", "\," or a narrow space, and come in threes.
_GAP = r"(?:,\\!|\{,\}|\\,|[,\u202f\u2009])"
_PLAIN = rf"(?:[0-9]{{1,3}}(?:{_GAP}[0-9]{{3}}(?![0-9]))++|[0-9]++)(?:\.[0-9]++)?|(?<![\w.])\.[0-9]++"
_SIGN = r"(?<![\w)}%])[-−](?:\\?[$€£])?"  # after a digit or a bracket, a dash is a range or a subtraction
_FRACTION = rf"\\[dt]?frac(?:\{{(?P<above>-?(?:{_PLAIN}))\}}\{{(?P<below>{_PLAIN})\}}|(?P<pair>[0-9]{{2}}))"
_NUMBER = re.compile(
    rf"(?P<sign>{_SIGN})?(?:(?:(?P<whole>[0-9]++) ?)?{_FRACTION}"
    rf"|(?P<plain>{_PLAIN})(?:[eE](?P<exponent>[-+]?[0-9]{{1,3}})(?![0-9])|/(?P<under>{_PLAIN}))?)"
)
_UNIT_POWER = re.compile(r"(?<=[a-z}])\^\{?[23]\}?|\^\{?\\circ\}?")  # the 2 of cm^2 is no answer
_SYMBOLIC = re.compile(r"\^|\\(?:sqrt|pi|log|ln|sin|cos|tan)(?![a-z])")
_PAIR = re.compile(r"(?:\\left)?[(\[][^,)\]]*+,(?![0-9]{3}[)\]])")  # a point or an interval, but not (1,000)
_GAPS = re.compile(_GAP)
_BRACE = re.compile(r"\\[{}]|[{}]")


class Final(NamedTuple):
    number: Fraction | None
    rule: Rule


def final_number(text: str) -> Final:
    """The number in the last \\boxed{}, else in the last answer block, else the last number of all."""
    if (box := last_box(text)) is not None:
        return Final(_marked_number(box), "boxed")
    before, closed, _ = text.rpartition("</answer>")
    _, opened, block = before.rpartition("<answer>")
    if opened and closed:
        return Final(_marked_number(block), "answer_block")
    number = last_numbers(text, 1)[0]
    return Final(number, "none" if number is None else "last_number")


def true_number(truth: str) -> Fraction | None:
    """A ground truth's. With no box or block, its last line is an answer as it stands: 2\\sqrt{3} is not 3."""
    number, rule = final_number(truth)
    last_line = truth.strip().rpartition("\n")[2].rpartition("####")[2]
    return None if rule == "last_number" and _is_an_expression(last_line) else number


def last_box(text: str) -> str | None:
    """What the last \\boxed{…} holds. One that a token limit cut short gives way to the one before."""
    end = len(text)
    while (start := text.rfind("\\boxed", 0, end)) >= 0:
        # Each box is searched only as far as the next, so that many unclosed ones take linear time.
        rest, depth = text[start + len("\\boxed") : min(end, start + MAX_BOX)].lstrip(), 0
        for brace in _BRACE.finditer(rest) if rest.startswith("{") else ():
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                return rest[1 : brace.start()]
        end = start
    return None


def last_numbers(text: str, count: int) -> list[Fraction | None]:
    """The last numbers of a text, the very last first; [None] where it has none."""
    # Most texts end in their answer, so the tail is read first, from a line's start.
    start = text.rfind("\n", 0, max(0, len(text) - 200)) + 1
    matches = list(_NUMBER.finditer(text, start))
    if len(matches) < count and start:
        matches = list(_NUMBER.finditer(text))
    return [_value(match) for match in reversed(matches[-count:])] or [None]


def same_number(said: Fraction | None, truth: Fraction, tolerance: float = 0.0) -> bool:
    """Equal to within `tolerance`. Whole numbers are otherwise exact, and others equal to nine digits, since a
    ground truth may have been through a float."""
    if said is None:
        return False
    round_off = 0 if said.denominator == truth.denominator == 1 else abs(truth) / 10**9
    return abs(said - truth) <= max(Fraction(str(tolerance)), round_off)


def _marked_number(answer: str) -> Fraction | None:
    return None if _is_an_expression(answer) else last_numbers(_UNIT_POWER.sub("", answer), 1)[0]


def _is_an_expression(answer: str) -> bool:
    """2\\sqrt{3} and (2, 3) are no numbers: taken for their last digit, they would equal 5\\sqrt{3} and (5, 3)."""
    result = _UNIT_POWER.sub("", answer).rpartition("=")[2].strip(" \n$")
    return bool(_SYMBOLIC.search(result) or (_PAIR.match(result) and result.endswith((")", "]"))))


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > MAX_DIGITS:
        return None
    part = {name: Fraction(_GAPS.sub("", text)) for name, text in match.groupdict().items() if text and name != "sign"}
    above, below = part.get("above", part.get("plain", 0)), part.get("below", part.get("under", 1))
    if "pair" in part:  # \frac12
        above, below = divmod(part["pair"], 10)
    if below == 0:
        return None
    value = (part.get("whole", 0) + Fraction(above) / below) * Fraction(10) ** int(part.get("exponent", 0))
    return -value if match["sign"] else value
