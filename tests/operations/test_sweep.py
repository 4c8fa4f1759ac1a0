"""What a sweep takes on, in what order and in what batches."""

import json
import random
from dataclasses import dataclass
from itertools import pairwise

import pytest
from operations.support import posteval_here

from posteval.core.engine.backfill import Steps, coarse_to_fine
from posteval.core.engine.batches import MOST_BYTES, batches
from posteval.core.engine.requests import Request
from posteval.core.engine.sweep import plan_sweep
from posteval.core.errors import InputError
from posteval.core.store import Job, Source


@dataclass(frozen=True, eq=False)
class Small(Job):
    kind = "small"

    number: int
    after: tuple = ()
    file: Source | None = None


@dataclass(frozen=True, eq=False)
class OnGpu(Small):
    gpu = True


@pytest.mark.parametrize("count", [0, 1, 2, 3, 10, 64, 301])
def test_every_prefix_of_a_backfill_spans_the_run_evenly(count):
    order = coarse_to_fine(range(count))
    assert sorted(order) == list(range(count))
    for done in range(2, count):
        widest = max(b - a for a, b in pairwise(sorted(order[:done])))
        assert {0, count - 1} <= set(order[:done])
        assert widest <= 2 * (count - 1) / (done - 1) + 1


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (Steps(), [0, 70, 30, 10, 50, 20, 40, 60]),
        (Steps(20, 50), [0, 50, 30, 20, 40]),
        (Steps(every=20), [0, 60, 20, 40]),
        (Steps(first=30, every=20), [0, 60, 40]),
        (Steps(last=0), [0]),
    ],
)
def test_a_backfill_takes_its_steps_and_the_baseline_coarse_to_fine(run, steps, expected):
    run.save(*range(0, 80, 10))
    order = list(plan_sweep(run.config, Request(backfill=steps)).backlog.by_checkpoint)
    assert order == [*(f"checkpoint-{step}" for step in expected), None]  # the whole run's behaviours come last


def test_a_range_without_checkpoints_says_which_there_are(run):
    run.save(0, 10, 20)
    with pytest.raises(InputError, match=r"matches --from 30\. The run's steps are 0, 10, 20"):
        plan_sweep(run.config, Request(backfill=Steps(30)))
    with pytest.raises(InputError, match="Swap"):
        Steps(20, 10)
    with pytest.raises(InputError, match="1 or more"):
        Steps(every=0)


def test_a_dry_run_lists_what_is_left_and_writes_nothing(run):
    run.save(0, 10, 20, 30)
    listed = posteval_here("backfill", run.config, "--every", "20", "--dry-run")
    owners = [line.split(":")[0] for line in listed.stdout.splitlines()[:-1]]
    assert owners == ["checkpoint-0", "checkpoint-20", "the whole run"]
    assert listed.returncode == 0
    assert not run.store.exists()

    run.sweep(backfill=Steps(every=20))
    before = run.files()
    work = json.loads(posteval_here("backfill", run.config, "--dry-run", "--json").stdout)["work"]
    assert [turn["checkpoint"] for turn in work] == ["checkpoint-30", "checkpoint-10", None]
    assert run.files() == before


@pytest.mark.parametrize("seed", range(10))
def test_a_batch_needs_only_earlier_batches(seed):
    rng, jobs = random.Random(seed), []
    for number in range(200):
        jobs.append(rng.choice([Small, OnGpu])(number, tuple(rng.sample(jobs, min(len(jobs), rng.randrange(3))))))
    done = set()
    for batch in batches(jobs, width=3, gpu_width=2):
        assert len({job.gpu for job in batch}) == 1
        assert all(need in done for job in batch for need in job.needs)
        assert done.isdisjoint(batch)
        done.update(batch)
    assert done == set(jobs)


def test_small_jobs_share_tasks_and_large_ones_fan_out():
    assert [len(batch) for batch in batches([Small(n) for n in range(300)], 4, 1)] == [75] * 4
    shard = Source("rank_0.jsonl", "digest", "url", MOST_BYTES, "stamp")
    readers = [Small(n, (Small(n, file=shard),)) for n in range(5)]
    assert [len(batch) for batch in batches(readers, 2, 1)] == [1] * 5


def test_a_slow_sweep_does_not_put_its_older_view_over_a_newer_report(run):
    run.save(0, 10)
    slow = plan_sweep(run.config)
    slow.publisher.remember()
    run.save(20)
    run.sweep()
    run.save(30, ranks=1).joinpath("rank_0.jsonl").write_text('{"sample_id": ')  # neither has seen this one
    published = slow.finish()
    assert run.accuracy(run.published()) == {name: run.right[name] for name in run.right if name != "checkpoint-30"}
    assert not slow.failures(published)


def test_a_sweep_that_is_overtaken_while_it_writes_the_report_writes_again(run, monkeypatch):
    run.save(0, 10)
    run.sweep()
    (run.store / "summary.json").unlink()
    slow = plan_sweep(run.config)
    write = slow.backlog.plan.store.write

    def overtaken(name, content):
        if name == "report.html":
            run.save(20)
            run.sweep()
        write(name, content)

    monkeypatch.setattr(slow.backlog.plan.store, "write", overtaken)
    slow.finish()
    assert "checkpoint-20" in run.right  # it was overtaken
    assert run.accuracy(run.published()) == run.right
