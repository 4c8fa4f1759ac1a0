"""math.numeric against math-verify, on the same real completions.

The completions are public: GSM8K solutions with no marks, a PPO run with reasoning and boxes, and a GRPO run with
answer blocks. Each side starts with empty caches, and is timed by the processor time that it uses.
"""

import json
import time
from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.parquet as pq
from math_verify import parse, verify

from benchmarks.harness import DATA, report
from posteval.core.rewards.built_in import numeric
from posteval.core.rewards.numeric import stated_number
from posteval.core.rewards.options import Tolerance

Pairs = list[tuple[str, str]]


def public_completions() -> Iterator[tuple[str, Pairs]]:
    with (DATA / "gsm8k/example_model_solutions.jsonl").open() as lines:
        rows = list(map(json.loads, lines))
    yield "GSM8K", [(row["175b_verification"]["solution"], row["ground_truth"].rpartition("A: ")[2]) for row in rows]
    rows = [
        json.loads(line) for file in sorted(DATA.glob("ppo-run/*/*.jsonl")) for line in file.read_bytes().splitlines()
    ]
    yield "a PPO run", [(rollout["text"], row["gold"]) for row in rows for rollout in row["rollouts"]]
    rows = pq.read_table(DATA / "runs/math/with-baseline.parquet").to_pylist()
    yield "a GRPO run", [(row["completion"], row["ground_truth"]) for row in rows]


def with_posteval(pairs: Pairs) -> int:
    stated_number.cache_clear()
    rows = pa.table(list(map(list, zip(*pairs, strict=True))), ["completion", "ground_truth"])
    return sum(map(bool, numeric(rows, Tolerance())["score"]))


def with_math_verify(pairs: Pairs) -> int:
    truths = {truth: parse(truth) for truth in {truth for _, truth in pairs}}
    return sum(verify(truths[truth], parse(completion)) for completion, truth in pairs)


def timed(grade: Callable[[Pairs], int], pairs: Pairs) -> tuple[float, int]:
    grade([("So it is $\\boxed{\\frac{1}{2}}$.", "0.5")])  # imports and compiled patterns are left out
    started = time.process_time()
    right = grade(pairs)
    return (time.process_time() - started) / len(pairs) * 1e6, right


def main() -> None:
    if not DATA.exists():
        print("Skipped: the public data sets are not beside the checkout.")
        return
    for name, pairs in public_completions():
        (ours, right), (theirs, their_right) = timed(with_posteval, pairs), timed(with_math_verify, pairs)
        detail = f"{ours:.0f} µs a row against {theirs:.0f}; {right} and {their_right} of {len(pairs):,} right"
        report(f"math.numeric on {name}: times math-verify's speed", theirs / ours, detail, at_least=10)


if __name__ == "__main__":
    main()
