"""Failed calls and failed rows, and what later runs do about them."""

import json
import subprocess
import sys
import time
from collections import Counter
from itertools import pairwise

import psutil
import pytest

import posteval
from helpers import finding_codes, value_of
from posteval.core.engine.gc import find_garbage
from posteval.core.engine.in_process import run_in_process
from posteval.core.engine.requests import Request
from posteval.core.engine.sweep import begin_sweep, plan_sweep
from posteval.core.rewards.limits import MEMORY_CHECK_SECONDS, Limits, ProcessTree, Watch

REWARD = '[[rewards]]\nname = "r"\nuse = "rewards.py:f"\n'
# It keeps a list of its calls, and fails on the completions that the file `down` names.
JUDGE = """
import json, pathlib
HERE = pathlib.Path(__file__).parent

def ask(texts):
    with (HERE / "calls").open("a") as calls:
        print(json.dumps(texts), file=calls)
    if set(texts) & set((HERE / "down").read_text().split()):
        raise ConnectionError("the judge is down")
"""
BY_BATCH = JUDGE + "def f(completions):\n    ask(completions)\n    return [int(text[1]) for text in completions]"
BY_ROW = JUDGE + "def f(solution_str):\n    ask([solution_str])\n    return int(solution_str[1])"
ROWS = [{"sample_id": group, "output_text": f"{group}{n}"} for group in "abc" for n in (1, 2)]
HOLDS_500_MB = "import sys, time; kept = b'x' * 500_000_000; time.sleep(30); sys.exit(1)"


def scores(run, checkpoint="step-1"):
    return run.rollouts(checkpoint)["r"].to_list()


def message_of(run, code):
    return next(finding["message"] for finding in run.summary["findings"] if finding["code"] == code)


def calls_since(folder):
    path = folder / "calls"
    calls = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    path.unlink(missing_ok=True)
    return calls


def stored(folder):
    return sorted(folder.glob("posteval-out/artifacts/*/*"))


@pytest.mark.parametrize(
    ("source", "asked_again"), [(BY_BATCH, [["b1", "b2"]]), (BY_ROW, [["b2"]])], ids=["by batch", "by row"]
)
def test_the_next_run_tries_the_failed_rows_again_and_only_those(evaluate, tmp_path, source, asked_again):
    (tmp_path / "down").write_text("b2")
    first = evaluate(REWARD, source, [ROWS, ROWS[:2]])
    assert scores(first) == [1, 2, 1, None, 1, 2]
    assert [entry["status"] for entry in first.summary["checkpoints"]] == ["complete"] * 2
    calls_since(tmp_path)

    (tmp_path / "down").write_text("")
    second = evaluate()
    assert calls_since(tmp_path) == asked_again
    assert scores(second) == scores(posteval.open_run(tmp_path / "posteval-out")) == [1, 2] * 3
    assert (second.summary["findings"], second.named("step-1").status) == ([], "complete")
    assert plan_sweep(tmp_path).backlog.jobs == []


def test_rows_are_mended_over_several_runs_and_gc_keeps_what_the_latest_needs(evaluate, tmp_path):
    for down, expected in (("a1 c2", [None, 2, 1, 2, 1, None]), ("c2", [1, 2, 1, 2, 1, None]), ("", [1, 2] * 3)):
        (tmp_path / "down").write_text(down)
        assert scores(evaluate(REWARD, BY_ROW, [ROWS])) == expected
    garbage = {
        item.artifact.partition("/")[0] for item in find_garbage(plan_sweep(tmp_path).backlog.plan) if item.artifact
    }
    assert "scores" in garbage and "reward" not in garbage


def test_a_row_that_always_fails_adds_nothing_to_the_store_and_is_soon_left_alone(evaluate, tmp_path, monkeypatch):
    (tmp_path / "down").write_text("b2")
    evaluate(REWARD, BY_ROW, [ROWS])
    calls_since(tmp_path)
    before = stored(tmp_path)
    for asked in ([["b2"]], [["b2"]], [["b2"]], [], []):
        run = evaluate()
        assert calls_since(tmp_path) == asked
        assert (run.named("step-1").status, finding_codes(run.summary)) == ("complete", ["reward_errors"])
    assert stored(tmp_path) == before

    later = time.time() + 600
    monkeypatch.setattr(time, "time", lambda: later)
    (tmp_path / "down").write_text("")
    assert scores(evaluate()) == [1, 2] * 3


def test_a_retry_that_mends_nothing_holds_up_no_other_work(evaluate, tmp_path):
    (tmp_path / "down").write_text("b2")
    evaluate(REWARD, BY_ROW, [ROWS])
    run = evaluate(REWARD + "weight = 2")
    assert (run.named("step-1").status, value_of(run.summary, "reward/total")) == ("complete", pytest.approx(8 / 3))


def test_a_schedule_waits_twice_as_long_after_each_retry(evaluate, tmp_path, monkeypatch):
    (tmp_path / "down").write_text("b2")
    evaluate(REWARD + "[execution]\nquiet_seconds = 0", BY_ROW, [ROWS])
    calls_since(tmp_path)
    start, tried_at = time.time(), []
    for seconds in range(0, 720, 40):
        monkeypatch.setattr(time, "time", lambda seconds=seconds: start + seconds)
        run_in_process(begin_sweep(tmp_path, Request(scheduled=True)))
        if calls_since(tmp_path):
            tried_at.append(seconds)
    gaps = [after - before for before, after in pairwise(tried_at)]
    assert 0 < tried_at[0] <= 80
    assert gaps == [pytest.approx(wait + 20, abs=21) for wait in (60, 120, 240)]


VOTE = """
from collections import Counter

def f(completions, sample_id):
    {fault}
    votes = Counter(zip(sample_id, completions))
    return [votes[q, text] > sample_id.count(q) / 2 for q, text in zip(sample_id, completions)]
"""
# Each prompt's rollouts are spread over the file, as over several ranks.
VOTES = [{"sample_id": f"q{q}", "output_text": "xxyz"[n] if q % 2 else "xxxy"[n]} for n in range(4) for q in range(20)]


def majority(rows):
    votes = Counter((row["sample_id"], row["output_text"]) for row in rows)
    return [float(votes[row["sample_id"], row["output_text"]] > 2) for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    ["pass", "assert len(completions) <= 4", "len(completions) > 4 and __import__('os')._exit(1)"],
    ids=["none", "exception", "crash"],
)
def test_a_majority_vote_sees_whole_groups_even_after_its_batch_fails(evaluate, fault):
    run = evaluate(REWARD, VOTE.format(fault=fault), [VOTES])
    assert (scores(run), run.summary["findings"]) == (majority(VOTES), [])


def test_scores_of_single_rows_are_never_kept(evaluate):
    run = evaluate(REWARD, VOTE.format(fault="assert len(completions) == 1 or 'q3' not in sample_id"), [VOTES])
    assert scores(run) == [
        None if row["sample_id"] == "q3" else s for row, s in zip(VOTES, majority(VOTES), strict=True)
    ]
    assert "4 rollouts of one prompt together, but not singly" in message_of(run, "reward_errors")


def test_rows_scored_without_the_rest_of_their_group_are_reported(evaluate):
    run = evaluate(REWARD, VOTE.format(fault="assert ('q3', 'z') not in zip(sample_id, completions)"), [VOTES])
    assert "The rest of their groups (3 rows) were scored without them" in message_of(run, "reward_errors")


def test_a_call_never_spans_two_steps(evaluate):
    rows = [{"sample_id": f"{step}/{q}", "step": step, "output_text": "x"} for q in range(3) for step in (7, 8)]
    source = "def f(completions, step, trainer_state): return [sum(step) / trainer_state.global_step] * len(step)"
    assert scores(evaluate(REWARD, source, [rows])) == [3] * 6


KEYED = """
import pathlib
KEY = (pathlib.Path(__file__).parent / "keys/answers.txt").read_text().split()
def f(completions): return [text in KEY for text in completions]
"""


def test_an_edited_answer_key_is_scored_again(evaluate, tmp_path):
    ways = {"file": '"keys/answers.txt"', "pattern": '["keys/*.txt"]', "folder": '["keys"]'}
    rewards = "".join(f'[[rewards]]\nname = "{n}"\nuse = "rewards.py:f"\nfiles = {way}\n' for n, way in ways.items())
    (tmp_path / "keys").mkdir()
    for key, expected in (("a1", [1, 0]), ("a2", [0, 1])):
        (tmp_path / "keys/answers.txt").write_text(key)
        table = evaluate(rewards, KEYED, [ROWS[:2]]).rollouts("step-1")
        assert {name: table[name].to_list() for name in ways} == dict.fromkeys(ways, expected)


def test_a_new_version_is_scored_again(evaluate, tmp_path):
    (tmp_path / "keys").mkdir()
    for key, version, expected in (("a1", 1, [1, 0]), ("a2", 1, [1, 0]), ("a2", '"b"', [0, 1])):
        (tmp_path / "keys/answers.txt").write_text(key)
        assert scores(evaluate(f"{REWARD}version = {version}", KEYED, [ROWS[:2]])) == expected


def test_a_data_file_that_is_not_there_is_named(evaluate):
    run = evaluate(REWARD + 'files = "key.txt"', KEYED, [ROWS])
    assert "key.txt does not exist" in run.named("step-1").errors[0]


@pytest.mark.parametrize(
    ("runaway", "cause"),
    [
        ("print('x' * 10_000)", "printed more than 64 MiB"),
        ("print('x' * 10_000, file=sys.stderr)", "printed more than 64 MiB"),
        ("kept.append(b'x' * 10**7); assert len(kept) < 200", "took more than 0.3 GB"),
        (f"subprocess.run([sys.executable, '-c', {HOLDS_500_MB!r}], check=True)", "took more than 0.3 GB"),
    ],
    ids=["stdout", "stderr", "memory", "memory of a child process"],
)
def test_a_runaway_function_is_stopped_and_the_run_goes_on(evaluate, tmp_path, capfd, runaway, cause):
    source = f"""
        import os, subprocess, sys
        def f(solution_str):
            kept = []
            if solution_str == "a2":
                open({str(tmp_path / "pid")!r}, "w").write(str(os.getpid()))
                while True:
                    {runaway}
            return 1
        """
    run = evaluate(REWARD + "memory_gb = 0.3", source, [ROWS[:3]])
    assert scores(run) == [1, None, 1]
    assert "row 2" in message_of(run, "reward_errors") and cause in message_of(run, "reward_errors")
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    assert "xxx" not in "".join(capfd.readouterr())


def test_a_process_that_is_already_running_counts_from_a_calls_first_check():
    holding = "import sys; kept = b'x' * 500_000_000; print(flush=True); sys.stdin.read()"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {holding!r}])"
    with subprocess.Popen([sys.executable, "-c", parent], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        processes = ProcessTree(worker.pid)
        for _ in range(2):
            watch = Watch(processes, Limits(timeout=60, memory_gb=0.3))
            time.sleep(2 * MEMORY_CHECK_SECONDS)
            assert "took more than 0.3 GB" in watch.exceeded(printed=0)


@pytest.mark.parametrize("reward", [REWARD, '[[rewards]]\nname = "r"\ncolumn = "logged"'], ids=["function", "column"])
@pytest.mark.parametrize("huge", [-1e308, 1e30])
def test_a_huge_score_is_reported_with_its_row(evaluate, reward, huge):
    rows = [row | {"logged": huge if row["output_text"] == "b1" else 1} for row in ROWS]
    run = evaluate(reward, "def f(logged, **kwargs): return logged", [rows])
    assert scores(run) == [1, 1, None, 1, 1, 1]
    assert "step-1.jsonl, row 3" in message_of(run, "reward_errors")
    assert f"{huge:g}, which is too large" in message_of(run, "reward_errors")


@pytest.mark.parametrize("source", ['use = "math.numeric"', 'use = "rewards.py:f"', 'column = "logged"'])
def test_a_rollout_that_ended_in_an_error_is_unscored_and_not_wrong(evaluate, source):
    rows = [{"sample_id": 1, "output_text": "7", "gt": 7, "logged": 1}]
    rows.append({"sample_id": 1, "output_text": "", "gt": 7, "logged": 0, "error": "timeout"})
    function = "def f(completions): return [int(text) == 7 for text in completions]"
    run = evaluate(f'[[rewards]]\nname = "r"\n{source}', function, [rows])
    assert (scores(run), finding_codes(run.summary)) == ([1, None], ["rollout_errors"])
    assert "row 2: timeout" in message_of(run, "rollout_errors")
