"""Padded batches, and the one permutation behind every seeded batch and split."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from posteval.core.arrays import Column, Flags, Floats, Ints, floats


@dataclass(frozen=True, eq=False)
class PreferenceBatch:
    """Token ids as [pairs, longest], padded on the right. A mask is true on real tokens."""

    prompt_ids: Ints
    prompt_mask: Flags
    prompt_lengths: Ints
    chosen_ids: Ints
    chosen_mask: Flags
    chosen_lengths: Ints
    rejected_ids: Ints
    rejected_mask: Flags
    rejected_lengths: Ints
    chosen_scores: Floats
    """NaN where absent."""
    rejected_scores: Floats
    rows: Ints
    """Each pair's place in the dataset."""

    def __len__(self) -> int:
        return len(self.rows)


def padded_batch(table: pa.Table, rows: Ints, pad_id: int) -> PreferenceBatch:
    pairs = table.select(["prompt", "chosen", "rejected", "chosen_score", "rejected_score"]).take(rows)
    return PreferenceBatch(
        *_padded(pairs["prompt"], pad_id),
        *_padded(pairs["chosen"], pad_id),
        *_padded(pairs["rejected"], pad_id),
        floats(pairs["chosen_score"]),
        floats(pairs["rejected_score"]),
        rows,
    )


def _padded(sequences: Column, pad_id: int) -> tuple[Ints, Flags, Ints]:
    lengths = pc.list_value_length(sequences).to_numpy().astype(np.int64)
    mask = np.arange(max(1, lengths.max())) < lengths[:, None]
    ids = np.full(mask.shape, pad_id, dtype=np.int64)
    ids[mask] = pc.list_flatten(sequences).to_numpy()
    return ids, mask, lengths


def permutation(n: int, seed: int | None) -> Ints:
    """0 … n − 1, shuffled if there is a seed.

    This is Fisher–Yates on a 64-bit linear congruential generator, as scirs2-neural has it, so that one seed
    gives both libraries the same batches. NumPy's generators would not.
    """
    order = list(range(n))
    if seed is not None:
        state = int(seed) ^ 0xDEADBEEFCAFEBABE
        for i in range(n - 1, 0, -1):
            state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
            j = (state >> 33) % (i + 1)
            order[i], order[j] = order[j], order[i]
    return np.array(order, dtype=np.int64)
