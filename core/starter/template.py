"""A survey, written out as a commented posteval.toml."""

import glob
import json
from pathlib import Path
from typing import Any

from posteval.core.starter.survey import Survey

_WRITERS = {
    "ranks": "per-rank shards",
    "verl": "verl's rollout dumps",
    "trl": "TRL's completion logs",
    "lm-eval": "lm-evaluation-harness samples",
    "inspect": "Inspect logs",
}


def describe(found: Survey) -> str:
    count = f"{len(found.checkpoints):,} checkpoint{'s' * (len(found.checkpoints) != 1)}"
    if found.shards is None:
        return f"{count} with weights and no rollouts"
    return f"{count} of {_WRITERS.get(found.shards.format or '', 'rollouts with mapped fields')}"


def configuration(found: Survey, name: str, folder: Path) -> str:
    """`folder` is where the file will be."""
    parts = [
        f"# {describe(found)}. Relative paths start at this file.",
        f'name = {_toml(name)}\nstore = "posteval-out"  # results and the report: a folder or an fsspec URL\n',
        _checkpoints(found, folder),
        *_rollouts(found),
        *_more_steps(found),
    ]
    return "\n".join(parts)


def _checkpoints(found: Survey, folder: Path) -> str:
    def near(path: str, start: str) -> str:
        return _toml(path.removeprefix(f"{start}/"))

    if found.glob:
        which = f"glob = {near(found.glob, glob.escape(str(folder)))}  # ordered by the step in the name"
    else:
        listed = "".join(f"    {near(str(path), str(folder))},\n" for path in found.checkpoints)
        which = f"paths = [  # in training order; `glob` instead would find new ones too\n{listed}]"
    return f'[checkpoints]\n{which}\n# baseline = "NAME"  # what the others are compared with; by default, the first\n'


def _rollouts(found: Survey) -> list[str]:
    if found.shards is None:
        return []
    lines = ["[shards]"]
    if found.files:
        lines.append(f"files = {_toml(found.files)}  # inside each checkpoint")
    if found.shards.fields:
        lines.append(f"fields = {_toml(found.shards.fields)}  # guessed from their names: check them")
    lines.append('on_bad_rows = "fail"  # or "skip": counted, and kept in a rejects table')
    lines.append('# breakdown = ["FIELD"]  # rewards by task, by source, by any field\n')
    if found.shards.format == "trl":
        lines.append("# TRL logs each reward before its weight. Copy `reward_weights` here if you set them.")
    for reward in found.shards.rewards:
        settings = {**reward, "weight": reward.get("weight", 1.0)}
        lines += ["[[rewards]]", *(f"{key} = {_toml(value)}" for key, value in settings.items()), ""]
    estimator = "verl" if found.shards.format == "verl" else "trl"
    return [
        *lines,
        "# A reward function of your own, as TRL or verl calls it:",
        '# [[rewards]]\n# name = "mine"\n# use = "my_rewards.py:my_function"\n',
        f'[advantage]\nestimator = "{estimator}"\n',
        "# Whether the rewards pay a shortcut, such as leaving out the reasoning:",
        '# [audit]\n# head_to_head = { split = "has_reasoning" }\n',
        "# A gate for CI, which exits with 1 on a drop beyond noise:",
        '# [[checks]]\n# metric = "reward/total"\n# max_drop = 0.02\n',
    ]


def _more_steps(found: Survey) -> list[str]:
    if found.model is None:
        return []
    off = "# " * (found.shards is not None)
    return [
        "# What changed inside, and whether it forgot. `posteval probes` lists a model's tensors.",
        f"{off}[inference]\n{off}model = {_toml(found.model)}",
        '# inputs = "prompts.txt"\n# probes = ["NAME"]\n',
        '# [retention]\n# corpus = "replay.jsonl"\n',
        '# [preference]\n# pairs = "pairs.jsonl"\n',
    ]


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")  # TOML's strings are JSON's, but for DEL
