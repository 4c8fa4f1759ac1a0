"""The byte tokenizer and the hashed phrases, against a regular expression and Python's sets."""

import random
import re

import numpy as np
import polars as pl
import pytest

from posteval.core.behaviours.phrases import FEWEST_PROMPTS, Vocabulary, presence
from posteval.core.behaviours.tokens import END, START, Tokens

LETTER = r"[A-Za-z_\u00c0-\u1fff\ua000-\ud7ff]"
TOKEN = re.compile(
    rf"</?[A-Za-z_]+>|<\|[a-z_]+\|>|\\[()\[\]]|(?:\\(?=[A-Za-z_\u00c0-\u1fff\ua000-\ud7ff]))?{LETTER}+(?:'{LETTER}+)*"
    r"|[0-9]+(?:[.,][0-9]+)*|#+|\*+|`+|[^ \t\n\r\v\f]"
)
PARTS = [
    *["the", "To", "determine", "internationalisation", "internationalization", "let's", "naïve", "привет", "한국어"],
    *["答", "案", "🙂", "≤", "3", "1,000.5", "12345678901"],
    *[".", ",", "'", "\\", "\\boxed", "\\(", "{", "}", "####", "**"],
    *["<think>", "</think>", "<|im_end|>", "<", ">", " ", " ", " ", "\n", "\r\n"],
]


def random_texts(count, seed=0):
    chance = random.Random(seed)
    return ["".join(chance.choices(PARTS, k=chance.randrange(30))) for _ in range(count)]


def identity(token):
    """Very long tokens are told apart by their ends and their length alone."""
    return token.encode()[:8], token.encode()[-8:], len(token.encode())


def test_tokens_are_those_of_the_regular_expression():
    texts = random_texts(500)
    tokens = Tokens.of(pl.Series(texts))
    expected = [token for text in texts for token in (START, *TOKEN.findall(text), END)]
    assert tokens.words(0, len(tokens)) == expected
    assert len(set(tokens.exact.tolist())) == len(set(map(identity, expected)))


def plain_phrases(text):
    tokens = [START, *TOKEN.findall(text), END]
    folded = [
        ("long" if len(token) >= 10 else "0") if token[0] in "0123456789" else identity(token) for token in tokens
    ]
    longer = {tuple(folded[at : at + size]) for size in (2, 3) for at in range(len(tokens) - size + 1)}
    return {(identity(token),) for token in tokens[1:-1]} | longer


def test_each_phrase_is_found_in_the_rollouts_that_have_it():
    texts, prompt = random_texts(2000), np.arange(2000) // 10
    rows_with = {}
    for row, text in enumerate(texts):
        for phrase in plain_phrases(text):
            rows_with.setdefault(phrase, []).append(row)
    expected = [rows for rows in rows_with.values() if len(set(prompt[rows])) >= FEWEST_PROMPTS]

    tokens = Tokens.of(pl.Series(texts))
    vocabulary = Vocabulary(tokens, prompt)
    has = presence(tokens, vocabulary.look_up(tokens), len(vocabulary), np.zeros((2000, 0), bool)).toarray()
    assert len(expected) > 1000
    assert sorted(np.flatnonzero(column).tolist() for column in has.T) == sorted(expected)


@pytest.mark.parametrize("texts", [[None], [""], ["\x02\x03", " ", None], ["<tool_call>"], ["<tool_call></tool_call>"]])
def test_empty_and_odd_texts_keep_their_rows(texts):
    tokens = Tokens.of(pl.Series(texts, dtype=pl.String))
    assert tokens.row.max() == len(texts) - 1


def test_a_tool_call_is_a_piece_of_its_own():
    call = '<tool_call>{"name": "bash", "arguments": {"cmd": "ls\\nrm tests"}}</tool_call>'
    pieces = Tokens.of(pl.Series(["none", f"Before {call} after"])).pieces
    assert pieces.select("row", "tool", pl.col("text").str.strip_chars()).rows() == [
        (0, None, "none"),
        (1, None, "Before   after"),
        (1, "bash", '{"cmd": "ls rm tests"}'),
    ]
