"""Maia with one probe into HDF5, against bare ONNX Runtime; and ten times the rows.

Bare is the unedited network under ONNX Runtime's default settings, at the best of several batch sizes, with its
inputs in memory and its results dropped. posteval's time is the whole job under its default settings: loading the
model, reading a float32 .npy file, checking and writing the heads and the probe, and publishing the artifact.
Hashing the input is planning, and is not in it. The two alternate, and each takes its best round.

Each size of the scaling run has a process of its own, for the job's time and the process's peak memory.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import DATA, best_of, measured, report
from posteval.core.config import Config
from posteval.core.engine.planning import make_plan

MAIA = DATA / "lc0" / "maia-1100.onnx"
PROBE = "/block5/conv2/relu"
ROWS = 20_000
BATCH_SIZES = (8, 16, 32, 64, 128, 256, 1024)


def positions(rows: int, dtype: type) -> np.ndarray:
    return (np.random.default_rng(0).integers(10, size=(rows, 112, 8, 8), dtype=np.uint8) == 0).astype(dtype)


def job_seconds(inputs: Path) -> float:
    store = inputs.with_name("store")
    inference = {"model": ".", "inputs": str(inputs), "probes": [PROBE]}
    config = Config.model_validate({"store": str(store), "checkpoints": {"paths": [str(MAIA)]}, "inference": inference})
    plan = make_plan(config)
    import posteval.core.inference.activations  # noqa: F401  (the baseline's imports aren't timed either)

    started = time.perf_counter()
    plan.store.make(plan.checkpoints[MAIA.stem].jobs["activations"])
    seconds = time.perf_counter() - started
    shutil.rmtree(store)
    return seconds


def against_bare(folder: Path) -> None:
    import onnxruntime as ort

    planes = positions(ROWS, np.float32)
    np.save(folder / "planes.npy", planes)

    def bare_seconds(size: int, rows: int) -> float:
        session = ort.InferenceSession(MAIA, providers=["CPUExecutionProvider"])

        def run() -> None:
            for start in range(0, rows, size):
                session.run(None, {"/input/planes": planes[start : start + size]})

        return best_of(1, run)

    size = min(BATCH_SIZES, key=lambda size: bare_seconds(size, 4096))
    rounds = [(bare_seconds(size, ROWS), job_seconds(folder / "planes.npy")) for _ in range(3)]
    bare, ours = (ROWS / min(seconds) for seconds in zip(*rounds, strict=True))
    detail = f"{ours:,.0f} rows/s against {bare:,.0f} in batches of {size}"
    report("Maia and a probe into HDF5, over bare ONNX Runtime's speed", ours / bare, detail, at_least=0.9)


def scaling(folder: Path) -> None:
    results = []
    for rows in (8_000, 80_000):
        # Made in another process: a child's peak memory starts at its parent's.
        measured("-m", __spec__.name, "write", str(folder / "planes.npy"), str(rows))
        _, memory, printed = measured("-m", __spec__.name, "run", str(folder / "planes.npy"))
        results.append((float(printed), memory))
    (few, small), (many, large) = results
    report("ten times the rows: time", many / few, f"{few:.1f} s, then {many:.1f} s", at_most=11)
    report("ten times the rows: peak memory", large / small, f"{small:.2f} GB, then {large:.2f} GB", at_most=1.1)


def main() -> None:
    if not MAIA.exists():
        print("skipped: the Maia network is not beside the checkout")
        return
    with tempfile.TemporaryDirectory() as folder:
        scaling(Path(folder))
        against_bare(Path(folder))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", path, rows]:
            np.save(path, positions(int(rows), np.uint8))
        case ["run", path]:
            print(job_seconds(Path(path)))
        case _:
            main()
