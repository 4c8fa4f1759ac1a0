"""The demo's tokenizer: a token for each piece of the task and each word of the almanac."""

from collections.abc import Sequence

import torch
from tokenizers import Tokenizer, decoders, models
from torch import Tensor

from posteval.demo import almanac, task

VOCABULARY = ["<pad>", "<unk>", *task.pieces(), *almanac.pieces()]
PAD, UNKNOWN, STOP = 0, 1, VOCABULARY.index(task.END_ANSWER)

# With equal scores, a unigram model cuts a text into the fewest tokens.
TOKENIZER = Tokenizer(models.Unigram([(piece, -1.0) for piece in VOCABULARY], UNKNOWN, False))
TOKENIZER.decoder = decoders.Fuse()


def encode(texts: Sequence[str]) -> Tensor:
    """Token ids, padded on the right."""
    rows = [TOKENIZER.encode(text).ids for text in texts]
    width = max(map(len, rows))
    return torch.tensor([row + [PAD] * (width - len(row)) for row in rows])


def decode(ids_BT: Tensor) -> list[str]:
    return ["".join(VOCABULARY[token] for token in row if token != PAD) for row in ids_BT.tolist()]
