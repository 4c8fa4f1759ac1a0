"""What a run with nothing to do costs, against an empty Prefect flow. Each timing is a whole process.

The run is six checkpoints of a real PPO run, through every step: shards, grading, MiniLM's embeddings of the
completions, their covariance, a retention slice of WikiText-2, and the report. Its known answers are checked.
"""

import json
import tempfile
from pathlib import Path

from benchmarks.bench_backfill import EMPTY_FLOW, use_embedded_server
from benchmarks.harness import DATA, measured, report

RIGHT_OF_240 = [133, 156, 149, 159, 173, 175]
CONFIG = f"""
[checkpoints]
glob = {json.dumps(f"{DATA}/ppo-run/*")}

[shards]
files = "*.jsonl"
fields = {{ sample_id = "qid", completion = "rollouts[].text", ground_truth = "gold" }}

[[rewards]]
name = "correct"
use = "math.numeric"

[inference]
fixed_model = "Xenova/all-MiniLM-L6-v2"
inputs = "completions"

[covariance]
endpoints = "inference:last_hidden_state"

[retention]
corpus = {json.dumps(f"{DATA}/text/wikitext-2-valid.txt")}
"""


def main() -> None:
    if not DATA.exists():
        print("Skipped: the public data is not beside the checkout.")
        return
    with tempfile.TemporaryDirectory() as scratch:
        use_embedded_server(Path(scratch))
        Path(scratch, "posteval.toml").write_text(CONFIG)
        run = ("-m", "posteval.cli.main", "run", scratch, "--json")
        first, _, printed = measured(*run)
        checkpoints = json.loads(printed)["checkpoints"]
        assert [round(240 * c["metrics"]["reward/correct"]["value"]) for c in checkpoints] == RIGHT_OF_240
        again, empty = (min(measured(*command)[0] for _ in range(3)) for command in (run, ("-c", EMPTY_FLOW)))
        detail = f"{again:.2f} s, {empty:.1f} s; the first run took {first:.0f} s"
        report("a second run / an empty flow", again / empty, detail, at_most=0.2)


if __name__ == "__main__":
    main()
