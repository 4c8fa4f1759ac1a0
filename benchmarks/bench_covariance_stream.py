"""8 GB of endpoints through the pipeline's covariance job, with its default settings.

Eight ranks each hold one rollout of every prompt, 806,400 float16 values long, in HDF5; so every group is split
across all files. There are two rewards. A fresh process plans and builds all of it, and its peak resident memory
includes Python and torch. The job's own time is set beside one plain read of the same files. The page cache
serves both where it can hold them. It needs 16 GB of free disk in the temporary folder; `--gb` sets another size.
"""

import argparse
import json
import tempfile
from pathlib import Path

import h5py
import numpy as np

from benchmarks.harness import best_of, measured, report

RANKS, WIDTH = 8, 806_400
CONFIG = """
checkpoints.glob = "checkpoint-*"
rewards = [{ name = "a", column = "a" }, { name = "b", column = "b" }]
covariance.endpoints = "endpoints_*.h5"
"""
BUILD = """
import sys
from posteval.core.config import load_config
from posteval.core.engine.planning import make_plan
plan = make_plan(load_config(sys.argv[1]))
print(plan.store.make(plan.baseline.jobs["covariance"]).manifest.seconds)
"""


def write_checkpoint(folder: Path, prompts: int) -> None:
    folder.mkdir()
    rng = np.random.default_rng(0)
    noise = rng.normal(size=WIDTH + RANKS * prompts).astype(np.float16)
    for rank in range(RANKS):
        rows = [{"sample_id": p, "output_text": "", "a": rng.random(), "b": rng.random()} for p in range(prompts)]
        (folder / f"rank_{rank}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        with h5py.File(folder / f"endpoints_{rank}.h5", "w") as file:
            data = file.create_dataset("endpoints", (prompts, WIDTH), np.float16)
            for prompt in range(prompts):
                data[prompt] = noise[rank * prompts + prompt :][:WIDTH]


def read_through(files: list[Path]) -> None:
    buffer = bytearray(64 << 20)
    for file in files:
        with file.open("rb") as stream:
            while stream.readinto(buffer):
                pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=8)
    prompts = int(np.ceil(parser.parse_args().gb * 1e9 / (RANKS * WIDTH * 2)))
    with tempfile.TemporaryDirectory(prefix="posteval-bench-") as name:
        folder = Path(name)
        write_checkpoint(folder / "checkpoint-0", prompts)
        (folder / "posteval.toml").write_text(CONFIG)
        files = list(folder.glob("*/*.h5"))
        size, reading = sum(file.stat().st_size for file in files) / 1e9, best_of(1, lambda: read_through(files))
        whole, peak, printed = measured("-c", BUILD, name)
    job = float(printed)
    report(f"covariance, {size:.1f} GB streamed: peak memory, GB", peak, at_most=1.5)
    detail = f"{job:.1f} s, writing {size / 2:.1f} GB; a plain read {reading:.1f} s; with hashing {whole:.1f} s"
    report(f"covariance, {size:.1f} GB streamed: GB/s", size / job, detail)


if __name__ == "__main__":
    main()
