"""A table that is written during the reading is the one that would have been written after it."""

import random

import pyarrow.parquet as pq
import pytest

from helpers import write_config, write_jsonl
from posteval.core import records
from posteval.core.config import load_config
from posteval.core.engine.planning import make_plan
from posteval.core.rollouts import load, parts

LATE = [None, 1, 0.5, "x", [1], True]


def loaded(folder, store):
    plan = make_plan(load_config(write_config(folder, f'store = "{store}"\n[checkpoints]\nglob = "step-*"\n[shards]')))
    artifact = plan.store.make(plan.baseline.jobs["rollouts"])
    tables = {name: pq.read_table(artifact.path(name)) for name in artifact.manifest.files}
    contents = {name: (table.schema.to_string(), table.to_pydict()) for name, table in tables.items()}
    return contents, artifact.facts, artifact.manifest.findings


@pytest.mark.parametrize("seed", range(16))
def test_whatever_changes_late_in_the_shards(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    rows = [
        {"sample_id": n % 5, "output_text": f'<tool_call>{{"name": "t{n % 2}"}}</tool_call>', "gt": 1}
        for n in range(24)
    ]
    if seed % 3 == 0:
        rows = [row | {"rollout": 100 - n} for n, row in enumerate(rows)]
    name, first = rng.choice(["extra", "prompt", "gt", "step"]), rng.choice(LATE)
    rows = [row | {name: first} for row in rows]
    change = {} if seed < 4 else rng.choice([{name: rng.choice(LATE)}] * 3 + [{"new": 1}, {"rollout": 100}])
    rows[15:] = [row | change for row in rows[15:]]
    for rank in range(2):
        write_jsonl(tmp_path / "step-1" / f"rank_{rank}.jsonl", rows[12 * rank : 12 * rank + 12])
    monkeypatch.setattr(records, "BATCH_BYTES", 300)
    monkeypatch.setattr(parts, "KEEP_IN_MEMORY_BYTES", 1000)
    expected = loaded(tmp_path, "after")
    monkeypatch.setattr(parts, "WRITE_EARLY_FROM_BYTES", 0)
    if not change:
        monkeypatch.setattr(load, "TableWriter", None)  # nothing is written a second time
    assert loaded(tmp_path, "during") == expected
