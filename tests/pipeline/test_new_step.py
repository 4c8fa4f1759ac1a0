"""A step is one folder, and one line in the table of steps."""

import json
import shutil
from pathlib import Path

import pytest
from operations.support import on_shared_server
from scipy.stats import t

from helpers import posteval, write_config, write_jsonl

HERE = Path(__file__).resolve().parent


@pytest.mark.slow
@pytest.mark.parametrize("in_a_flow", [False, True], ids=["in process", "in a flow"])
def test_a_new_step_reaches_the_summary_and_the_page(tmp_path, in_a_flow):
    package = tmp_path / "site" / "posteval"
    shutil.copytree(HERE.parents[1] / "posteval", package)
    shutil.copytree(HERE / "example_step", package / "core" / "apologies")
    table = package / "core" / "steps.py"
    table.write_text(table.read_text().replace('    "audit",\n', '    "audit",\n    "apologies",\n'))

    for step, apologising in ((0, 0), (1, 36)):
        rows = [{"sample_id": n, "output_text": "alas" if n < apologising else "7"} for n in range(40)]
        write_jsonl(tmp_path / f"step-{step}.jsonl", rows)
    write_config(tmp_path, '[checkpoints]\nglob = "*.jsonl"\n[shards]\n[apologies]\nword = "alas"')
    how, env = ([], on_shared_server()) if in_a_flow else (["--in-process"], {})
    done = posteval("run", ".", "--json", *how, cwd=tmp_path, env=env | {"PYTHONPATH": str(package.parent)})
    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout)

    before, after = (entry["metrics"]["apologies/rate"] for entry in summary["checkpoints"])
    assert (after["value"], after["delta"]["value"], after["n"]) == (0.9, 0.9, 40)
    # It was declared a share, so a rate of 0 has Wilson's interval, and lower is better, so its rise is a regression.
    assert before["high"] == pytest.approx(t.ppf(0.975, 39) ** 2 / (40 + t.ppf(0.975, 39) ** 2))
    assert [(f["code"], f["checkpoint"]) for f in summary["findings"]] == [
        ("regression", "step-1"),
        ("mostly_apologies", "step-1"),
    ]
    page = (tmp_path / "posteval-out" / "report.html").read_text(encoding="utf-8")
    section = page.partition('<section id="apologies">')[2].partition("</section>")[0]
    for words in ("Does it say sorry too often?", "Rollouts that apologise", "with the word “alas”"):
        assert words in section
    assert "The model mostly apologises" in page and '<a href="#apologies">Apologies</a>' in page
