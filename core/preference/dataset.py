"""Pairs as an Arrow table, with their statistics, batches and splits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import islice
from math import floor
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json, to_json

from posteval.core.arrays import Floats, Groups, Ints, floats
from posteval.core.errors import InputError
from posteval.core.preference.batches import PreferenceBatch, padded_batch, permutation
from posteval.core.preference.formulas import scores_to_rewards
from posteval.core.preference.pair import SIDES, PreferencePair, is_messages, is_tokens
from posteval.core.records import BATCH_ROWS
from posteval.core.rollouts.table import TEXT, as_json

TOKENS = pa.large_list(pa.int32())


def schema(content: pa.DataType) -> pa.Schema:
    """`content` is TEXT or TOKENS."""
    return pa.schema(
        [
            ("prompt_id", TEXT),  # a hash of the prompt
            ("chosen_id", TEXT),  # a hash of the prompt and that answer
            ("rejected_id", TEXT),
            ("prompt", content),  # of a conversation: its turns' text, joined
            ("messages", pa.list_(pa.struct([("role", TEXT), ("content", TEXT)]))),  # null unless it is one
            ("chosen", content),
            ("rejected", content),
            ("chosen_score", pa.float64()),
            ("rejected_score", pa.float64()),
            ("annotator_id", TEXT),
            ("metadata", TEXT),  # JSON
        ]
    )


@dataclass(frozen=True)
class DatasetStatistics:
    size: int
    unit: str
    """What the lengths count: "tokens" or "characters"."""
    mean_prompt_length: float
    mean_chosen_length: float
    mean_rejected_length: float
    consistent_fraction: float | None
    """The share with chosen score > rejected score, among those that have both."""
    scored: int
    unscored: int


class PreferenceDataset:
    """At least one pair, all as text or all as token ids. It never changes; `table` is free to read."""

    def __init__(self, pairs: Iterable[PreferencePair] | pa.Table) -> None:
        self.table: pa.Table = pairs if isinstance(pairs, pa.Table) else _table(iter(pairs))
        if not len(self.table):
            raise InputError("The dataset is empty. It needs at least one pair.")

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, row: int) -> PreferencePair:
        return _pair(self.table.slice(range(len(self))[row], 1).to_pylist()[0])

    def __iter__(self) -> Iterator[PreferencePair]:
        for rows in self.table.to_batches(BATCH_ROWS):
            yield from map(_pair, rows.to_pylist())

    def __repr__(self) -> str:
        return f"<PreferenceDataset of {len(self):,} pairs>"

    @property
    def is_tokenized(self) -> bool:
        return self.table["chosen"].type != TEXT

    @property
    def pair_ids(self) -> pa.ChunkedArray:
        """Equal where the prompt and both answers are."""
        return pc.binary_join_element_wise(self.table["chosen_id"], self.table["rejected_id"], pa.scalar(">", TEXT))

    def lengths(self, side: str) -> Ints:
        """Of "prompt", "chosen" or "rejected": tokens, or else characters."""
        measure = pc.list_value_length if self.is_tokenized else pc.utf8_length
        return measure(self.table[side]).to_numpy().astype(np.int64)

    def scores(self) -> tuple[Floats, Floats]:
        """Chosen and rejected, NaN where absent."""
        return floats(self.table["chosen_score"]), floats(self.table["rejected_score"])

    def rewards(self, low: float = 0.0, high: float = 1.0) -> tuple[Floats, Floats]:
        return scores_to_rewards(*self.scores(), low=low, high=high)

    def statistics(self) -> DatasetStatistics:
        chosen, rejected = self.scores()
        scored = int(np.count_nonzero(~np.isnan(chosen - rejected)))
        return DatasetStatistics(
            size=len(self),
            unit="tokens" if self.is_tokenized else "characters",
            mean_prompt_length=float(self.lengths("prompt").mean()),
            mean_chosen_length=float(self.lengths("chosen").mean()),
            mean_rejected_length=float(self.lengths("rejected").mean()),
            consistent_fraction=int(np.count_nonzero(chosen > rejected)) / scored if scored else None,
            scored=scored,
            unscored=len(self) - scored,
        )

    def take(self, rows: Sequence[int] | Ints) -> Self:
        return type(self)(self.table.take(np.asarray(rows, dtype=np.int64)))

    def tokenized(self, encode: Callable[[Any], Sequence[int]]) -> Self:
        """The same pairs as token ids. `encode` gets text, or the messages of a prompt that is a conversation."""

        def encoded(pair: PreferencePair) -> PreferencePair:
            prompt, chosen, rejected = (list(map(int, encode(getattr(pair, side)))) for side in SIDES)
            return replace(pair, prompt=prompt, chosen=chosen, rejected=rejected)

        return type(self)(map(encoded, self))

    def sample_batch(self, size: int, seed: int | None = None, *, pad_id: int = 0) -> PreferenceBatch:
        """The first pairs of the seed's permutation, or of the file."""
        return next(self.batches(size, seed, pad_id=pad_id))

    def sequential_batch(self, start: int, size: int, *, pad_id: int = 0) -> PreferenceBatch:
        """Consecutive pairs, wrapping round at the end, and never the same one twice."""
        self._require_batchable(size)
        return padded_batch(self.table, (start + np.arange(min(size, len(self)))) % len(self), pad_id)

    def batches(self, size: int, seed: int | None = None, *, pad_id: int = 0) -> Iterator[PreferenceBatch]:
        """Every pair once. The last batch may be smaller."""
        self._require_batchable(size)
        order = permutation(len(self), seed)
        return (padded_batch(self.table, order[start : start + size], pad_id) for start in range(0, len(self), size))

    def split(self, fraction: float, seed: int | None = None, *, by_prompt: bool = False) -> tuple[Self, Self]:
        """(train, validation). `by_prompt` splits the prompts instead of the pairs, so that none is in both."""
        if not 0 < fraction < 1:
            raise InputError(f"The validation fraction must be above 0 and below 1, not {fraction}.")
        groups = Groups.of(self.table["prompt_id"]).index if by_prompt else np.arange(len(self))
        if (n := int(groups.max()) + 1) < 2:
            raise InputError(f"A split needs at least two {'prompts' if by_prompt else 'pairs'}, and there is one.")
        held = min(max(floor(n * fraction + 0.5), 1), n - 1)
        place = np.argsort(permutation(n, seed))[groups]
        order = np.argsort(place, kind="stable")
        cut = int(np.count_nonzero(place < held))
        return self.take(order[cut:]), self.take(order[:cut])

    def _require_batchable(self, size: int) -> None:
        if size < 1:
            raise InputError(f"The batch size must be at least 1, not {size}.")
        if not self.is_tokenized:
            raise InputError("Only token ids can be padded, and these pairs are text. Call `tokenized` first.")


def _table(pairs: Iterator[PreferencePair]) -> pa.Table:
    parts: list[pa.Table] = []
    tokens, done = None, 0
    while part := list(islice(pairs, BATCH_ROWS)):
        tokens = is_tokens(part[0].chosen) if tokens is None else tokens
        for row, pair in enumerate(part, done + 1):
            if is_tokens(pair.chosen) != tokens:
                raise InputError(f"Pair {row} and pair 1 differ in form: one is token ids and the other is text.")
        parts.append(_part(part, TOKENS if tokens else TEXT))
        done += len(part)
    return pa.concat_tables(parts) if parts else schema(TEXT).empty_table()


def _part(pairs: list[PreferencePair], content: pa.DataType) -> pa.Table:
    prompts: list[Any] = [pair.prompt for pair in pairs]
    columns = {
        "prompt_id": list(map(_digest, prompts)),
        "chosen_id": [_digest([pair.prompt, pair.chosen]) for pair in pairs],
        "rejected_id": [_digest([pair.prompt, pair.rejected]) for pair in pairs],
        "prompt": ["\n".join(turn["content"] for turn in p) if is_messages(p) else p for p in prompts],
        "messages": [prompt if is_messages(prompt) else None for prompt in prompts],
        "metadata": as_json([dict(pair.metadata) for pair in pairs]),
    }
    for name in ("chosen", "rejected", "chosen_score", "rejected_score", "annotator_id"):
        columns[name] = [getattr(pair, name) for pair in pairs]
    return pa.table(columns, schema=schema(content))


def _digest(content: Any) -> str:
    return sha256(to_json(content)).hexdigest()[:20]


def _pair(row: dict[str, Any]) -> PreferencePair:
    return PreferencePair(
        row["messages"] or row["prompt"],
        row["chosen"],
        row["rejected"],
        row["chosen_score"],
        row["rejected_score"],
        row["annotator_id"],
        from_json(row["metadata"]),
    )
