"""What tests of every step share. It imports nothing heavy, so the covariance tests run on a bare machine."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def public_data(name):
    """A public file or folder with known answers. Its licence keeps it out of the repository."""
    if not (DATA / name).exists():
        pytest.skip(f"the public data set {name} is not beside the checkout")
    return DATA / name


def hub_model(name, *patterns):
    """The folder of a small public model."""
    from huggingface_hub import snapshot_download

    try:
        wanted = list(patterns) or ["model.safetensors"]
        return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.jinja", *wanted]))
    except Exception as error:
        pytest.skip(f"{name} can't be downloaded here: {error}")


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def write_config(folder, text):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "posteval.toml").write_text(text, encoding="utf-8")
    return folder / "posteval.toml"


def build(folder, text):
    """Do all of a configuration's work in this process, raising its first error. Returns the plan."""
    from posteval.core.config import load_config
    from posteval.core.engine.ledger import remember
    from posteval.core.engine.planning import make_plan

    plan = make_plan(load_config(write_config(folder, text)))
    remember(plan)
    for slots in plan.all_slots():
        for problem in slots.problems:
            raise problem
        for job in slots.jobs.values():
            if not plan.is_lost(job):
                plan.store.make(job)
    remember(plan)
    return plan


def summarise(folder, text):
    """`build`, then the summary as users get it."""
    from posteval.core.engine.publishing import publish

    return publish(build(folder, text)).summary


def table_of(summary, artifact, checkpoint=0):
    import pyarrow.parquet as pq

    return pq.read_table(summary["checkpoints"][checkpoint]["artifacts"][artifact])


def value_of(summary, metric, checkpoint=0):
    return summary["checkpoints"][checkpoint]["metrics"][metric]["value"]


def finding_codes(summary):
    return [finding["code"] for finding in summary["findings"]]


def posteval(*arguments, cwd=None, env=None):
    """The command, in a process of its own."""
    command = [sys.executable, "-m", "posteval.cli.main", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, timeout=900)
