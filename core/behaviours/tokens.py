"""Words, numbers, tags, LaTeX commands and punctuation, found in UTF-8 bytes with NumPy and known by their hashes.

A regular expression would say the same more plainly, at four times the cost. The tests hold the two together.

A rollout is cut into pieces: its prose, and the arguments of each tool call. Every piece stands between two marks, so
that its opening and its ending can be told from the same words elsewhere.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from string import ascii_letters, digits
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from posteval.core.arrays import Flags, Ints

Hashes = NDArray[np.uint64]

START, END = "\x02", "\x03"
TOOL_CALL = r"(?s)<tool_call>.*?</tool_call>"
NUMBER = r"[0-9]+(?:[.,][0-9]+)*"
LONG_NUMBER = 10
"""Numbers fold to one token inside a phrase, or to another from this many characters on."""
MIX = np.uint64(0x9E3779B97F4A7C15)

# A run of bytes of one class is a token, except that each character of the class ALONE is its own.
SPACE, LETTER, DIGIT, HASH, STAR, TICK, ALONE, CONTINUATION = range(8)
_CLASSES = np.full(256, ALONE, np.uint8)
_CLASSES[list(b" \t\n\r\v\f")] = SPACE
_CLASSES[list(f"{ascii_letters}_".encode())] = LETTER
_CLASSES[list(digits.encode())] = DIGIT
_CLASSES[list(b"#*`")] = HASH, STAR, TICK
_CLASSES[0x80:0xC0] = CONTINUATION
# By their first byte: the alphabets from accented Latin to Georgian, and Hangul. Chinese and Japanese, which have no
# spaces between words, stay ALONE with the symbols.
_CLASSES[0xC3:0xE2] = _CLASSES[0xEA:0xEE] = LETTER
_TAG = re.compile(rb"<(?:/?[A-Za-z_]+|\|[a-z_]+\|)>")
_LOW_BYTES = np.array([2 ** (8 * size) - 1 for size in range(9)], np.uint64)


def cut_into_pieces(completions: pl.Series) -> pl.DataFrame:
    """Columns `row`, `tool` (null for prose) and `text`. The prose comes first, in the rollouts' order."""
    text = pl.col("text")
    prose = pl.DataFrame({"text": completions.fill_null("")}).with_row_index("row")
    prose = prose.with_columns(text.str.replace_all(f"[{START}{END}]", " "), tool=pl.lit(None, pl.String))
    calls = prose.filter(text.str.contains("<tool_call>", literal=True))
    if calls.is_empty():
        return prose
    calls = calls.with_columns(text.str.extract_all(TOOL_CALL)).explode("text").drop_nulls("text")
    wrapping = r'^<tool_call>(?:\s*\{\s*"name":\s*"[^"]*",?\s*(?:"arguments":)?)?|\}?\s*</tool_call>$'
    calls = calls.with_columns(
        # JSON's escapes would read as LaTeX commands.
        text.str.replace_all(wrapping, "").str.replace_all(r"\\[nrt]", " "),
        tool=text.str.extract(r'"name":\s*"([^"]+)"').fill_null("a tool"),
    )
    return pl.concat([prose.with_columns(text.str.replace_all(TOOL_CALL, " ")), calls])


@dataclass(frozen=True, eq=False)
class Tokens:
    """The tokens of some rollouts, end to end."""

    pieces: pl.DataFrame
    data: bytes
    starts: Ints
    lengths: Ints
    """Both in bytes."""
    rows: int

    @classmethod
    def of(cls, completions: pl.Series) -> Self:
        pieces = cut_into_pieces(completions)
        joined = pieces["text"].str.join(END + START).cast(pl.Binary).item()
        # The spaces let eight bytes be read from any token's start.
        data = b"".join([START.encode(), joined, END.encode(), b" " * 8])
        return cls(pieces, data, *_spans(data), len(completions))

    def __len__(self) -> int:
        return len(self.starts)

    def text(self, first: int, count: int = 1) -> str:
        """Some consecutive tokens, as they were written."""
        last = first + count - 1
        return self.data[self.starts[first] : self.starts[last] + self.lengths[last]].decode()

    def words(self, first: int, count: int) -> list[str]:
        return [self.text(place) for place in range(first, first + count)]

    @cached_property
    def first_bytes(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.data, np.uint8).take(self.starts)

    @cached_property
    def ends(self) -> Ints:
        """For each piece, the token after its last."""
        return np.flatnonzero(self.first_bytes == ord(END)) + 1

    @cached_property
    def sizes(self) -> Ints:
        """Each piece's tokens, with its two marks."""
        return np.diff(self.ends, prepend=0)

    @cached_property
    def row(self) -> NDArray[np.int32]:
        return np.repeat(self.pieces["row"].to_numpy().astype(np.int32), self.sizes)

    def count_bytes(self, is_counted: Callable[[NDArray[np.uint8]], Flags]) -> Ints:
        """For each rollout's prose."""
        places = np.flatnonzero(is_counted(np.frombuffer(self.data, np.uint8)))
        return np.diff(np.searchsorted(places, self.starts[self.ends[: self.rows] - 1]), prepend=0)

    def tool_at(self, place: int) -> str | None:
        return self.pieces["tool"][int(np.searchsorted(self.ends, place, side="right"))]

    @cached_property
    def exact(self) -> Hashes:
        """From a token's length, its first eight bytes and its last eight."""
        eights = np.ndarray(len(self.data) - 7, "<u8", self.data, strides=(1,))
        hashes = eights[self.starts] & _LOW_BYTES.take(self.lengths, mode="clip")
        long = np.flatnonzero(self.lengths > 8)
        lengths = self.lengths[long]
        hashes[long] += _mixed(_mixed(eights[self.starts[long] + lengths - 8]) + lengths.astype(np.uint64))
        return _mixed(hashes)

    @cached_property
    def folded(self) -> Hashes:
        numbers = np.flatnonzero(self.first_bytes - np.uint8(ord("0")) < 10)
        folded = self.exact.copy()
        folded[numbers] = np.where(self.lengths[numbers] >= LONG_NUMBER, MIX, ~MIX)
        return folded


def _mixed(values: Hashes) -> Hashes:
    values = (values + MIX) * MIX
    values ^= values >> np.uint64(29)
    return values * MIX


def _is_any(byte: NDArray[np.uint8], characters: str) -> Flags:
    return reduce(np.logical_or, (byte == ord(character) for character in characters))


def _spans(data: bytes) -> tuple[Ints, Ints]:
    byte = np.frombuffer(data, np.uint8)
    kind = np.frombuffer(bytearray(data.translate(_CLASSES.tobytes())), np.uint8)
    continuations = np.flatnonzero(kind == CONTINUATION)
    for _ in range(3):
        kind[continuations] = kind[continuations - 1]
    is_letter, is_digit = kind == LETTER, kind == DIGIT
    between = byte[1:-1]
    kind[1:-1][_is_any(between, ".,") & is_digit[:-2] & is_digit[2:]] = DIGIT
    kind[1:-1][(between == ord("'")) & is_letter[:-2] & is_letter[2:]] = LETTER

    is_edge = np.ones(len(kind), bool)
    is_edge[1:] = (kind[1:] != kind[:-1]) | (kind[1:] == ALONE)
    # A backslash belongs to the command that it begins: \boxed, \( or \[.
    is_edge[1:] &= ~((byte[:-1] == ord("\\")) & (is_letter[1:] | _is_any(byte[1:], "()[]")))
    is_edge[continuations] = False
    for tag in _TAG.finditer(data):
        is_edge[tag.start() + 1 : tag.end()] = False
    edges = np.flatnonzero(is_edge)
    tokens = np.flatnonzero(kind.take(edges) != SPACE)
    starts = edges.take(tokens)
    return starts, edges.take(tokens + 1) - starts
