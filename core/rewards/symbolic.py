"""math.symbolic: posteval finds the answer, and math-verify says whether it is equivalent to the ground truth.

math-verify times itself out with SIGALRM, which works only on a main thread, so this runs in a worker process as
users' functions do.
"""

import math
import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

from posteval.core.rewards.answers import LONGEST_ANSWER, marked_answer
from posteval.core.rewards.notation import undecorated, without_text_commands
from posteval.core.rewards.numbers import NUMBER, same_number
from posteval.core.rewards.numeric import is_ambiguous, is_name_or_calculation, last_numbers, stated_number, true_number
from posteval.core.rewards.parts import Completion, opens_reasoning

DIGITS = 6
"""To which a decimal must agree with an exact value, as in math-verify."""

_MATHS = re.compile(r"\$\$(.+?)\$\$|(?<!\\)\$([^$\n]+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_LEAD_IN = re.compile(r"(?s).*(?:\b(?:is|are|be|equals?(?: to)?|get|gives)\b:?|[a-z]{2}:|[是为為])(?=\s*[^\s.])")
_HEDGE = re.compile(r"\b(?:or|not|either)\b|n't\b|\b(?:is|are)\b.*\b(?:and|but)\b")
_TRAILING_WORDS = re.compile(
    r"(?<=[0-9})\]])(?:,? (?!and\b|squared|cubed)(?:[a-z]{4,}|[kcm]m|[km]g|m|ft|in|per|sq)(?:\^\{?[23]\}?)?)+$"
)
_NO_UNIT = r"(?![^{}]*\b(?:or|not|more|less|squared|cubed|factorial)\b)"
_TRAILING_TEXT = re.compile(
    rf"(?<=\S) ?\\(?:text|mbox|mathrm)\{{(?! ?[ei]\}}){_NO_UNIT}[^{{}}0-9]*\}}(?:\^\{{?[23]\}}?)?$"
)
_BASE = re.compile(r"[0-9A-F.]+_\{?([0-9]+)\}?")
_ROOT = re.compile(r"\\?sqrt(\[3\])? ?(?:\(([^()]*)\)|(?<= )([0-9.]+|[a-z]))")
_E_NOTATION = re.compile(r"(?<=[0-9])[eE]([-+]?[0-9]{2,3}|[0-9])(?![0-9a-z])")


def equivalent(solution_str: str, ground_truth: Any, prompt: Any = None) -> float:
    if ground_truth is None:
        raise ValueError("it has no ground truth")
    truth, completion = str(ground_truth), Completion(solution_str, opens_reasoning(prompt))
    marked = completion.answer
    answer = marked.text if marked else _last_maths(completion.last_turn)

    if is_ambiguous(truth):
        raise ValueError(f"the ground truth {truth!r} could be either of two numbers: write it as in -3.25 or 5000")

    # Plain numbers are compared here. math-verify rounds them to six places, and misreads 2.5e3 and 12 500.
    if (number := true_number(truth)) is not None and not _has_variable(truth):
        said = stated_number(marked.text) if marked else next(iter(last_numbers(completion.last_turn, 1)), None)
        if said is not None:
            return float(same_number(said, number, digits=DIGITS))

    true_answer = marked_answer(truth)
    true_latex = _as_latex(true_answer.text if true_answer else _last_maths(truth))
    if not (gold := _parsed(true_latex)):
        raise ValueError(f"math-verify can't read the ground truth {truth[:80]!r}")
    if not answer.strip() or len(answer) > LONGEST_ANSWER:
        return 0.0
    latex = _as_latex(answer)
    if number is not None and "=" not in true_latex and not all(map(is_name_or_calculation, latex.split("=")[:-1])):
        return 0.0  # math-verify would take 2x + 1 = 0 for 0
    bases = [_BASE.fullmatch(side) for side in (latex, true_latex)]
    if len({base[1] for base in bases if base}) > 1:
        return 0.0  # math-verify drops a number's base
    said_parsed = _parsed(latex)
    if said_parsed and _are_unequal_and_tiny(gold[0], said_parsed[0]):
        return 0.0
    zeros = max(map(len, re.findall(r"(?<![0-9])0?\.(0*)", f"{latex} {true_latex}")), default=0)
    return float(verify(gold, said_parsed, float_rounding=DIGITS + zeros, allow_set_relation_comp=True))


def _are_unequal_and_tiny(truth: Any, said: Any) -> bool:
    """math-verify takes any difference below 1e-15 for none, so that 2^-99 would equal 2^-98."""
    if not all(getattr(side, "is_number", False) for side in (truth, said)):
        return False
    try:
        a, b = float(truth), float(said)
    except (TypeError, OverflowError):
        return False
    return max(abs(a), abs(b)) < 1e-12 and not math.isclose(a, b, rel_tol=10**-DIGITS, abs_tol=1e-100)


def _has_variable(truth: str) -> bool:
    """In a ground truth, 2m and y = 3 are algebra, where in an answer they may be a unit and a name."""
    marked = marked_answer(truth)
    text = marked.text if marked else truth.strip().rpartition("\n")[2]
    return bool(re.search(r"[0-9}] ?[A-Za-z]{1,2}\b|=", NUMBER.sub("0", text)))


def _last_maths(text: str) -> str:
    """The answer in an unmarked text: its last formula, unless a number comes after that; else its last sentence."""
    text = text[-LONGEST_ANSWER:].strip()
    formulas = list(_MATHS.finditer(text))
    if formulas and not re.search(r"\d", text[formulas[-1].end() :]):
        last = formulas[-1]
        if not re.search(r"(?:\$|\\\))(?:,|,? and|,? or) $", text[: last.start()]):
            return last[last.lastindex or 0]
    return re.split(r"\n|(?<=[.!]) (?=[A-Z])", text)[-1] if "\\begin" not in text else text


def _as_latex(answer: str) -> str:
    """An answer as LaTeX alone, without the sentence around it."""
    text = " ".join(undecorated(answer).split()).rstrip(" .。*").lstrip(" *")
    if (lead_in := _LEAD_IN.match(text)) and not _HEDGE.search(lead_in[0]) and "\\text" not in lead_in[0]:
        text = text[lead_in.end() :].strip()
    if re.fullmatch(r"\(?[A-Za-z ]+\)?", words := without_text_commands(text).strip()) and words != "pi":
        is_algebra = len(words.strip("()")) <= (1 if "\\text" in text else 2)
        return words.strip("()") if is_algebra else f"\\text{{{words}}}"
    text = _TRAILING_WORDS.sub("", _TRAILING_TEXT.sub("", text.partition("\\approx")[0].strip() or text))
    text = text.replace("\\varnothing", "\\emptyset")
    text = _ROOT.sub(lambda root: f"\\sqrt{root[1] or ''}{{{root[2] or root[3]}}}", text)
    text = _E_NOTATION.sub(lambda power: f" \\times 10^{{{int(power[1])}}}", text)
    text = re.sub(r"(?<![\\a-z])pi\b", r"\\pi", text).replace("°", "^\\circ").replace("**", "^").replace("%", "\\%")
    return re.sub(r",? (?:and|or) ", ", ", text)


@lru_cache(maxsize=1024)
def _parsed(latex: str) -> list[Any]:
    """All of it or nothing. Left to search, math-verify would settle for the first number that it can read."""
    # Its list of units has t, c, h and ab in it, so that x^2 + 2t would equal x^2 + 2.
    keeping_units = replace(LatexExtractionConfig().normalization_config, units=False)
    config = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=keeping_units)]
    return list(parse(f"\\boxed{{{latex}}}", config, extraction_mode="first_match"))
