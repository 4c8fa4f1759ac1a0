"""Timing and reporting. Every target is a ratio to a baseline measured in the same run."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def best_of(repeats: int, work: Callable[[], object]) -> float:
    """The shortest of several timings, in seconds: noise only ever adds."""
    timings = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        timings.append(time.perf_counter() - started)
    return min(timings)


def measured(*arguments: str) -> tuple[float, float, str]:
    """Run Python with these arguments: its seconds, its peak resident memory in GB, and what it printed."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as process:
        printed = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"{arguments} exited with {process.returncode}")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9, printed


def report(
    what: str, value: float, detail: str = "", *, at_least: float | None = None, at_most: float | None = None
) -> None:
    target = ""
    if at_least is not None:
        target = f"{'met' if value >= at_least else 'MISSED'}: at least {at_least:g}"
    if at_most is not None:
        target = f"{'met' if value <= at_most else 'MISSED'}: at most {at_most:g}"
    print(f"{what:<68} {value:>8.2f}  {target:<22} {detail}", flush=True)
