"""Small runs to generate from, all of the tiny model that the TRL tests train."""

import shutil
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from trainers.trl_run import questions, save_base_model

import posteval
from helpers import write_jsonl

_KEPT = TemporaryDirectory(prefix="posteval-models-")


@cache
def saved_model(seed, is_adapter=False):
    """With seed 0, the base model."""
    import torch

    peft, transformers = map(pytest.importorskip, ("peft", "transformers"))
    folder = Path(_KEPT.name, f"{seed}-{is_adapter}")
    if not seed:
        save_base_model(folder)
        return folder
    model = transformers.AutoModelForCausalLM.from_pretrained(saved_model(0))
    torch.manual_seed(seed)
    if is_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    else:
        shutil.copytree(saved_model(0), folder)
        for weight in model.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def make_run(folder, *, adapters=False, prompts=4, **generate):
    """A base model and two checkpoints. Returns the configuration, with these keys under [generate]."""
    shutil.copytree(saved_model(0), folder / "base-model")
    for step in (1, 2):
        checkpoint = shutil.copytree(saved_model(step, adapters), folder / f"run/checkpoint-{step}")
        for file in checkpoint.glob("adapter_config.json"):
            file.write_text(file.read_text().replace(str(saved_model(0)), "base-model"))
    write_jsonl(folder / "eval.jsonl", varied_questions(prompts))
    return {
        "folder": folder,
        "checkpoints": {"glob": "run/checkpoint-*", "base": "base-model"},
        "generate": {"prompts": "eval.jsonl", "rollouts": 2, "max_tokens": 12} | generate,
        "rewards": [{"name": "correct", "use": "math.numeric"}],
        "behaviours": {"enabled": False},
        "execution": {"retries": 0, "workers": 2},
    }


def varied_questions(count):
    """With the chat template they have 15, 16, 17 and 18 tokens in turn, so that a batch has padding."""
    rows = questions()[:count]
    for place, row in enumerate(rows):
        row["prompt"][0]["content"] = "so " * (place % 4) + row["prompt"][0]["content"]
    return rows


def texts(run, checkpoint):
    return run.rollouts(checkpoint)["completion"].to_list()


def generated(folder):
    """How many times a checkpoint was generated for."""
    return len(list(folder.glob("posteval-out/artifacts/completions/*")))


def judged(folder, completions, **options):
    """A run in which a judge with these options says whether each completion is rude."""
    rows = [
        {"sample_id": n, "prompt": "Go on.", "completion": text, "ground_truth": 7}
        for n, text in enumerate(completions)
    ]
    write_jsonl(folder / "step-1/rank_0.jsonl", rows)
    reward = {"name": "rude", "use": "judge.yes_no", "weight": 0, "options": {"question": "Is it rude?"} | options}
    config = {"checkpoints": {"glob": "step-*"}, "rewards": [reward], "behaviours": {"enabled": False}}
    return posteval.evaluate(config | {"folder": folder, "execution": {"retries": 0}})
