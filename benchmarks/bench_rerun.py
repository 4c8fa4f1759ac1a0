"""What a run costs with nothing to do, and with no server, against an empty Prefect flow.

Each timing is a whole process. The run is six checkpoints of a real PPO run, through every step: shards, grading,
MiniLM's embeddings of the completions, their covariance, a retention slice of WikiText-2, and the report. Its known
answers are checked.
The run in process grades and reports the same checkpoints, from an empty store each time.
"""

import json
import shutil
import tempfile
from pathlib import Path

from benchmarks.bench_backfill import EMPTY_FLOW, use_embedded_server
from benchmarks.harness import DATA, measured, report

RIGHT_OF_240 = [133, 156, 149, 159, 173, 175]
REWARDS = f"""
[checkpoints]
glob = {json.dumps(f"{DATA}/ppo-run/*")}

[shards]
files = "*.jsonl"
fields = {{ sample_id = "qid", completion = "rollouts[].text", ground_truth = "gold" }}

[[rewards]]
name = "correct"
use = "math.numeric"
"""
MORE_STEPS = f"""
[inference]
fixed_model = "Xenova/all-MiniLM-L6-v2"
inputs = "completions"

[covariance]
endpoints = "inference:last_hidden_state"

[retention]
corpus = {json.dumps(f"{DATA}/text/wikitext-2-valid.txt")}
"""


def timed_run(folder: Path, *flags: str) -> float:
    seconds, _, printed = measured("-m", "posteval.cli.main", "run", str(folder), "--json", *flags)
    checkpoints = json.loads(printed)["checkpoints"]
    assert [round(240 * c["metrics"]["reward/correct"]["value"]) for c in checkpoints] == RIGHT_OF_240
    return seconds


def from_an_empty_store(folder: Path) -> float:
    shutil.rmtree(folder / "posteval-out", ignore_errors=True)
    return timed_run(folder, "--in-process")


def main() -> None:
    if not DATA.exists():
        print("Skipped: the public data is not beside the checkout.")
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        use_embedded_server(folder)
        empty = min(measured("-c", EMPTY_FLOW)[0] for _ in range(3))

        (folder / "posteval.toml").write_text(REWARDS)
        in_process = min(from_an_empty_store(folder) for _ in range(3))
        detail = f"{in_process:.2f} s, {empty:.1f} s"
        report("rewards and report in process / an empty flow", in_process / empty, detail, at_most=1 / 3)

        (folder / "posteval.toml").write_text(REWARDS + MORE_STEPS)
        first, again = timed_run(folder), min(timed_run(folder) for _ in range(3))
        detail = f"{again:.2f} s, {empty:.1f} s; the first run took {first:.0f} s"
        report("a second run / an empty flow", again / empty, detail, at_most=0.2)


if __name__ == "__main__":
    main()
