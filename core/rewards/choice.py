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
# A second letter straight after the first: "A. or B."
_ALTERNATIVE = re.compile(r"[\s,;/&.]*(?:(?i:or|and|maybe) )*\(?[A-Z]\)?(?![\w']| (?!or|and)[a-z])")
_LETTER = re.compile(r"\(([a-z])\)|(?<![A-Za-z0-9'°.-])([A-Z])(?![A-Za-z0-9'-]|\.[A-Z])")
_ARTICLE_OR_PRONOUN = re.compile(
    r"(?:^|(?<=[.!?:] )|(?<=\n))A(?= (?!is|or|and|seems|because)[a-z0-9])|\bI(?= (?!is|or|and)[a-z])"
)
_EXPLANATION = re.compile(r",? (?:because|since|as)\b")
_REJECTED = re.compile(
    r"(?i)(?:\bnot|n't(?: be)?) (?:option )?\(?[a-z]\b|\b[a-z]\)? (?:is(?:n't| not| wrong| incorrect)|fails)"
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
    if label and not _ALTERNATIVE.match(text, label.end()) and not re.search(r"\bor \(?[A-Z]\b", text):
        claim = re.split(r"\n\n|\. (?=[A-Z][a-z])", _EXPLANATION.split(text, 1)[0], maxsplit=1)[0]
        return among_letters([label, *_LATER_LABEL.finditer(claim, label.end())])
    text = _REJECTED.sub("", _ARTICLE_OR_PRONOUN.sub("", text))
    claim = _EXPLANATION.split(text, 1)[0]
    return among_letters(list(_LETTER.finditer(claim))) or among_letters(list(_LETTER.finditer(text)))
