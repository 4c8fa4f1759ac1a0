"""A small decoder-only transformer, and sampling from it. Axes: B rows, T tokens, D width, V vocabulary."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posteval.demo.tokens import PAD, STOP, VOCABULARY

WIDTH, HEADS, BLOCKS, POSITIONS = 48, 4, 2, 48

Cache = dict[nn.Module, tuple[Tensor, Tensor]]
"""Each block's keys and values so far."""


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, x_BTD: Tensor, cache: Cache) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x_BTD)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        is_first = self not in cache
        if not is_first:
            k, v = (torch.cat(pair, dim=2) for pair in zip(cache[self], (k, v), strict=True))
        cache[self] = k, v
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=is_first)
        x_BTD = x_BTD + self.mix(attended.transpose(1, 2).flatten(2))
        return x_BTD + self.down(F.relu(self.up(self.mlp_norm(x_BTD))))


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(len(VOCABULARY), WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(VOCABULARY))
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.3)

    def forward(self, ids_BT: Tensor, cache: Cache | None = None) -> Tensor:
        """Logits. Once a cache is filled, it takes one further token a call."""
        cache = {} if cache is None else cache
        seen = cache[self.blocks[0]][0].shape[2] if cache else 0
        x_BTD = self.tokens(ids_BT) + self.positions.weight[seen : seen + ids_BT.shape[1]]
        for block in self.blocks:
            x_BTD = block(x_BTD, cache)
        return self.head(self.norm(x_BTD))

    def log_probabilities(self, ids_BT: Tensor) -> Tensor:
        """Of each token after the first, and 0 for padding."""
        logits_BTV, next_BT = self(ids_BT[:, :-1]), ids_BT[:, 1:]
        losses = F.cross_entropy(logits_BTV.flatten(0, 1), next_BT.flatten(), ignore_index=PAD, reduction="none")
        return -losses.view_as(next_BT)

    @torch.no_grad()
    def sample(self, prompts_BT: Tensor, each: int, generator: torch.Generator) -> Tensor:
        """`each` consecutive completions a prompt, at temperature 1, up to the answer's end or the last position.

        Prompts are all of one length.
        """
        cache: Cache = {}
        logits_BV = self(prompts_BT, cache)[:, -1]
        completions_BT = torch.full((len(prompts_BT) * each, POSITIONS - prompts_BT.shape[1]), PAD)
        # The rows still being written, and where in the cache each one is.
        rows = torch.arange(len(completions_BT))
        kept = rows // each
        for length in range(1, completions_BT.shape[1] + 1):
            tokens_B = torch.multinomial(logits_BV[kept].softmax(1), 1, generator=generator)[:, 0]
            completions_BT[rows, length - 1] = tokens_B
            goes_on = (tokens_B != STOP) & (tokens_B != PAD)
            if not goes_on.any():
                break
            rows, kept = rows[goes_on], kept[goes_on]
            cache = {block: (k[kept], v[kept]) for block, (k, v) in cache.items()}
            logits_BV, kept = self(tokens_B[goes_on, None], cache)[:, -1], torch.arange(len(rows))
        return completions_BT[:, :length]
