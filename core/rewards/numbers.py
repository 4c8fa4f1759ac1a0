"""One number as people write it, its exact value, and when two are the same."""

import re
import struct
from fractions import Fraction
from typing import NamedTuple

MOST_DIGITS = 400

_GAP = r"(?:,\\!|\{,\}|\\,|\\ |[,' ])"
_DECIMAL = (
    r"[1-9][0-9]{0,2}(?:\.[0-9]{3})++,[0-9]++"  # 1.234,56
    r"|[1-9][0-9]{0,2}(?:\.[0-9]{3}(?![0-9])){2,}+"  # 1.234.567
    r"|(?:[1-9][0-9]?(?:,[0-9]{2}){1,8},[0-9]{3}(?![0-9])"  # 1,00,000
    rf"|[1-9][0-9]{{0,2}}(?:{_GAP}[0-9]{{3}}(?![0-9/]))++|[0-9]++)(?:(?:\.|\{{,\}})[0-9]++)?"
    r"|(?<![\w.])\.[0-9]++"
)
_SCALES = {
    "hundred": 2,
    "thousand": 3,
    "million": 6,
    "billion": 9,
    "trillion": 12,
    "hundred thousand": 5,
    "hundred million": 8,
}
_SCALES |= {"百": 2, "千": 3, "万": 4, "萬": 4, "百万": 6, "千万": 7, "亿": 8, "億": 8}
_SCALE = "|".join(sorted(dict.fromkeys([*_SCALES, *map(str.title, _SCALES)]), key=len, reverse=True))
_POWER_OF_TEN = r"10 ?(?:\^|\*\*) ?(?:[{(] ?[-+]? ?[0-9]{1,3} ?[})]|[-+]?[0-9]{1,3}(?![0-9]))"
NUMBER = re.compile(
    r"(?=[-0-9.\\])"  # lets the search skip quickly to where a number can start
    r"(?P<sign>(?<![A-Za-z0-9)\]}%-])-(?:\\?[$€£¥₹])?)?"  # after a digit, a dash is a range or a subtraction
    rf"(?:(?P<power>{_POWER_OF_TEN})"
    r"|(?:(?P<whole>[0-9]++) ?)?\\[cdt]?frac ?"
    rf"(?:\{{ ?(?P<above>-?(?:{_DECIMAL})) ?\}} ?|(?P<digit_above>[0-9]) ?)"
    rf"(?:\{{ ?(?P<below>-?(?:{_DECIMAL})) ?\}}|(?P<digit_below>[0-9]))"
    r"|(?P<mixed>[0-9]++) (?:and )?(?P<proper>[0-9]{1,2}/[0-9]{1,3})(?![0-9/]|\.[0-9])"
    r"|(?P<start>[0-9]++\.[0-9]*+)\\(?:overline|bar)\{(?P<repeating>[0-9]++)\}"
    rf"|(?P<plain>{_DECIMAL})(?:[eE](?P<exponent>[-+]?[0-9]{{1,3}})(?![0-9])"
    rf"| ?(?:\\times|\\cdot|[x*]) {{0,2}}(?P<times>{_POWER_OF_TEN})|(?:/| / )(?P<under>{_DECIMAL}))?)"
    rf"(?: ?(?P<percent>\\?%|per ?cent\b)|(?: ?\\text\{{)? {{0,2}}(?P<scale>{_SCALE})s?(?![a-z克米瓦卡帕]))?"
)
"""Matches text that is in normal symbols (notation.py). The 千 of 千克, a kilogram, belongs to the unit."""


class Number(NamedTuple):
    value: Fraction
    is_percentage: bool = False
    """Then `value` is the number before the percent sign."""


def value_of(match: re.Match[str]) -> Number | None:
    """None for a division by zero, or a number of absurd length."""
    if len(match[0]) > MOST_DIGITS:
        return None
    if match[0].isdigit():
        return Number(Fraction(int(match[0])))
    try:
        value = _magnitude(match)
    except ZeroDivisionError:
        return None
    if match["scale"]:
        value *= 10 ** _SCALES[match["scale"].lower()]
    return Number(-value if match["sign"] else value, bool(match["percent"]))


def _magnitude(match: re.Match[str]) -> Fraction:
    if match.lastgroup == "plain":
        return _decimal(match["plain"])
    if match["plain"]:
        scale = _power_of_ten(match["times"]) if match["times"] else Fraction(10) ** int(match["exponent"] or 0)
        return _decimal(match["plain"]) * scale / _decimal(match["under"] or "1")
    if match["power"]:
        return _power_of_ten(match["power"])
    if match["mixed"]:
        return int(match["mixed"]) + Fraction(match["proper"])
    if digits := match["repeating"]:
        places = len(match["start"].partition(".")[2])
        return Fraction(match["start"]) + Fraction(int(digits), (10 ** len(digits) - 1) * 10**places)
    above, below = match["above"] or match["digit_above"], match["below"] or match["digit_below"]
    return int(match["whole"] or 0) + _decimal(above) / _decimal(below)


def _decimal(text: str) -> Fraction:
    if text.count(".") > 1 or 0 <= text.find(".") < text.rfind(","):  # points set the thousands apart
        return Fraction(text.replace(".", "").replace(",", "."))
    text = re.sub(r"(?<=^0)\{,\}|\{,\}(?![0-9]{3}(?![0-9]))", ".", text)  # 3{,}5 has a decimal comma
    return Fraction(re.sub(r"[^-0-9.]", "", text))


def _power_of_ten(text: str) -> Fraction:
    return Fraction(10) ** int(re.sub(r"[^-0-9]", "", text[2:]))


def same_number(said: Number | None, truth: Number, tolerance: float = 0.0, digits: int = 9) -> bool:
    """Exactly equal, or within `tolerance`. 50% equals both 50 and 0.5, since ground truths are written either way.

    Two kinds of number have no exact decimal to compare with. A fraction such as 1/3 equals a decimal that agrees
    with it to `digits` digits, and a printed float such as 0.30000000000000004 equals what it was meant to be.
    """
    if said is None:
        return False
    if said.value == truth.value:
        return True
    pairs = [(said.value, truth.value)]
    if said.is_percentage != truth.is_percentage:
        pairs.append((said.value / 100, truth.value) if said.is_percentage else (said.value, truth.value / 100))
    return any(_is_close(a, b, tolerance, digits) for a, b in pairs)


def _is_close(a: Fraction, b: Fraction, tolerance: float, digits: int) -> bool:
    if tolerance and abs(a - b) <= Fraction(str(tolerance)):
        return True
    if a.denominator == b.denominator == 1:
        return a == b
    slack = max(_float_error(a), _float_error(b))
    if _terminates(a) != _terminates(b):
        slack = max(slack, min(abs(b) * 5, Fraction(1)) / 10**digits)
    return abs(a - b) <= slack


def _terminates(value: Fraction) -> bool:
    return pow(10, value.denominator.bit_length(), value.denominator) == 0


def _float_error(value: Fraction) -> Fraction:
    """How far a decimal may be from what was meant, if it is a float printed in full; else 0."""
    if value.denominator < 10**8 or not 1e-30 < abs(value) < 1e7:
        return Fraction(0)
    printed = repr(float(value))
    if Fraction(printed) != value or len(printed.partition("e")[0].replace(".", "").lstrip("-0")) < 15:
        return Fraction(0)
    is_float32 = struct.unpack("f", struct.pack("f", value))[0] == float(value)
    return abs(value) / (2**24 if is_float32 else 2**50)


_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_WORDS = {word: value for value, word in enumerate(f"{_SMALL} seventeen eighteen nineteen".split())}
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
for _tens, _word in enumerate(_TENS, 2):
    _WORDS |= {_word: 10 * _tens} | {f"{_word} {unit}": 10 * _tens + _WORDS[unit] for unit in _SMALL.split()[1:10]}
_HAN_DIGITS = "零一二三四五六七八九"
_HAN = re.compile("(?:(?P<t>[一-鿿])千)?(?:(?P<h>[一-鿿])百)?零?(?:(?P<d>[一-鿿]?)十)?(?P<u>[一-鿿])?")


def spelled_number(text: str) -> Number | None:
    """A whole text such as "forty-two" (up to 99) or 四十二 (up to 9,999)."""
    if (value := _WORDS.get(text.lower().replace("-", " "))) is not None:
        return Number(Fraction(value))
    found = _HAN.fullmatch(text.replace("两", "二"))
    if not text or not found or (found["u"] and text[-2:-1] in ("百", "千")):  # 三百五 is short for 350
        return None
    digits = [_HAN_DIGITS.find("零" if digit is None else digit or "一") for digit in found.groups()]
    return None if -1 in digits else Number(Fraction(int("".join(map(str, digits)))))
