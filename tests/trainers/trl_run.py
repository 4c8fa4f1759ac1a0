"""A real run of TRL's GRPOTrainer, small enough to train on a CPU in seconds, with nothing downloaded."""

import contextlib
import io
import itertools
import json
import random
import runpy
from dataclasses import dataclass
from pathlib import Path

import posteval  # noqa: F401  (turns telemetry off before any library is imported)

WEIGHTS = {"correct": 2.0, "gives_reason": 0.5, "brevity": 0.25}
GENERATIONS = 4

REWARDS = '''"""Reward functions, as TRL calls them."""

import re


def correct(completions, solution, **kwargs):
    """The last number in the completion is the solution."""
    numbers = [re.findall(r"[0-9]+", completion[-1]["content"]) for completion in completions]
    return [float(found[-1:] == [wanted]) for found, wanted in zip(numbers, solution)]


def gives_reason(completions, **kwargs):
    return [float("because" in completion[-1]["content"].split()) for completion in completions]


def brevity(completions, **kwargs):
    return [1 - len(completion[-1]["content"].split()) / 16 for completion in completions]
'''

SPECIAL = ["<pad>", "<end>", "<unk>", "<system>", "<user>", "<assistant>"]
WORDS = ["0", "1", "2", "3", "4", "What", "is", "plus", "modulo", "five", "?", "because", "the", "answer", "so", "sum"]
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


@dataclass(frozen=True)
class TrlRun:
    folder: Path
    """Where the trainer was started."""
    output: Path
    """Its output_dir, with checkpoint-N/ and completions/."""
    base: Path
    rewards: Path
    data: Path
    eval_data: Path
    saved_steps: list[int]
    eval_steps: list[int]

    @property
    def log_history(self):
        state = self.output / f"checkpoint-{self.saved_steps[-1]}" / "trainer_state.json"
        return json.loads(state.read_text())["log_history"]


def save_base_model(folder):
    """A random two-layer Llama, with a tokenizer that has a token for each word."""
    import tokenizers
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    ids = {token: index for index, token in enumerate(SPECIAL + WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>", unk_token="<unk>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(ids),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=128,
        initializer_range=0.1,
        pad_token_id=ids["<pad>"],
        eos_token_id=ids["<end>"],
        bos_token_id=None,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)


def questions():
    """625 different prompts, shuffled, each with its answer in `solution`."""
    rows = [
        {
            "prompt": [{"role": "user", "content": f"What is {' plus '.join(map(str, terms))} modulo five ?"}],
            "solution": str(sum(terms) % 5),
        }
        for terms in itertools.product(range(5), repeat=4)
    ]
    random.Random(0).shuffle(rows)
    return rows


def train(folder, steps=12, save_steps=4, eval_steps=6, prompts_per_step=8, rewards=REWARDS, **settings):
    """Train in `folder`, and say where everything is. `settings` override those of GRPOConfig.

    The trainer is given relative paths, as from a shell, so the adapters name their base model as "base-model".
    """
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    folder = Path(folder).resolve()
    run = TrlRun(
        folder=folder,
        output=folder / "run",
        base=folder / "base-model",
        rewards=folder / "rewards.py",
        data=folder / "train.jsonl",
        eval_data=folder / "eval.jsonl",
        saved_steps=sorted({*range(save_steps, steps + 1, save_steps), steps}),
        eval_steps=sorted({*range(eval_steps, steps + 1, eval_steps), steps}),
    )
    save_base_model(run.base)
    rows = questions()
    eval_rows, train_rows = rows[: 2 * prompts_per_step], rows[2 * prompts_per_step :]
    run.data.write_text("".join(json.dumps(row) + "\n" for row in train_rows))
    run.eval_data.write_text("".join(json.dumps(row) + "\n" for row in eval_rows))
    run.rewards.write_text(rewards)
    functions = runpy.run_path(str(run.rewards))

    defaults = {
        "output_dir": run.output.name,
        "max_steps": steps,
        "learning_rate": 1e-2,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": prompts_per_step * GENERATIONS,
        "per_device_eval_batch_size": prompts_per_step * GENERATIONS,
        "num_generations": GENERATIONS,
        "max_completion_length": 12,
        "reward_weights": list(WEIGHTS.values()),
        "beta": 0.02,
        "logging_steps": 1,
        "log_completions": True,
        "num_completions_to_print": 1,
        "eval_strategy": "steps",
        "eval_steps": eval_steps,
        "save_steps": save_steps,
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "seed": 0,
    }
    adapter = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):  # it prints a table at each step
        GRPOTrainer(
            model=run.base.name,
            reward_funcs=[functions[name] for name in WEIGHTS],
            args=GRPOConfig(**defaults | settings),
            train_dataset=Dataset.from_list(train_rows),
            eval_dataset=Dataset.from_list(eval_rows),
            peft_config=adapter,
        ).train()
    return run
