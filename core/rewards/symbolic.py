"""math.symbolic, through math-verify. It times itself out with SIGALRM, which works only on a main thread, so
it runs in a worker process as users' functions do."""

from typing import Any

from math_verify import parse, verify


def equivalent(solution_str: str, ground_truth: Any) -> float:
    truth = str(ground_truth)
    # A bare truth such as \frac{1}{2} or x+1 is read only when it is marked as maths.
    is_marked = "\\boxed" in truth or "####" in truth or truth.count("$") - truth.count("\\$") > 1
    gold = parse(truth.rpartition("####")[2] if is_marked else f"\\boxed{{{truth}}}")
    if ground_truth is None or not gold:
        raise ValueError(f"math-verify can't read the ground truth {truth[:80]!r}")
    return float(verify(gold, parse(solution_str)))
