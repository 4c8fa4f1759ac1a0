"""The package works away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from operations.support import on_shared_server

from helpers import public_data, value_of, write_config, write_jsonl
from posteval import evaluate

pytestmark = pytest.mark.slow


ROOT = Path(__file__).resolve().parents[2]
LINKED = ("core", "tasks", "flows", "deployments")
PPO = """
[checkpoints]
glob = {glob}
[shards]
files = "*.jsonl"
fields = {{ sample_id = "qid", completion = "rollouts[].text", ground_truth = "gold" }}
[[rewards]]
name = "correct"
use = "math.numeric"
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the package as it is now."""
    source = tmp_path_factory.mktemp("source")
    for folder in (*LINKED, "posteval"):
        shutil.copytree(
            ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
        )
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m source"):
        run("git", *command.split(), cwd=source)
    return source


@pytest.fixture(scope="module")
def wheel(source):
    """Built from the sdist, so that both are whole."""
    run(sys.executable, "-m", "build", "--no-isolation", source)
    return next((source / "dist").glob("*.whl"))


def test_the_wheel_holds_every_file_and_nothing_else(wheel):
    files = (
        path
        for folder, _, names in os.walk(ROOT / "posteval", followlinks=True)
        for path in map(Path(folder).joinpath, names)
    )
    expected = {
        str(path.relative_to(ROOT)) for path in files if path.suffix != ".md" and path.parent.name != "__pycache__"
    }
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert held == expected


def run_installed(site, folder, *flags, env=None):
    """`posteval run` from a copy that is installed in `site`."""
    script = f"import posteval.cli.main as m; assert m.__file__.startswith({str(site)!r}); m.main()"
    environment = os.environ | {"PYTHONPATH": str(site)} | (env or {})
    return json.loads(run(sys.executable, "-c", script, "run", ".", "--json", *flags, cwd=folder, env=environment))


def install(what, site):
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--disable-pip-version-check")
    run(sys.executable, "-m", "pip", "install", *options, "--target", site, what)
    return site


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("site"))


def test_the_wheel_runs_beside_a_users_own_core_and_tasks(from_wheel, tmp_path):
    for name in ("core", "tasks"):
        (tmp_path / f"{name}.py").write_text("def reward(completions): return [len(c) for c in completions]")
    write_jsonl(tmp_path / "1.jsonl", [{"sample_id": 1, "output_text": "four"}])
    write_config(tmp_path, '[checkpoints]\nglob = "*.jsonl"\n[[rewards]]\nname = "r"\nuse = "tasks:reward"')
    assert value_of(run_installed(from_wheel, tmp_path), "reward/r") == 4


def test_a_real_run_gives_one_summary_through_the_api_a_wheels_flow_and_a_git_url(source, from_wheel, tmp_path):
    write_config(tmp_path, PPO.format(glob=json.dumps(f"{public_data('ppo-run')}/*")))
    ways = [
        lambda: run_installed(from_wheel, tmp_path, env=on_shared_server()),
        lambda: run_installed(install(f"git+{source.as_uri()}", tmp_path / "from-git"), tmp_path, "--in-process"),
    ]
    summary = evaluate(tmp_path).summary
    for way in ways:
        shutil.rmtree(tmp_path / "posteval-out")
        assert way() == summary

    def counts(metric, of):
        return [round(of * value_of(summary, metric, place), 6) for place in range(6)]

    assert counts("reward/correct", 240) == [133, 156, 149, 159, 173, 175]
    assert counts("pass@8/correct", 30) == [28, 27, 28, 28, 28, 29]
    assert counts("groups/dead_fraction", 30) == [7, 10, 6, 12, 13, 12]
    step_100, step_300 = (entry["metrics"]["reward/correct"]["delta"] for entry in summary["checkpoints"][1:3])
    assert [step_100[end] for end in ("value", "low", "high")] == pytest.approx([0.0958, 0.0103, 0.1814], abs=5e-5)
    assert step_300["low"] < 0 < step_300["high"]
