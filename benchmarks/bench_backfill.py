"""What orchestration costs: `posteval backfill` over many tiny checkpoints, against an empty Prefect flow.

Each timing is a whole process, from its start to its exit, with no PREFECT_API_URL, so that each starts its own
embedded server. They share a database that an untimed flow has created. The run is TRL's own logs of 300 steps, a
group of six completions each, with its logged reward; every backfill starts from an empty store and writes the
report. The 3,000 checkpoints are those files ten times over, each with its own step and prompt, so that no two
share an artifact. The rewards' sum is checked, so that a backfill which skipped work can't pass.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import DATA, measured, report

LOGS = DATA / "trl-completions"
REPEATS = 2
EMPTY_FLOW = "import posteval, prefect; prefect.flow(lambda: None, name='empty')()"
CONFIG = """
[checkpoints]
glob = {glob}

[[rewards]]
name = "correct"
column = "correctness_reward"
"""


def longer_run(folder: Path, times: int) -> Path:
    folder.mkdir()
    tables = [pq.read_table(file) for file in sorted(LOGS.glob("*.parquet"))]
    for step, table in enumerate(tables * times, start=1):
        columns = table.to_pydict()
        columns |= {"step": [step] * len(table), "prompt": [f"{prompt} ({step})" for prompt in columns["prompt"]]}
        pq.write_table(pa.table(columns, table.schema), folder / f"completions_{step:05d}.parquet")
    return folder


def backfill(folder: Path, logs: Path) -> tuple[float, float]:
    """Seconds, and peak memory in GB."""
    (folder / "posteval.toml").write_text(CONFIG.format(glob=json.dumps(f"{logs}/*.parquet")))
    shutil.rmtree(folder / "posteval-out", ignore_errors=True)
    seconds, memory, printed = measured("-m", "posteval.cli.main", "backfill", str(folder), "--json")
    found = sum(e["metrics"]["reward/correct"]["value"] * e["rows"] for e in json.loads(printed)["checkpoints"])
    logged = sum(sum(pq.read_table(file)["correctness_reward"].to_pylist()) for file in logs.glob("*.parquet"))
    if abs(found - logged) > 1e-6 * logged:
        raise RuntimeError(f"The rewards sum to {found}, and in the logs to {logged}.")
    return seconds, memory


def use_embedded_server(folder: Path) -> None:
    """With a database in that folder, created before anything is timed."""
    os.environ.pop("PREFECT_API_URL", None)
    os.environ |= {
        "PREFECT_HOME": str(folder / "prefect"),
        "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
        "PREFECT_LOGGING_LEVEL": "ERROR",
    }
    measured("-c", EMPTY_FLOW)


def main() -> None:
    if not LOGS.exists():
        print("Skipped: TRL's logs are not beside the checkout.")
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        use_embedded_server(folder)
        rounds = [(measured("-c", EMPTY_FLOW)[0], backfill(folder, LOGS)[0]) for _ in range(REPEATS)]
        empty, short = map(min, zip(*rounds, strict=True))
        report("backfill of 300 steps / an empty flow", short / empty, f"{short:.1f} s, {empty:.1f} s", at_most=3)
        long, memory = backfill(folder, longer_run(folder / "logs", times=10))
        report("backfill of 3,000 steps / of 300", long / short, f"{long:.1f} s, {memory:.2f} GB", at_most=10)


if __name__ == "__main__":
    main()
