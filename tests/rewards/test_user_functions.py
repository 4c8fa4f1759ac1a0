"""Reward functions as people have them, unchanged, in worker processes."""

import os
from textwrap import dedent

import pytest

from helpers import finding_codes, summarise, table_of, value_of, write_jsonl
from posteval.core.errors import InputError
from posteval.core.store.sources import Digests
from posteval.core.user_code import UserFunction

ROWS = [
    {"sample_id": "q", "prompt": "Q", "output_text": text, "gt": [1, 2], "level": level, "data_source": "maths"}
    for level, text in enumerate(["a", "bb", "ccc"])
]


@pytest.fixture
def score(tmp_path):
    def score(source, settings="", use="rewards.py:f", rows=ROWS):
        (tmp_path / "rewards.py").write_text(dedent(source))
        write_jsonl(tmp_path / "1.jsonl", rows)
        return summarise(
            tmp_path, f'[checkpoints]\nglob = "*.jsonl"\n[[rewards]]\nname = "r"\nuse = "{use}"\n{settings}'
        )

    return score


def scores(summary):
    return table_of(summary, "scores")["r"].to_pylist()


@pytest.mark.parametrize(
    "source",
    [
        """
        def f(*, prompts, completions, completion_ids, trainer_state, log_extra, log_metric, level, **columns):
            print("chatty")
            log_metric("x", 1)
            return [len(prompt) + n for prompt, n in zip(prompts, level)]
        """,
        "def f(completions, solution, **kwargs): return [len(c) * s[0] for c, s in zip(completions, solution)]",
        "def f(completions, gt): return (len(c) * truth[0] for c, truth in zip(completions, gt))",
        "async def f(completions, **kwargs): return [len(c) for c in completions]",
        "import numpy as np\ndef f(completions, **kwargs): return np.arange(1, 4, dtype=np.float32)",
        "from functools import partial\n"
        "def g(completions, by, **k): return [len(c) * by for c in completions]\nf = partial(g, by=1)",
        "class Judge:\n    def __call__(self, completions, **k): return [len(c) for c in completions]\nf = Judge()",
        """
        def f(data_source, solution_str, ground_truth, extra_info=None):
            assert (data_source, ground_truth) == ("maths", [1, 2])
            return extra_info["level"] + 1
        """,
        """
        import signal
        def f(completions, **kwargs):
            try:
                signal.signal(signal.SIGALRM, print)
            except ValueError:
                return [0] * len(completions)
            return [len(c) for c in completions]
        """,
    ],
    ids=["trl", "older", "no-kwargs", "async", "array", "partial", "object", "verl", "sigalrm"],
)
def test_each_convention(score, source, capfd):
    assert scores(score(source)) == [1, 2, 3]
    assert capfd.readouterr().out == ""


def test_a_module_beside_the_configuration_and_its_options(score):
    source = "def f(completions, by): return [by] * len(completions)"
    assert scores(score(source, "options = { by = 7 }", use="rewards:f")) == [7, 7, 7]


def test_verls_components_become_metrics(score):
    source = """
        import numpy as np
        def f(solution_str, **k):
            return {"score": 1, "acc": len(solution_str), "is_a": np.bool_(solution_str == "a"), "pred": "text"}
        """
    summary = score(source)
    assert (value_of(summary, "component.acc/r"), value_of(summary, "component.is_a/r")) == (2, 1 / 3)
    assert scores(score(source, 'component = "acc"')) == [1, 2, 3]


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("__import__('time').sleep(600)", "Timeout: no result within 1 s"),
        ("__import__('os')._exit(3)", "Crash: its process ended with status 3"),
        ("float('inf')", "it returned inf"),
    ],
)
def test_one_failing_row_is_missing_and_costs_the_others_nothing(score, failure, cause):
    summary = score(
        f"def f(completions): return [{failure} if c == 'bb' else len(c) for c in completions]", "timeout = 1"
    )
    assert scores(summary) == [1, None, 3]
    assert table_of(summary, "scores")["advantage"][1].as_py() == 0
    assert finding_codes(summary) == ["reward_errors"]
    assert "1 of 3 rows" in summary["findings"][0]["message"] and cause in summary["findings"][0]["message"]


def test_none_is_counted_but_no_error(score):
    summary = score("def f(completions): return [None if c == 'a' else 1 for c in completions]")
    assert (scores(summary), value_of(summary, "missing/r"), summary["findings"]) == ([None, 1, 1], 1 / 3, [])


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (
            "def f(completions):\n    return {}['key']",
            r"(?s)scored none of the 3 rows.*rewards\.py\", line 2.*KeyError",
        ),
        ("def f(completions): return [None] * len(completions)", "returned None every time"),
        ("def f(completions): return [1, 1]", "returned 2 scores for 3 completions"),
        ("import not_installed\ndef f(completions): ...", "can't be imported: ModuleNotFoundError"),
        ("def ff(completions): ...", "Did you mean 'ff'"),
        ("def f(:", r"rewards\.py, line 1"),
    ],
)
def test_a_reward_that_scores_nothing_fails_the_step(score, source, reason):
    with pytest.raises(InputError, match=reason):
        score(source)


def test_a_timeout_kills_the_process(score, tmp_path):
    source = f"""
        import os, time
        def f(completions):
            open({str(tmp_path / "pid")!r}, "w").write(str(os.getpid()))
            time.sleep(600)
        """
    with pytest.raises(InputError, match="Timeout"):
        score(source, "timeout = 1", rows=ROWS[:1])
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


FILES = {
    "rewards.py": "from helper import scale\nBONUS = 1\ndef inner(c): return len(c)\n"
    "def f(completions): return [inner(c) * scale() + BONUS for c in completions]\ndef other(completions): return 5\n",
    "helper.py": "def scale(): return 2\ndef unused(): return 3\n",
}


@pytest.mark.parametrize(
    ("file", "old", "new", "rescored"),
    [
        ("rewards.py", "+ BONUS", "- BONUS", True),
        ("rewards.py", "BONUS = 1", "BONUS = 2", True),
        ("rewards.py", "len(c)", "-len(c)", True),
        ("helper.py", "return 2", "return 4", True),
        ("rewards.py", "return 5", "return 6", False),
        ("rewards.py", "BONUS = 1", "BONUS = 1  # a comment", False),
        ("helper.py", "return 3", "return 4", False),
    ],
)
def test_the_key_follows_just_the_code_that_a_function_uses(tmp_path, file, old, new, rescored):
    def code(files):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        return UserFunction.locate(f"{tmp_path}/rewards.py:f", Digests({})).code

    assert (code(FILES) != code(FILES | {file: FILES[file].replace(old, new)})) == rescored


def test_an_edited_function_is_not_served_by_its_old_worker(score):
    assert [scores(score(f"def f(completions): return [{n}] * 3")) for n in (1, 2)] == [[1] * 3, [2] * 3]


def rows_of(*texts, **fields):
    return [{"sample_id": "q", "output_text": text, **fields} for text in texts]


@pytest.mark.parametrize(
    "source",
    [
        "def f(completions, **kwargs): return [len(c[0]['content']) for c in completions]",
        "def f(completions, **kwargs): return [len(c[-1].get('content')) for c in completions]",
        """
        def f(completions, **kwargs):
            try:
                return [len(completion[0]["content"]) for completion in completions]
            except Exception:
                return [0] * len(completions)
        """,
    ],
    ids=["open-r1", "last message", "swallowing errors"],
)
def test_a_conversational_function_scores_plain_logs_and_empty_completions(score, source):
    assert scores(score(source, rows=rows_of("", "a", "bb"))) == [0, 1, 2]


def test_the_error_kept_is_the_functions_own_not_that_of_the_other_form(score):
    source = "import json\ndef f(completions): return [json.loads(c).get('x') for c in completions]"
    (finding,) = score(source, rows=rows_of('{"x": 1}', "[]"))["findings"]
    assert "'list' object has no attribute 'get'" in finding["message"]


@pytest.mark.parametrize("failure", ["1 / 0", "__import__('os')._exit(3)"])
def test_a_reward_that_compares_within_its_batch_still_does_when_a_row_fails(score, failure):
    source = f"""
        def f(completions):
            return [{failure} if c == "bb" else len(c) / max(map(len, completions)) for c in completions]
        """
    assert scores(score(source)) == [1 / 3, None, 1]


def test_a_completion_read_from_a_field_named_solution_is_not_passed_as_the_truth(score):
    source = "def f(completions, solution): return [c == s for c, s in zip(completions, solution)]"
    rows = [{"sample_id": 1, "solution": text, "ground_truth": "a"} for text in "ab"]
    assert scores(score(source, '[shards]\nfields = { completion = "solution" }', rows=rows)) == [1, 0]


@pytest.mark.parametrize("name", ["solution", "answer"])
def test_a_function_that_needs_the_truth_gets_it_or_says_that_there_is_none(score, name):
    source = f"def f(completions, {name}, **kwargs): return [c == s for c, s in zip(completions, {name})]"
    assert scores(score(source, rows=rows_of("a", "b", gt="a"))) == [1, 0]
    with pytest.raises(InputError, match=f"it takes '{name}', which the shards don't have"):
        score(source, rows=rows_of("a", "b"))


@pytest.mark.parametrize(
    "source",
    [
        """
        def f(by, unused=0):
            def reward(completions, **kwargs):
                return [by * len(c[0]["content"]) for c in completions]
            return reward
        """,
        """
        class f:
            def __init__(self, by): self.by = by
            def __call__(self, solution_str, ground_truth): return self.by * len(solution_str)
        """,
        """
        import numpy as np
        def f(data_sources, solution_strs, ground_truths, extra_infos, by):
            assert (data_sources[0], ground_truths[0], extra_infos[2]["level"]) == ("maths", [1, 2], 2)
            return [{"score": np.float32(by * len(text))} for text in solution_strs]
        """,
    ],
    ids=["factory", "class", "verl's batches"],
)
def test_options_reach_factories_classes_and_verls_batch_functions(score, source):
    assert scores(score(source, "options = { by = 2 }")) == [2, 4, 6]


def test_a_function_in_neither_convention_is_told_so(score):
    with pytest.raises(InputError, match="it takes 'predict_str', which the shards don't have"):
        score("def f(predict_str, ground_truth): return 1")


def test_a_file_with_relative_imports_runs_as_part_of_its_package(score, tmp_path):
    package = tmp_path / "src/trainer"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "rewards.py").write_text("from .utils import BY\ndef f(completions): return [BY] * len(completions)")
    for by in (1, 22):
        (package / "utils.py").write_text(f"BY = {by}")
        assert scores(score("", use="src/trainer/rewards.py:f")) == [by] * 3
