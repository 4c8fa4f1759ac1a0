"""Bringing the many ways of writing maths to one: ASCII digits and signs, and LaTeX commands for the other symbols."""

import re
import unicodedata

_SUPERSCRIPTS = re.compile("[⁰¹²³⁴-⁹⁺⁻]+")
_SUBSCRIPTS = re.compile("[₀-₉]+")
_VULGAR_FRACTION = re.compile(r"(\d?)([¼-¾⅐-⅞])")
_OTHER_DIGIT = re.compile(r"(?![0-9])\d")
_COMMANDS = {
    **{"×": "times", "·": "cdot", "⋅": "cdot", "÷": "div", "±": "pm", "∓": "mp", "≈": "approx", "≠": "ne"},
    **{"≤": "le", "≥": "ge", "√": "sqrt", "∛": "sqrt[3]", "π": "pi", "∞": "infty", "∪": "cup", "θ": "theta"},
}
_SYMBOLS = str.maketrans(
    {symbol: f"\\{command} " for symbol, command in _COMMANDS.items()}
    | dict.fromkeys("−–‒‐", "-")
    | {"⁄": "/", "∕": "/", "٫": ".", "٬": ",", "٪": "%", "’": "'", "\u200b": "", "\u200e": "", "\u200f": ""}
)
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|bm)\s*\{([^{}]*)\}")
_DECORATION = re.compile(
    r"(?<!\\)\\[()\[\]]|\\?\$|\*\*(?![0-9(])|(?<![\w)])\*\*|`|\\(?:displaystyle|left|right)(?![a-z])"
)
_SPACE = re.compile(r"(?:(?<!\\)\\[ ,;:]|\\q?quad|[~ \t\r])+")


def normal_symbols(text: str) -> str:
    """For example, ４２ becomes 42, 2½ becomes 2 1/2, 10⁻³ becomes 10^{-3}, and 4π becomes 4\\pi."""
    if text.isascii():
        return text
    # Compatibility folding would turn 2½ into 21/2 and 10³ into 103, so those come first.
    text = _VULGAR_FRACTION.sub(lambda found: f"{found[1]} {found[2]}".lstrip(), text)
    text = _SUPERSCRIPTS.sub(r"^{\g<0>}", _SUBSCRIPTS.sub(r"_{\g<0>}", text))
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    return _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text)


def without_text_commands(text: str, padding: str = "") -> str:
    """\\text{C} and \\textbf{\\text{C}} become C."""
    for _ in range(2):
        text = _TEXT.sub(rf"{padding}\1{padding}", text)
    return text


def undecorated(text: str) -> str:
    """In normal symbols, and without what only sets it off: maths delimiters, dollar signs, bold and spacing."""
    text = _DECORATION.sub("", normal_symbols(text).replace("\\!", "").replace("\\%", "%"))
    return _SPACE.sub(" ", text).strip()
