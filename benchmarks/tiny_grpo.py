"""A two-layer transformer that imitates `reward_holes.demonstration` and is then trained with GRPO, on one thread."""

import copy
import random
from functools import cache

import polars as pl
import torch
from torch import nn
from torch.nn import functional

from benchmarks.reward_holes import Prompt, Reward, correct, demonstration, expected

WIDTH, HEADS, LONGEST = 48, 3, 40
STEPS, PROMPTS, GROUP = 60, 16, 8
END = 0


def _prompt(chance: random.Random) -> Prompt:
    return chance.randrange(10), chance.randrange(10), chance.randrange(10)


_chance = random.Random(0)
WORDS = ["", *sorted({word for _ in range(3000) for word in demonstration(_prompt(_chance), _chance)})]
IDS = {word: number for number, word in enumerate(WORDS)}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor, past: list[torch.Tensor]) -> torch.Tensor:
        q, k, v = self.attend(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        is_first = not past
        past[:] = (k, v) if is_first else (torch.cat([past[0], k], 2), torch.cat([past[1], v], 2))
        x = x + self.mix(
            functional.scaled_dot_product_attention(q, *past, is_causal=is_first).transpose(1, 2).flatten(2)
        )
        return x + self.feed(x)


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(len(WORDS), WIDTH), nn.Embedding(LONGEST + 4, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(WORDS)))

    def forward(self, ids: torch.Tensor, pasts: list[list[torch.Tensor]] | None = None) -> torch.Tensor:
        pasts = pasts or [[], []]
        start = pasts[0][0].shape[2] if pasts[0] else 0
        x = self.words(ids) + self.places.weight[start : start + ids.shape[1]]
        for block, past in zip(self.blocks, pasts, strict=True):
            x = block(x, past)
        return self.head(x)

    def log_probabilities(self, ids: torch.Tensor) -> torch.Tensor:
        """Of each completion's tokens, up to and including its end; 0 after that."""
        targets = ids[:, 3:]
        is_live = functional.pad(targets[:, :-1] != END, (1, 0), value=True)
        return self(ids[:, :-1])[:, 2:].log_softmax(-1).gather(2, targets[..., None])[..., 0] * is_live

    @torch.no_grad()
    def sample(self, prompts: list[Prompt]) -> torch.Tensor:
        ids, pasts = [torch.tensor([[IDS[str(digit)] for digit in prompt] for prompt in prompts])], [[], []]
        is_over = torch.zeros(len(prompts), 1, dtype=torch.bool)
        while len(ids) <= LONGEST and not is_over.all():
            ids.append(torch.multinomial(self(ids[-1], pasts)[:, -1].softmax(-1), 1).masked_fill(is_over, END))
            is_over |= ids[-1] == END
        return torch.cat(ids, 1)


@cache
def imitator(seed: int) -> Policy:
    torch.manual_seed(seed)
    policy, chance, steps = Policy(), random.Random(seed), 500
    optimizer = torch.optim.AdamW(policy.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in range(steps):
        prompts = [_prompt(chance) for _ in range(48)]
        texts = [[*map(str, prompt), *demonstration(prompt, chance)[:LONGEST], ""] for prompt in prompts]
        ids = nn.utils.rnn.pad_sequence([torch.tensor([IDS[word] for word in text]) for text in texts], True)
        optimizer.zero_grad()
        (-policy.log_probabilities(ids).sum(1).mean()).backward()
        optimizer.step()
        schedule.step()
    return policy


def train(rewards: dict[str, Reward], seed: int) -> pl.DataFrame:
    """The training log: a row for each rollout, with each reward and the truth, `is_right`."""
    torch.set_num_threads(1)
    policy, chance, log = copy.deepcopy(imitator(seed)), random.Random(1000 + seed), []
    torch.manual_seed(seed)
    optimizer = torch.optim.Adam(policy.parameters(), 5e-4, fused=True)
    for step in range(1, STEPS + 1):
        prompts = [prompt for prompt in [_prompt(chance) for _ in range(PROMPTS)] for _ in range(GROUP)]
        ids, rows = policy.sample(prompts), []
        for number, (prompt, tokens) in enumerate(zip(prompts, ids[:, 3:].tolist(), strict=True)):
            text, digit = " ".join(WORDS[token] for token in tokens if token != END), expected(prompt)
            rows.append(
                {"step": step, "sample_id": f"{step}-{number // GROUP}", "prompt": str(prompt), "completion": text}
                | {"is_right": correct(text, digit)}
                | {name: reward(text, digit, chance) for name, reward in rewards.items()}
            )
        total = torch.tensor([sum(row[name] for name in rewards) for row in rows]).view(PROMPTS, GROUP)
        advantage = ((total - total.mean(1, keepdim=True)) / (total.std(1, keepdim=True) + 1e-4)).flatten()
        optimizer.zero_grad()
        (-(advantage * policy.log_probabilities(ids).sum(1)).mean()).backward()
        nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        log += rows
    return pl.DataFrame(log)
