"""Which phrases each rollout contains. A phrase is one to three tokens, and is known by its hash.

A phrase in a tool's arguments is not the same phrase in prose, or in another tool's. So the start mark of a tool's
piece, by itself, says that the tool was called.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from posteval.core.arrays import Flags, Ints
from posteval.core.behaviours.tokens import MIX, Hashes, Tokens

FEWEST_PROMPTS = 5
"""A phrase that fewer prompts have is about those prompts, and no test could single it out."""
MOST_PHRASES = 20_000

Found = NDArray[np.int16]
"""[3, tokens]: the vocabulary's number for the phrase of one, two and three tokens that starts at each token."""
ABSENT, _CROWDED = -1, -2
_CLUSTER_BITS = np.uint64(0xFF)
"""A hash's lowest byte is left free, for counting the clusters that have the phrase."""
_SLOT_BITS = 19


def phrases_of(tokens: Tokens) -> Hashes:
    """[3, tokens], with 0 where none starts. A number by itself keeps its value, so that a favourite answer shows."""
    phrases, folded = np.zeros((3, len(tokens)), np.uint64), tokens.folded
    phrases[0] = tokens.exact
    np.add(folded[:-1] * MIX, folded[1:], out=phrases[1, :-1])
    np.add(phrases[1, :-2] * MIX, folded[2:], out=phrases[2, :-2])
    is_prose = tokens.pieces["tool"].is_null().to_numpy()
    if not is_prose.all():
        phrases += np.repeat(np.where(is_prose, 0, tokens.pieces["tool"].hash().to_numpy()), tokens.sizes)
    phrases &= ~_CLUSTER_BITS
    phrases[:, tokens.ends - 1] = phrases[2, tokens.ends - 2] = 0
    phrases[0, (tokens.ends - tokens.sizes)[is_prose]] = 0
    return phrases


class Vocabulary:
    """The phrases that the most prompts' rollouts contain, in a hash table that NumPy can look a whole array up in."""

    def __init__(self, tokens: Tokens, cluster: Ints) -> None:
        """`cluster` has a value for each rollout."""
        keys = (phrases_of(tokens) | cluster.astype(np.uint64)[tokens.row]).ravel()
        keys.sort()
        phrases = keys.take(_run_starts(keys)) & ~_CLUSTER_BITS
        starts = _run_starts(phrases)
        phrases, prompts = phrases[starts], np.diff(starts, append=len(phrases))
        kept = np.flatnonzero((prompts >= FEWEST_PROMPTS) & (phrases != 0))
        kept = np.sort(kept[np.argsort(-prompts[kept], kind="stable")[:MOST_PHRASES]])
        # ABSENT indexes the last value, which equals no phrase.
        self._hashes = np.append(phrases[kept], ~np.uint64(0))

        slots = _slots(phrases[kept])
        self._table = np.full(2**_SLOT_BITS, ABSENT, np.int16)
        self._table[slots] = np.arange(len(slots))
        self._table[slots[1:][slots[1:] == slots[:-1]]] = _CROWDED

    def __len__(self) -> int:
        return len(self._hashes) - 1

    def look_up(self, tokens: Tokens) -> Found:
        phrases = phrases_of(tokens).ravel()
        found = self._table.take(_slots(phrases))
        crowded = np.flatnonzero(found == _CROWDED)
        found[crowded] = np.searchsorted(self._hashes, phrases[crowded])
        found |= -(self._hashes.take(found) != phrases).astype(np.int16)  # ABSENT has every bit set
        return found.reshape(3, -1)


def _slots(phrases: Hashes) -> Ints:
    return (phrases >> np.uint64(64 - _SLOT_BITS)).view(np.int64)


def presence(tokens: Tokens, found: Found, phrases: int, extra: Flags) -> csr_array:
    """[rows, features], 1 where the rollout has the feature: the vocabulary's phrases, then the `extra` columns."""
    width = phrases + extra.shape[1]
    kind = np.int32 if tokens.rows * width < 2**31 else np.int64
    rows, columns = np.nonzero(extra)
    # Absent phrases all become −1, and sort to the front.
    in_text = (found + tokens.row * kind(width)) | (found >> 15)
    keys = np.concatenate([in_text.ravel(), (rows * width + phrases + columns).astype(kind)])
    keys.sort()
    keys = keys[np.searchsorted(keys, kind(0)) :]
    keys = keys.take(_run_starts(keys))
    row_starts = (np.arange(tokens.rows + 1) * width).astype(kind)
    offsets = np.searchsorted(keys, row_starts).astype(kind)
    keys -= np.repeat(row_starts[:-1], np.diff(offsets))
    return csr_array((np.ones(len(keys), np.float32), keys, offsets), shape=(tokens.rows, width))


def _run_starts(ordered: NDArray[np.integer]) -> Ints:
    is_start = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_start[1:])
    return np.flatnonzero(is_start)
