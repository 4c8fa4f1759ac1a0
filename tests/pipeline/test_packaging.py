"""The package works away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from helpers import value_of, write_config, write_jsonl
from posteval.core.config import load_config

ROOT = Path(__file__).resolve().parents[2]
LINKED = ("core", "tasks", "flows", "deployments")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, so that both are whole."""
    source = tmp_path_factory.mktemp("source")
    for folder in (*LINKED, "posteval"):
        shutil.copytree(
            ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
        )
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    return next((source / "dist").glob("*.whl"))


def test_the_wheel_holds_every_file_and_nothing_else(wheel):
    files = (
        path
        for folder, _, names in os.walk(ROOT / "posteval", followlinks=True)
        for path in map(Path(folder).joinpath, names)
    )
    expected = {str(path.relative_to(ROOT)) for path in files if path.suffix not in (".pyc", ".md")}
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert held == expected


def test_the_wheel_runs_beside_a_users_own_core_and_tasks(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    for name in ("core", "tasks"):
        (tmp_path / f"{name}.py").write_text("def reward(completions): return [len(c) for c in completions]")
    write_jsonl(tmp_path / "1.jsonl", [{"sample_id": 1, "output_text": "four"}])
    write_config(tmp_path, '[checkpoints]\nglob = "*.jsonl"\n[[rewards]]\nname = "r"\nuse = "tasks:reward"')
    script = "import posteval.cli.main as m; assert '/site/' in m.__file__; m.main()"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    command = [sys.executable, "-c", script, "run", ".", "--json"]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert value_of(json.loads(run.stdout), "reward/r") == 4


@pytest.mark.parametrize("name", ["trl", "verl", "diffusion", "lc0"])
def test_the_example_configurations_load(name):
    assert load_config(ROOT / f"deployments/examples/{name}.toml").name == name
