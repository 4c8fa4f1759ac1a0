"""The number that an answer gives. A marked answer must be one value as a whole: a list, an expression or a hedge
gives none. An unmarked reply gives its last number."""

import re
from functools import cache, lru_cache
from typing import NamedTuple

from posteval.core.rewards.answers import LONGEST_ANSWER, Answer, Rule, marked_answer
from posteval.core.rewards.notation import normal_symbols, undecorated, without_text_commands
from posteval.core.rewards.numbers import NUMBER, Number, same_number, spelled_number, value_of
from posteval.core.rewards.parts import Completion


class Final(NamedTuple):
    number: Number | None
    rule: Rule


def final_number(text: str) -> Final:
    """The number that a whole completion gives, and the rule that found it."""
    completion = Completion(text)
    return number_given(completion.answer, completion.last_turn)


def number_given(answer: Answer | None, last_turn: str) -> Final:
    if answer:
        return Final(stated_number(answer.text), answer.rule)
    numbers = last_numbers(last_turn, 1)
    return Final(numbers[0], "last_number") if numbers else Final(None, "none")


def true_number(truth: str) -> Number | None:
    """A ground truth's number. It may be a worked solution; one line alone must be one value, in digits."""
    if match := NUMBER.fullmatch(truth):
        return value_of(match)
    answer = marked_answer(Completion(truth).reply if "</" in truth else truth)
    before, _, last_line = truth.strip().rpartition("\n")
    is_worked = not answer and re.search(r"[^\W\d]|=", before)
    text = answer.text if answer else last_line if is_worked else truth
    if is_ambiguous(text):
        return None
    if not re.search(r"\d|[¼-¾⅐-⅞]", text) or re.match(r"[^=]*[a-z] ?[-+][^=]*=", text):  # x + y = 7 is a line
        return None
    return stated_number(text) or (next(iter(last_numbers(text, 1)), None) if is_worked else None)


# A spreadsheet writes -3.25 as (3.25), 3.25- or 3.25 CR, and 5K may be 5,000 or a temperature.
_AMOUNT = r"[€£¥₹]? ?[0-9.][0-9., ']*%? ?[€£¥₹]? ?"
_AMBIGUOUS = re.compile(rf"[€£¥₹]? ?\( ?{_AMOUNT}\) ?[%€£¥₹]?|{_AMOUNT}(?:-|CR|DR|Cr|Dr)|-?[0-9.,]+[KMB]")


def is_ambiguous(truth: str) -> bool:
    """Whether this ground truth could be either of two numbers. (1, 2) is a point, and no such truth."""
    text = undecorated(_scales_spelled_out(truth))
    is_point = text.startswith("(") and "," in text and not re.search(r"[$€£¥₹]|\.[0-9]{2}\)", truth)
    return bool(_AMBIGUOUS.fullmatch(text)) and not is_point


# The last number of an unmarked reply

_BOLD_MARK = re.compile(r"\*\*(?<![0-9]\*\*)|\*\*(?![-0-9])")  # but 10**3 is a power
_UNIT = r"(?:[kcmd]?m|ft|in|yd|mi|s|[a-z]{4,})"
_UNIT_POWER = re.compile(rf"(?<![\\a-z])({_UNIT} ?\}}? ?)\^ ?\{{?-?[123]\}}?(?![0-9])")
_DEGREES_OR_ORDINAL = re.compile(r"\^ ?\{? ?(?:\\circ|(?:\\text\{)? ?(?:st|nd|rd|th) ?\}?) ?\}?|\\degree|°")
_SHORT_SCALE = re.compile(r"([$€£][0-9][0-9.,]*+)([kKMB])(?![\w$]| ?[-+=^])")
_SCALE_WORDS = {"K": "thousand", "M": "million", "B": "billion"}
_SPACED_MINUS = re.compile(r"(?:(?<=[=({$])|(?<=\bis)|(?<=\\\[)) ?- (?=[0-9\\])")
_OPERAND_BEFORE = re.compile(r"(?:(?:[\^_]|sqrt|\\(?:pm|log|ln|sin|cos|tan)|frac\{)[ {(]*|\}\{|[0-9]:|[a-z] ?/)$")
_OPERAND_AFTER = re.compile(r"\^|_[{0-9]|:[0-9]| ?\\?(?:sqrt|pi)(?![a-z])")


def last_numbers(text: str, count: int) -> list[Number | None]:
    """Up to `count` numbers, the very last first. None stands for one that is only a part, as the 3 of 5√3 is."""
    for start in _reading_places(text, count):
        tail = normal_symbols(_scales_spelled_out(text[start:]))
        tail = _without_unit_marks(_BOLD_MARK.sub("", tail) if "**" in tail else tail)
        if len(matches := list(NUMBER.finditer(tail))) >= count:
            break
    return [None if _is_operand(match) else value_of(match) for match in reversed(matches[-count:])]


def _reading_places(text: str, count: int) -> tuple[int, ...]:
    """Where to start reading: shortly before the last `count` runs of digits, and failing that at the beginning."""
    found = _digits_backwards(count).match(text[:-1000:-1])
    return (len(text) - found.end(), 0) if found else (0,)


@cache
def _digits_backwards(count: int) -> re.Pattern[str]:
    """Runs of digits in reversed text, and on to a line break or a plain word, neither of which a number spans."""
    return re.compile(rf"(?:[^0-9]*+[0-9]++){{{count}}}.*?(?:\n|[a-z]{{4}} )")


def _scales_spelled_out(text: str) -> str:
    """After a currency's sign, K, M and B are no units."""
    if "$" not in text and text.isascii():
        return text
    return _SHORT_SCALE.sub(lambda found: f"{found[1]} {_SCALE_WORDS[found[2].upper()]}", text)


def _without_unit_marks(text: str) -> str:
    """The 2 of cm^2 is no number, and 30^\\circ is no power."""
    if "^" in text or "°" in text or "\\degree" in text:
        text = _UNIT_POWER.sub(r"\1", _DEGREES_OR_ORDINAL.sub(" ", text))
    return _SPACED_MINUS.sub(" -", text) if "- " in text else text


def _is_operand(match: re.Match[str]) -> bool:
    text, (start, end) = match.string, match.span()
    return bool(_OPERAND_BEFORE.search(text, max(0, start - 8), start) or _OPERAND_AFTER.match(text, end))


# The value of a marked answer. The text is narrowed to its last claim, which must then hold one number among words.

# All before a closing "So …" or "Therefore …".
_CONCLUSION = re.compile(r"(?s).*[.!\n] *(?=(?:So|Thus|Therefore|Hence|Finally|In total)\b)")
# Where the reason for an answer begins: "12, because …".
_EXPLANATION = re.compile(
    r",? (?:because|since|which|where|when)\b|, (?:as|not)\b|,? and (?:that|this)\b(?! is)"
    r"|[.\n]\s*(?:This|That|It|I|Explanation)\b(?! is [-0-9])"
)
_CURRENCY_OR_MICRO = re.compile(r"\b[A-Z]{1,2}\\?\$(?=[0-9])|\\mu ?(?=[mgsL]\b)")
# Words or a sum in brackets: "12 (one dozen)", "12 (5 + 7)".
_REMARK = re.compile(r" \((?=[^()]*(?<![\\a-z])[a-z]{2}|[0-9. ]+[+*][0-9.+* ]+\))[^()]*\)")
# Between alternatives: "12 or 13", "12 (13)".
_OR = re.compile(r"\bor\b|或者?|\((?=[^()]*\)$)(?<=[0-9%}] \()")
# Words that deny a number, bound it, or calculate with it.
_DOUBT = re.compile(
    r"(?i)(?<!\\)\b(?:not|cannot|either|between"
    r"|(?:than|at least|at most|up to|over|under|plus|minus|times|root of) -?[0-9]+"
    r"|squared?$|cubed$|factorial)\b|n't\b|不是"
)
# Words next to a number that make it another one, or one of several.
_CHANGED_BEFORE = re.compile(
    r"(?i)\b(?:half|(?:half|third|quarter|square|cube) of|twice|double|triple|below|above|except|anything but|never) $"
)
_CHANGED_AFTER = re.compile(
    r"(?i) ?-$| and an? (?:half|third|quarter)\b"
    r"|[ -](?:thirds?|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths)(?: of\b|$)"
    r"|(?:,| and|, and) (?:one|two|three|four|five|six|seven|eight|nine|ten)(?:,|$)"
)
_VERB = re.compile(r"\b(?:is|are|was|were|be|equals?(?: to)?)\b:?|[是为為は]|(?<![0-9]):")
# The first half of "It is 3, and it is 12".
_EARLIER_CLAIM = re.compile(r"(?:\b(?:is|are|be)|=|:) ?-?[0-9][0-9.]*(?: [a-z]+)?(?:[,;.\n]| and| but)")
_CONTEXT = re.compile(
    r"(?i)\b(?:in|for|after|on|with|during|every|each|per|all|the|of|from) [0-9][0-9.,]*[ -](?=[a-z]{3})"
)
_BOLD = re.compile(r"\*\*([^*]*[0-9][^*]*)\*\*")
# The digits in f(3) and a_1 belong to a name.
_NAME_PARTS = re.compile(r"\([^()]*\)|_\{[^{}]*\}|_\w|\\[a-zA-Z]+")
# What may stand around the number: words and units, but no operator and no variable, as the x of 12x is.
_LETTER_UNITS = "mgshlLNJWVAKCFTM"
_ATTACHED_UNITS = r"[kcm]m|[km]g|m[lL]|ft|in|lbs?|oz|mph|min|hrs?|sec|ms|[kMG]?Hz|[kMGT]B|kWh?|st|nd|rd|th|[ap]m"
_WORDS_BEFORE = re.compile(
    r"(?:[^\\^_{}<>|+*/=0-9]*[^\\^_{}<>|+*/=0-9A-Za-z.,-])?(?<![a-z)] - )(?<![-a-z]\()(?<!- \()(?:Rs\.?)?"
)
_WORDS_AFTER = re.compile(
    rf"(?: ?[{_LETTER_UNITS}](?![A-Za-z])|(?:{_ATTACHED_UNITS}| [ap]\.m)\b"
    r"|(?![A-Za-z(!]| [b-zB-HJ-Z]\b| a$| ?- ?[a-z]\b| ?\(|/[a-z]\b))"
    r"(?! ?(?:pi|sqrt|xyz?|xz|yz|abc?|bc)\b)[^\\^_{}<>|+*=0-9]*"
)


@lru_cache(maxsize=4096)
def stated_number(answer: str) -> Number | None:
    """The one value that a marked answer states, perhaps in a sentence and with a unit."""
    if (match := NUMBER.fullmatch(answer.strip())) is not None:
        return value_of(match)
    if len(answer) > LONGEST_ANSWER:
        return None
    text = _CONCLUSION.sub("", answer, 1) if _CONCLUSION.match(answer) else answer
    if number := _one_value(text):
        return number
    # A sentence with several numbers may set its answer in bold.
    bold = _BOLD.findall(text)
    is_firm = len(bold) == 1 and not _OR.search(text) and not _DOUBT.search(text)
    return _one_value(bold[0]) if is_firm and re.search("[a-z]{3}", _BOLD.sub("", text)) else None


def _tidied(text: str) -> str:
    """Without LaTeX's and Markdown's wrappers, and without the punctuation at its ends."""
    text = without_text_commands(undecorated(_CURRENCY_OR_MICRO.sub(" ", _scales_spelled_out(text))), " ")
    text = re.sub(r" +", " ", _without_unit_marks(text)).replace("\\end{answer}", "")
    text = text.rstrip("\\ \n.。*\"'").lstrip(" \n*\"'+")
    text = re.sub(
        r"^- |^—|(?:^|(?<=\bis ))minus |\b[Nn]egative |[负負](?=[0-9])",
        "-",
        re.sub(r"^[{<]([^{}<>,]*)[}>]$", r"\1", text),
    )
    return text.rstrip("!") if re.search("[a-z]{2}", text) else text  # alone, 6! is a factorial


def _one_value(text: str) -> Number | None:
    text = _tidied(text)
    if not re.search("[0-9]", text):
        return spelled_number(text)
    if re.search(r"[(\[][-0-9. ]+,[-0-9., ]+[)\]]", text):  # a point or an interval
        return None
    if re.search("[0-9]", claim := _EXPLANATION.split(text, 1)[0]):
        text = claim
    # "1/2 or 0.5" and "1/2 (0.5)" say one thing twice.
    first, *others = (_claimed(alternative.strip(" ,()")) for alternative in _alternatives(text))
    return first if first and all(same_number(other, first) for other in others) else None


def _alternatives(text: str) -> list[str]:
    if not re.search(r"\((?:or|maybe|perhaps|possibly)\b", text) and re.search("[0-9]", plain := _REMARK.sub("", text)):
        text = plain
    return [piece for piece in _OR.split(text) if piece.strip(" ,(")] or [text]


def _claimed(text: str) -> Number | None:
    """The value in "42 apples", "x = 42", "6 * 7 = 42" or "The sum of 40 and 2 is 42"."""
    if _DOUBT.search(text):
        return None
    if "\\approx" in text:  # the exact value where there is one, as in 1/3 ≈ 0.33
        return _claimed(text.partition("\\approx")[0].strip()) or _claimed(text.replace("\\approx", "="))
    verbs = [verb for verb in _VERB.finditer(text) if re.search("[0-9]", text[verb.end() :])]
    if verbs:
        if _EARLIER_CLAIM.search(text, 0, verbs[-1].start()):
            return None
        text = text[verbs[-1].end() :]
    *sides, result = (side.strip() for side in text.split("="))
    number = _lone_number(result)
    return number if number and all(_may_equal(side, number) for side in sides) else None


def _may_equal(side: str, number: Number) -> bool:
    """Whether this can stand to the left of a result: a name, a calculation or the same number. With 2x + 1 there,
    the answer is an equation."""
    if match := NUMBER.fullmatch(side):
        return same_number(value_of(match), number, digits=2)
    return is_name_or_calculation(side)


def is_name_or_calculation(side: str) -> bool:
    rest = _NAME_PARTS.sub("", side)
    has_variable = re.search(r"(?<![A-Za-z])[A-Za-z](?![A-Za-z])|[0-9][a-z]", rest)
    is_list = re.search(r"[0-9}](?:,\s|[;\n]| and )|[<>!]$", rest)
    return not is_list and not (has_variable and re.search("[0-9]", rest))


def _lone_number(text: str) -> Number | None:
    """The only number among words. One that only sets the scene, as in "after 3 days", doesn't count."""
    text = re.sub(r"^- ", "-", text)
    if len(matches := list(NUMBER.finditer(text))) > 1:
        text = _CONTEXT.sub("", text)
        matches = list(NUMBER.finditer(text))
    if len(matches) != 1:
        return None
    start, end = matches[0].span()
    if _CHANGED_BEFORE.search(text, max(0, start - 16), start) or _CHANGED_AFTER.match(text, end):
        return None
    stands_alone = _WORDS_BEFORE.fullmatch(text, 0, start) and _WORDS_AFTER.fullmatch(text, end)
    return value_of(matches[0]) if stands_alone and not _is_operand(matches[0]) else None
