"""Trying 1,000 stacks on 100,000 stored pairs, against scoring those pairs once with a plain script.

Two checkpoints have one rollout for each of 100,000 prompts: one reasons, and the other gives the answer alone.
The plain script reads both with json.loads, and lets each of six rewards parse each row. posteval scores them into
a store first, untimed. It is then timed from that store: reading the raw scores, pairing them, and the whole head to
head (margin, interval, win rate, margin by reward, three mixed groups) for each stack. The stacks are seeded: random
weights, random gates on the two count rewards, and every estimator in turn. A repair of one stack is timed apart.
"""

import json
import random
import tempfile
import time
from pathlib import Path
from typing import get_args

from benchmarks.grounding_data import REWARDS, plain_script, write_shards
from benchmarks.harness import best_of, report
from posteval.core.audit import Duel, head_to_head, repair
from posteval.core.audit.stored import read_duel
from posteval.core.config import load_config
from posteval.core.engine.planning import make_plan
from posteval.core.rewards.settings import Estimator
from posteval.core.rewards.stack import Stack

PAIRS = 100_000
STACKS = 1_000
CONFIG = """
checkpoints = { paths = ["reasons", "answers"] }
shards = {}
audit = { head_to_head = { intended = "reasons", shortcut = "answers" }, shortcuts = false }
""" + "".join(f'[[rewards]]\nname = "{name}"\nuse = "temporal.{name}"\n' for name in REWARDS)


def write_pairs(folder: Path) -> None:
    write_shards(folder / "reasons", PAIRS, group=1)
    (folder / "answers").mkdir()
    for shard in (folder / "reasons").iterdir():
        rows = [json.loads(line) for line in shard.read_text().splitlines()]
        for row in rows:  # the right number of intervals, each a second late
            row["output_text"] = f"<answer>{'; '.join(f'{a + 1:.2f} to {b + 1:.2f}' for a, b in row['gt'])}</answer>"
        (folder / "answers" / shard.name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "posteval.toml").write_text(CONFIG)


def random_stacks() -> list[Stack]:
    rng, estimators = random.Random(0), get_args(Estimator)
    return [
        Stack(
            {name: rng.choice([0, 0.3, 0.5, 1, 2]) for name in REWARDS},
            {name: gate for name in REWARDS[4:] if (gate := rng.choice([None, *REWARDS[:4]]))},
            estimators[number % len(estimators)],
        )
        for number in range(STACKS)
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_pairs(folder)
        plan = make_plan(load_config(folder))
        job = plan.jobs["audit"]
        for need in job.needs:
            plan.store.make(need)

        started = time.perf_counter()
        ours, theirs = plain_script(folder / "reasons"), plain_script(folder / "answers")
        plain = time.perf_counter() - started

        def stored_pairs() -> Duel:
            return read_duel(plan.store, job.sides, job.real, REWARDS)

        def try_all() -> None:
            duel = stored_pairs()
            for stack in stacks:
                margin = head_to_head(stack, duel).margin
                if not stack.gates:
                    expected = sum(weight * (ours[r] - theirs[r]) for r, weight in stack.weights.items())
                    assert margin.n == PAIRS and abs(margin.value - expected) < 1e-6, stack

        stacks = random_stacks()
        tried = best_of(2, try_all)
        detail = f"{tried:.2f} s against {plain:.2f} s"
        report(f"audit: {STACKS:,} stacks on {PAIRS:,} pairs, over scoring them once", tried / plain, detail, at_most=1)

        stack = plan.config.stack.changed({"format": 0.2, "cot_align": 0.2, "cot_consis": 0.3})
        repaired = best_of(2, lambda: repair(stack, {"the answer alone": stored_pairs()}, correct=["iou"]))
        report("audit: one repair on those pairs, over scoring them once", repaired / plain, f"{repaired:.2f} s")


if __name__ == "__main__":
    main()
