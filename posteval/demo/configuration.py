"""The posteval.toml of a demo run. It uses every step, and is written to be read."""

import json

from posteval.core.audit.repairs import as_toml
from posteval.core.rewards.stack import Stack
from posteval.demo.almanac import HELD_OUT
from posteval.demo.export import PROBES
from posteval.demo.stacks import GATED, V5, V7A

WHAT_IFS = {"v7a": V7A, "v5": V5, "gated": GATED}
PAYS_FOR = {
    "iou": "the answer's overlap with the truth",
    "format": "0.4 for an answer, and up to 0.6 for reasoning with timesteps and anchors",
    "cot_align": "the reasoning's timesteps against the truth",
    "cot_consis": "the reasoning's timesteps against the answer",
    "k_prec": "not too many intervals",
    "k_recall": "not too few",
}


def configuration(name: str, stack: Stack, data: str) -> str:
    """For a run that was trained under `stack`. `data` is the way from this file to the demo's fixed files."""
    rewards = "\n".join(_reward(reward, stack) for reward in stack.weights)
    what_ifs = "\n".join(as_toml(other, changed, stack) for other, changed in WHAT_IFS.items() if other != name)
    return f"""\
# Written by `posteval demo`. Change something and `posteval run` this file: only what depends on it is redone.
# A step runs when its section is here. Paths start at this file.
name = "{name}"
store = "posteval-out"

[checkpoints]
glob = "run/checkpoint-*"  # the first is the baseline

# The rollouts in each checkpoint, on the same clips every time.
[shards]
files = "rank_*.jsonl"

# The stack that this run was trained under.
{rewards}
[advantage]
estimator = "{stack.estimator}"

# What-ifs: changes to that stack, which the audit tries on the same rollouts without training.
{what_ifs}
# Does a stack pay more for silence than for reasoning?
[audit]
archetypes = "temporal"  # ideal completions, built from each ground truth
head_to_head = {{ split = "has_reasoning" }}  # the real ones, compared within each prompt's group
true_metrics = ["reward/iou"]  # what must not fall, and no repair may pay less for

# What changed inside? The same prompts go through every checkpoint.
[inference]
model = "model.onnx"
inputs = "{data}/prompts.txt"
probes = {json.dumps(PROBES)}
pooling = "last"  # the prompt's last token, where the policy chooses whether to reason

# Where does the reward push? An endpoint here counts each token of a completion.
[covariance]
endpoints = "endpoints_*.h5"

# Did it forget the almanac, which only the supervised training saw? The slice was left out even of that.
[retention]
corpus = "{data}/almanac.jsonl"
frac = {HELD_OUT}
seed = 0
tolerance = 0.02  # any training moves the loss a little, so a rise of up to 2% is no finding
validation = "{data}/validation.jsonl"  # clips, each with its right answer

# Does it prefer a right, reasoned answer to a bare one, and to a rambling one?
[preference]
pairs = "{data}/pairs.jsonl"
beta = 0.1

# A check turns a finding into exit code 1, for CI.
# [[checks]]
# metric = "text/reasoning_fraction"
# max_drop = 0.2
"""


def _reward(name: str, stack: Stack) -> str:
    gate = f'gate = "{stack.gates[name]}"  # pays only where that reward is above 0\n' if name in stack.gates else ""
    return f"""\
[[rewards]]
name = "{name}"
use = "temporal.{name}"  # {PAYS_FOR[name]}
weight = {stack.weights[name]}
{gate}"""
