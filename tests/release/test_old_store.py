"""A store that release a490007 wrote opens whole, also after its checkpoints were deleted.

What is expected comes from the summary and the tables that the release left in that store. Later releases may add
metrics, findings and fields, and may correct intervals.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import h5py
import pyarrow.parquet as pq
import pytest
from operations.support import posteval_here
from release.stores import STORE, unpack

from helpers import finding_codes

pytestmark = pytest.mark.slow


# The keys of these mappings are names from the run, such as a reward's, and not fields of the summary.
BY_NAME = {"metrics", "audit", "by_checkpoint", "shortcuts", "kinds", "rewards", "by_reward"}
BY_NAME |= {"weights", "gates", "now", "needed"}


@dataclass
class OldRun:
    folder: Path
    exit_code: int
    summary: dict
    contents: dict


@pytest.fixture(params=["math", "video"])
def old(request, tmp_path):
    folder = unpack(request.param, tmp_path)
    path = folder / STORE / "summary.json"
    summary = json.loads(path.read_bytes())
    # A run that finds the state unchanged may hand this very summary back, which would prove nothing.
    path.write_text(json.dumps(summary | {"state": ""}))
    return OldRun(folder, int((folder / "exit-code").read_text()), summary, contents(folder, summary))


def test_it_opens_whole_with_its_checkpoints(old):
    assert_opens_whole(old)


def test_it_opens_whole_without_its_checkpoints_and_again_after_gc(old):
    shutil.rmtree(old.folder / "checkpoints")
    assert_opens_whole(old)
    collect_garbage(old)
    assert_opens_whole(old)


def test_gc_before_the_first_run_removes_nothing_that_is_needed(old):
    shutil.rmtree(old.folder / "checkpoints")
    collect_garbage(old)
    assert_opens_whole(old)


def collect_garbage(old):
    done = posteval_here("gc", old.folder / "posteval.toml")
    assert done.returncode == 0, done.stderr


def assert_opens_whole(old):
    done = posteval_here("run", old.folder / "posteval.toml", "--json", "--in-process")
    assert done.returncode == old.exit_code, done.stderr
    summary = json.loads(done.stdout)

    assert summary["errors"] == []
    assert outline(summary) == outline(old.summary)
    for entry, released in zip(summary["checkpoints"], old.summary["checkpoints"], strict=True):
        assert released["metrics"].keys() - entry["metrics"].keys() == set()
        for field in ("value", "n"):
            expected = {name: m[field] for name, m in released["metrics"].items() if m[field] is not None}
            found = {name: m[field] for name, m in entry["metrics"].items() if name in expected}
            assert found == pytest.approx(expected, rel=1e-4, abs=1e-5), f"{field} at {entry['name']}"
    assert set(finding_codes(old.summary)) - set(finding_codes(summary)) == set()
    assert set(fields(old.summary)) - set(fields(summary)) == set()

    now = contents(old.folder, summary)
    for file, names in old.contents.items():
        assert file in now
        assert names - now[file] == set(), file
    assert Path(summary["report"]).stat().st_size > 0


def outline(summary):
    checkpoints = [
        [c[field] for field in ("name", "step", "status", "rows", "prompts")] for c in summary["checkpoints"]
    ]
    checks = [(check["metric"], check["checkpoint"], check["result"]) for check in summary["checks"]]
    return summary["name"], summary["baseline"], summary["verdict"], checkpoints, checks


def fields(value, path=""):
    """The path of every field, as in ".checkpoints.metrics.*.delta.low"."""
    yield path
    if isinstance(value, list):
        for item in value:
            yield from fields(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from fields(item, f"{path}.*" if path.rpartition(".")[2] in BY_NAME else f"{path}.{key}")


def contents(folder, summary):
    """The columns or datasets of metrics.parquet, and of every artifact that the summary names."""
    found = {"metrics.parquet": names_in(str(folder / STORE / "metrics.parquet"))}
    for owner in (summary, *summary["checkpoints"]):
        found |= {f"{owner['name']}: {name}": names_in(path) for name, path in owner["artifacts"].items()}
    return found


def names_in(path):
    if path.endswith(".h5"):
        names = set()
        with h5py.File(path) as file:
            file.visit(names.add)
        return names
    return set(pq.read_table(path).column_names)
