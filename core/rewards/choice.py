"""The letter that an answer to a multiple-choice question picks."""

import re
from functools import lru_cache

from posteval.core.rewards.answers import LONGEST_ANSWER
from posteval.core.rewards.notation import undecorated, without_text_commands

# "c", "(C)", "Option C."
_ALONE = re.compile(r"(?i)(?:option|choice)?[\s(\[{<\"'*]*([a-z])[\s)\]}>\"'*.:。]*")
# How an option's text begins: "(C) …", "C) …", "C. …"
_LABEL = re.compile(r"(?:(?i:option|choice) )?(?:[(\[]([A-Za-z])[)\]]|([A-Za-z])\)|([A-Z])(?:[.:,](?=\s)| - |\n))")
_LATER_LABEL = re.compile(r"(?<![\w(])\(?([A-Z])\)|\n\s*([A-Z])[.:]\s")
# An option's text that is about other options, or about numbered statements: "D. A and B", "C. I only".
_ABOUT_OTHERS = re.compile(r" ?(?:(?i:both|either|neither) )?[A-Z](?:,? (?:and|or|nor) [A-Z]+|, [A-Z]+| only)+\b")
# A second letter straight after the first: "A. or B."
_ALTERNATIVE = re.compile(r"[\s,;/&.]*(?:(?i:or|and|maybe) )*\(?[A-Z]\)?(?![\w']|\.? (?!or|and)[a-z])")
_CLAIM_END = re.compile(r"\n\n(?!\(?[A-Z][.):] )|(?<!\b[A-Z])\. (?=[A-Z][a-z])")
_CONCLUDED = re.compile(r"\b(?i:so|thus|hence|therefore),? (?:option )?\(?([A-Z])\)?(?: is (?:correct|right))?\.?$")
_LETTER = re.compile(
    r"\(([a-z])\)|(?:(?<=\b[A-Z] or )|(?<=\boption ))([a-z])\b|(?<![A-Za-z0-9'°.-])([A-Z])(?![A-Za-z0-9'-]|\.[A-Z])"
)
# Capitals that name no option: an article, a pronoun, a unit or a part of a name.
_OTHER_CAPITAL = re.compile(
    r"(?:^|(?<=[.!?:] )|(?<=\n))A(?= (?!(?:is|or|and|seems|because|since|as|given)\b)(?:[a-z0-9]|[A-Z][a-z]))"
    r"|\bI(?=,? (?!is|or|and)[a-z])|(?:[0-9]|(?i:vitamin|hepatitis|type)) [A-Z]\b"
)
_EXPLANATION = re.compile(r",? (?:because|since|as)\b")
_REJECTED = re.compile(
    r"(?i)(?:(?:\bnot|n't|cannot)(?: be)?|\bexcept|anything but|\brules? out|\beliminate) (?:option )?\(?[a-z]\b"
    r"|\b[a-z]\)? (?:is(?:n't| not| wrong| incorrect| too)|fails)"
)


@lru_cache(maxsize=4096)
def chosen_letter(answer: str, letters: str) -> str | None:
    """The one of `letters` that the answer picks, in capitals. None if it names none, or several."""
    text = without_text_commands(undecorated(answer[-LONGEST_ANSWER:]), " ").strip()
    named = _named(re.sub(r" +", " ", text), letters.upper())
    return named.pop() if len(named) == 1 else None


def true_letter(truth: object, letters: str) -> str | None:
    """A ground truth is a letter, perhaps in brackets or with its option's text."""
    text = without_text_commands(undecorated(str(truth)))
    found = _ALONE.fullmatch(text) or _LABEL.match(text)
    return chosen_letter(text, letters) if found else None


def _named(text: str, letters: str) -> set[str]:
    def among_letters(matches: list[re.Match[str]]) -> set[str]:
        return {match[match.lastindex or 0].upper() for match in matches} & set(letters)

    if alone := _ALONE.fullmatch(text):
        return among_letters([alone])
    # After a label comes the option's own text, which may hold other capitals: "C) Vitamin A".
    label = _LABEL.match(text)
    if label and not _REJECTED.match(text.lstrip("(")):
        if "," not in label[0] and _ABOUT_OTHERS.match(text, label.end()):
            return among_letters([label])
        if not _ALTERNATIVE.match(text, label.end()) and not re.search(r"\bor \(?[A-Z]\b", text):
            claim = _CLAIM_END.split(_EXPLANATION.split(text, 1)[0], 1)[0]
            return among_letters([label, *_LATER_LABEL.finditer(claim, label.end()), *_CONCLUDED.finditer(text)])
    text = _REJECTED.sub("", _OTHER_CAPITAL.sub("", text))
    claim = _EXPLANATION.split(text, 1)[0]
    return among_letters(list(_LETTER.finditer(claim))) or among_letters(list(_LETTER.finditer(text)))
