"""Jobs keep the keys that release a490007 gave them. A key that changes by accident orphans users' results."""

import json
from pathlib import Path

import pytest
from release.planned_runs import keyed_fields, name_of, planned_jobs, write_runs

RELEASED = json.loads(Path(__file__).with_name("keys.json").read_text())

# When you raise a job's version, add a line here, as in `"reward/use": (2, "Reads 1e3 as a number."),`.
# The names are those under "jobs" in keys.json, which never changes. A job listed here may also gain fields.
RAISED_VERSIONS = {
    "rollouts": (2, "Keeps turns, steps and errors, and follows the trainer's groups."),
    "shard": (2, "The same, for one shard."),
    "reward/function": (2, "Calls with whole groups, never row by row, and keeps which rows failed."),
    "reward/column": (2, "Leaves a huge score out."),
    "scores": (2, "Takes each step as its own batch, and counts the rows that have no total."),
    "text": (2, "Knows more reasoning tags, reasoning in plain text, and truncation."),
    "reward/use": (2, "Grades the reply's answer, and reads numbers as people write them."),
}


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    return write_runs(tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def jobs(configs):
    """One job of each name."""
    return {name_of(job): job for config in configs.values() for job in planned_jobs(config)}


def test_every_raised_version_is_listed(jobs):
    expected = {name: released["version"] for name, released in RELEASED["jobs"].items()}
    for name, (version, _reason) in RAISED_VERSIONS.items():
        assert version > expected[name]
        expected[name] = version
    assert {name: job.version for name, job in jobs.items() if name in expected} == expected


@pytest.mark.parametrize("run", RELEASED["keys"])
def test_keys_are_the_released_ones_apart_from_raised_versions(run, configs, jobs, monkeypatch):
    # A new version changes the key of every job downstream too. Setting it back keeps all of those pinned.
    for name in RAISED_VERSIONS:
        released = RELEASED["jobs"][name]
        monkeypatch.setattr(type(jobs[name]), "version", released["version"])
        for field in keyed_fields(jobs[name]).values():
            if field.name not in released["fields"]:
                monkeypatch.setattr(field, "compare", False)

    planned = {job.id for job in planned_jobs(configs[run])}
    changed = [id for id in RELEASED["keys"][run] if id not in planned]
    assert not changed, f"{len(changed)} keys changed. Look at the first, as the others may only follow from it."
