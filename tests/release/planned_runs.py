"""Runs that are only planned, for their keys. Planning hashes files without reading them as models or tables, so
a few fixed bytes stand for each, and the keys are the same on any machine."""

import shutil
from dataclasses import fields

from release import stores

from helpers import write_config

POLICIES = """
checkpoints.glob = "step-*"
advantage.estimator = "rloo"
execution.dask = "tcp://127.0.0.1:1"  # never contacted: on a cluster, a large shard is a job of its own
inference = { model = ".", inputs = "data.jsonl", probes = ["model.norm"], pooling = "last", dtype = "float16" }
covariance = { endpoints = "endpoints.npy", method = "pairwise", seed = 3, features = ["level"] }
retention = { corpus = "data.jsonl", seed = 1, fields = { id = "name" } }
preference = { pairs = "data.jsonl", beta = 0.2, limit = 10, reference_model = "./step-0" }

[shards]
format = "verl"
fields = { completion = "text" }
join = { file = "data.jsonl", on = "qid" }
on_bad_rows = "skip"

[[rewards]]
name = "judge"
model = "./step-0"
options = { text = "pair", output = "logits", label = 1, activation = "sigmoid", context = 128, batch_size = 2 }

[[rewards]]
name = "own"
use = "own.py:score"
convention = "verl"
options = { data_source = "sums" }

[audit]
head_to_head = { intended = "step-0", shortcut = "step-100" }
archetypes = { right = "own.py:score", wrong = "own.py:score" }
shortcuts = ["padding"]
ground_truth = "data.jsonl"
logged_means = { intended = { judge = 1, own = 1 }, shortcut = { judge = 0, own = 1 } }
repair = { margin = 0.2, fixed = ["own"] }
"""

REWARD_MODELS = """
checkpoints.glob = "step-*"
inference.model = "."
preference = { pairs = "data.jsonl", checkpoints_are = "reward_models" }
"""

SHARED_KINDS = {"reward": ("temporal", "use", "column", "function"), "preference": ("policy", "scores")}
"""Where several jobs have one kind, the fields that tell them apart."""


def planned_jobs(config):
    """Every job that the configuration calls for, each after those that it holds."""
    from posteval.core.config import load_config
    from posteval.core.engine.planning import make_plan

    found = {}

    def visit(job):
        if job.id not in found:
            for held in job.held:
                visit(held)
            found[job.id] = job

    for slots in make_plan(load_config(config)).all_slots():
        assert not slots.problems
        for job in slots.jobs.values():
            visit(job)
    return list(found.values())


def keyed_fields(job):
    return {field.name: field for field in fields(job) if field.compare}


def name_of(job):
    """As in "scores" or "reward/column". Unlike the name of its class, this is in the store, and so it stays."""
    return "/".join([job.kind, *(name for name in SHARED_KINDS.get(job.kind, ()) if name in keyed_fields(job))])


def write_runs(folder):
    """The configuration of each run, by name. None of them has a store."""
    configs = {}
    for name in ("math", "video"):
        run = stores.unpack(name, folder)
        shutil.rmtree(run / stores.STORE)
        configs[name] = run / "posteval.toml"
    for name, text in (("policies", POLICIES), ("reward_models", REWARD_MODELS)):
        configs[name] = write_config(folder / name, text)
        (folder / name / "data.jsonl").write_bytes(b'{"text": "one"}\n')
        (folder / name / "own.py").write_bytes(b"def score(solution_str):\n    return len(solution_str)\n")
        for step in (0, 100):
            _write_checkpoint(folder / name / f"step-{step}")
    with (folder / "policies/step-100/rank_1.jsonl").open("ab") as large:
        large.truncate(32 << 20)
    return configs


def _write_checkpoint(folder):
    folder.mkdir()
    (folder / "config.json").write_bytes(b'{"architectures": ["LlamaForCausalLM"], "model_type": "llama"}')
    (folder / "tokenizer.json").write_bytes(b"{}")
    header = b'{"weight":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    weights = len(header).to_bytes(8, "little") + header + folder.name[-3:-2].encode()
    (folder / "model.safetensors").write_bytes(weights)
    for name in ("rank_0.jsonl", "rank_1.jsonl", "endpoints.npy"):
        (folder / name).write_bytes(f'{{"text": "{folder.name} {name}"}}\n'.encode())
